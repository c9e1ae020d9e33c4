"""What one iteration means for on-policy, off-policy and offline learning."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyrl.agents.base import Algorithm
from pyrl.agents.common.gradients import Metrics
from pyrl.data.batch import TRANSITION_FIELDS, Rollout, Sampler, SampleSpec, TensorObs
from pyrl.data.replay_buffer import ReplayBuffer
from pyrl.engine.checkpoint import DamagedCheckpointError, read_tensors
from pyrl.engine.collector import Collector, Explore
from pyrl.engine.job import Job
from pyrl.engine.plan import learner_threads, reaches_multiple
from pyrl.engine.timing import Timer, torch_threads
from pyrl.policies.base import State
from pyrl.sim.demo_starts import DemoStarts
from pyrl.sim.vec.episodes import EpisodeStats
from pyrl.sim.vec.setup import open_vec_env
from pyrl.utils.files import atomic_path
from pyrl.utils.pulse import pulse

logger = logging.getLogger(__name__)

_DEFAULT_N_LOG = 1000


@dataclass
class Iteration:
    # Over all ranks. The rest is this rank's.
    steps: int = 0
    updates: list[Metrics] = field(default_factory=list)
    episodes: EpisodeStats = field(default_factory=EpisodeStats)


class Runner(ABC):
    def __init__(
        self,
        job: Job,
        algorithm: Algorithm,
        demos: Sampler | None,
        timer: Timer,
        cleanup: ExitStack,
        starts: DemoStarts | None = None,
    ) -> None:
        self._job, self._algorithm, self._demos, self._timer = job, algorithm, demos, timer
        self._train, self._plan, self._group = job.config.train, job.plan, algorithm.group
        self._rank = job.plan.ranks[self._group.rank]
        self._threads = learner_threads(self._rank.cores)
        self._iteration, self._is_collecting = Iteration(), False
        self._open(cleanup, starts)

    @abstractmethod
    def iterate(self, step: int, last_step: int, seed: int) -> Iteration:
        """Go on from `step`, and not past `last_step`."""

    def under_way(self) -> tuple[int, str]:
        """For a display, from any thread: the steps of this iteration so far, and what is being done."""
        return len(self._iteration.updates), ""

    def forget_iteration(self) -> None:
        """Its steps have been counted."""
        self._iteration = Iteration()

    def save_buffers(self, step: int) -> None:  # noqa: B027
        """Write what is too large for a checkpoint."""

    @contextmanager
    def checkpointing_exactly(self, step: int) -> Iterator[None]:
        """Surrounds the writing of a checkpoint. New episodes follow, as they do after a resume."""
        yield
        self._has_episodes = False

    def _open(self, cleanup: ExitStack, starts: DemoStarts | None) -> None:  # noqa: B027
        """Start the simulators and fill the buffers."""

    def _update(self, iteration: Iteration, data: Any, progresses: Iterable[float]) -> None:
        with torch_threads(self._threads), self._timer.learning():
            for progress in progresses:
                iteration.updates.append(self._algorithm.run_update(data, self._demos, progress))
                pulse.beat()
            self._algorithm.check_updates()


class OfflineRunner(Runner):
    """A step is a gradient step."""

    def iterate(self, step: int, last_step: int, seed: int) -> Iteration:
        period = self._train.n_log or self._train.n_updates
        events = [p for p in (period, self._plan.totals.n_eval, self._plan.totals.n_checkpoint) if p]
        self._iteration = iteration = Iteration(steps=min(last_step - step, *(p - step % p for p in events)))
        self._update(iteration, None, (done / last_step for done in range(step, step + iteration.steps)))
        return iteration


class _OnlineRunner(Runner):
    def under_way(self) -> tuple[int, str]:
        steps = self._iteration.steps
        if self._is_collecting:
            return steps + self._collector.collected * self._group.size, "collecting"
        seconds = time.monotonic() - self._collected_at
        return steps, f"updating {seconds:.0f} s" if steps else ""

    def _open(self, cleanup: ExitStack, starts: DemoStarts | None) -> None:
        job, rank, device = self._job, self._rank, self._algorithm.device
        assert job.config.setup is not None
        info_keys = {key: reduction for key, (_, reduction, _) in self._train.info_modes.items()}
        setup = job.config.setup.on_gpus(rank.sim_gpus)
        self._vec_env = open_vec_env(
            setup, rank.num_envs or rank.num_procs, device, info_keys, starts, job.spec
        )
        cleanup.callback(self._vec_env.close)
        self._collector = Collector(self._vec_env, device, self._algorithm.policy.initial_state)
        self._has_episodes, self._collected_at = False, 0.0

    def _reset(self, seed: int) -> None:
        with self._timer.collecting(self._vec_env):
            self._collector.reset(seed)
        self._has_episodes = True

    def _collect(self, iteration: Iteration, steps_left: int, explore: Explore) -> tuple[Rollout, int]:
        """Returns the rollout, and how many episodes ended in it."""
        sizes = self._plan.next_collection(steps_left)
        self._algorithm.begin_collection(1 - (steps_left - sum(sizes)) / self._plan.totals.total_steps)
        spare_cores = max(1, self._threads - self._rank.num_procs)
        self._iteration, self._collector.collected, self._is_collecting = iteration, 0, True
        with torch_threads(spare_cores), self._timer.collecting(self._vec_env):
            rollout, episodes = self._collector.collect(sizes[self._group.rank], explore)
        # Otherwise the wait for a slower rank's simulators would be put down to the first all-reduce.
        with self._timer.phase("slowest_simulator"):
            self._group.sum_(torch.zeros(1))
        self._is_collecting, self._collected_at = False, time.monotonic()
        iteration.steps += sum(sizes)
        iteration.episodes += episodes
        with self._timer.learning():
            return self._algorithm.translate(rollout), len(episodes)


class OnPolicyRunner(_OnlineRunner):
    def iterate(self, step: int, last_step: int, seed: int) -> Iteration:
        rollout_cfg = self._job.config.rollout
        assert rollout_cfg is not None
        steps_per_env = self._rank.n_steps / self._vec_env.num_envs
        if not self._has_episodes or rollout_cfg.resets_each_iteration(steps_per_env, self._job.spec.horizon):
            self._reset(seed)
        iteration = Iteration()
        rollout, _ = self._collect(iteration, last_step - step, self._algorithm.collect_actions)
        self._update(iteration, rollout, [step / last_step] * self._train.n_updates)
        return iteration


class OffPolicyRunner(_OnlineRunner):
    """An iteration is the collections and updates up to the next multiple of `n_log`."""

    def iterate(self, step: int, last_step: int, seed: int) -> Iteration:
        if not self._has_episodes:
            self._reset(seed)
        if (
            self._starts
            and self._starts.hands_over_buffer
            and self._starts.is_handed_over
            and self._handed_over_at is None
        ):
            self._hand_over(step)
        algorithm, iteration, totals = self._algorithm, Iteration(), self._plan.totals
        periods = (self._train.n_log or _DEFAULT_N_LOG, totals.n_eval, totals.n_checkpoint)
        now = step
        while now < last_step and not any(reaches_multiple(step, now, period) for period in periods):
            explore = self._random_actions if now < self._random_until else algorithm.collect_actions
            rollout, episodes_ended = self._collect(iteration, last_step - now, explore)
            now = step + iteration.steps
            with self._timer.learning():
                self._replay.add(rollout)
                algorithm.observe(rollout, episodes_ended)
            if now > self._learn_from:
                self._update(iteration, self._replay, [now / last_step] * self._train.n_updates)
        return iteration

    def under_way(self) -> tuple[int, str]:
        """It turns from collecting to updating too often to say which it is doing."""
        return self._iteration.steps, ""

    def save_buffers(self, step: int) -> None:
        if self._train.save_replay:
            self._write_replay(self._replay_path, step)

    @contextmanager
    def checkpointing_exactly(self, step: int) -> Iterator[None]:
        """Wherever the run dies in here, every rank has the buffer that belongs to the newest checkpoint."""
        self._write_replay(self._next_replay_path(step), step)
        self._group.gather(None)
        with super().checkpointing_exactly(step):
            yield
        self._group.gather(None)
        self._adopt_next_replay(step)
        # Loading renumbers the transitions of a full buffer, and so changes what a seed samples.
        self._load_replay()

    def _write_replay(self, path: Path, step: int) -> None:
        state = {**self._replay.state_dict(), "step": step}
        if self._frozen is not None:
            state |= {"frozen": self._frozen.state_dict(), "handed_over_at": self._handed_over_at}
        with atomic_path(path) as partial, partial.open("wb") as file:
            self._job.folder.claim(path)
            torch.save(state, file)

    def _next_replay_path(self, step: int | str) -> Path:
        return self._replay_path.with_suffix(f".{step}.next")

    def _adopt_next_replay(self, step: int) -> None:
        """One of another step never got its checkpoint."""
        folder = self._job.folder
        for path in folder.own_files(*folder.models.glob(self._next_replay_path("*").name)):
            if path == self._next_replay_path(step):
                folder.move(path, self._replay_path)
            else:
                folder.remove([path])

    def _open(self, cleanup: ExitStack, starts: DemoStarts | None) -> None:
        super()._open(cleanup, starts)
        job, group, device = self._job, self._group, self._algorithm.device
        assert job.config.replay is not None
        self._cleanup, self._starts = cleanup, starts
        self._replay = self._new_buffer()
        # The reverse curriculum's experience, once that has taken the place of the demonstrations.
        self._frozen: ReplayBuffer | None = None
        self._handed_over_at: int | None = None
        self._replay_path = job.folder.replay(group.rank, group.size)
        self._bounds = torch.tensor([job.spec.action_low, job.spec.action_high], device=device)
        why_not = next(filter(None, group.gather(self._restore_replay())), None)
        is_restored = job.start.continues and job.start.progress.step > 0 and why_not is None
        if not is_restored:
            self._replay.clear()
            self._frozen = self._handed_over_at = None
        if not is_restored and job.data.replay:
            wanted = SampleSpec(
                TRANSITION_FIELDS, ignore_dones=getattr(job.config.agent, "ignore_dones", False)
            )
            stream = job.config.replay.open_stream(job.data.replay, job.spec, wanted)
            with closing(stream):
                self._replay.preload(stream)
        warm_steps = self._plan.totals.warm_steps
        uses_policy = self._train.use_policy_to_warm_up or self._algorithm.warms_up_with_policy
        self._random_until = 0 if uses_policy else warm_steps
        self._learn_from = warm_steps if is_restored else job.start.progress.step + warm_steps
        if self._frozen is not None and self._handed_over_at is not None:
            self._demos, self._learn_from = self._frozen, self._handed_over_at + warm_steps
        if is_restored:
            # It may be older than the checkpoint, and nearly empty.
            enough = min(warm_steps, sum(rank.capacity for rank in self._plan.ranks))
            missing = enough - sum(group.gather(len(self._replay)))
            self._learn_from = max(self._learn_from, job.start.progress.step + missing)
        if why_not and group.is_leader:
            is_idle = self._learn_from >= self._plan.totals.total_steps
            outcome = ", which leaves NO STEP TO LEARN FROM" if is_idle else ""
            logger.warning("%s The buffer refills for %s steps first%s.", why_not, f"{warm_steps:,}", outcome)

    def _new_buffer(self) -> ReplayBuffer:
        assert self._job.config.replay is not None
        buffer = self._job.config.replay.build(
            self._rank.capacity, self._algorithm.spec, self._algorithm.device
        )
        return self._cleanup.enter_context(closing(buffer))

    def _hand_over(self, step: int) -> None:
        """A run that resumed without its buffer has none to hand over, and keeps the demonstrations."""
        self._handed_over_at = step
        if all(self._group.gather(len(self._replay))):
            self._demos = self._frozen = self._replay
            self._replay, self._learn_from = self._new_buffer(), step + self._plan.totals.warm_steps
            logger.info("The reverse curriculum is over, and its replay buffer replaces the demonstrations.")

    def _restore_replay(self) -> str | None:
        """In a run that continues, load the saved buffer, or say why that cannot be done."""
        job, path = self._job, self._replay_path
        # A run that stopped while it was cloning has collected nothing.
        if not job.start.continues or not job.start.progress.step:
            return None
        self._adopt_next_replay(job.start.progress.step)
        if why_not := why_no_saved_replay(job) or (None if path.exists() else f"{path} is missing."):
            return why_not
        try:
            saved_at = self._load_replay()
        except (DamagedCheckpointError, KeyError, TypeError):
            return f"The saved replay buffer {path} is damaged."
        step = job.start.progress.step
        if self._group.is_leader and saved_at not in (None, step):
            logger.warning(
                "The replay buffer is that of step %s, not of step %s, where the run continues.",
                *(f"{saved_at:,}", f"{step:,}"),
            )
        return None

    def _load_replay(self) -> int | None:
        """Returns the step that it was saved at, where the file has it."""
        state = read_tensors(self._replay_path)
        self._replay.load_state_dict(state)
        if "frozen" in state:
            self._frozen = self._new_buffer() if self._frozen is None else self._frozen
            self._frozen.load_state_dict(state["frozen"])
            self._handed_over_at = state["handed_over_at"]
        return state.get("step")

    def _random_actions(self, obs: TensorObs, state: State) -> tuple[Tensor, State, dict[str, Tensor]]:
        count, device = len(next(iter(obs.values()))), self._algorithm.device
        if (choices := self._job.spec.num_choices) is not None:
            return torch.randint(choices, (count,), device=device), state, {}
        low, high = self._bounds.nan_to_num(posinf=1.0, neginf=-1.0)
        return low + (high - low) * torch.rand(count, len(low), device=device), state, {}


def why_no_saved_replay(job: Job) -> str | None:
    folder, ranks = job.folder, job.plan.world_size
    if not job.config.train.save_replay:
        return "No replay buffer is kept, as train_cfg.save_replay is False."
    if any(folder.replay(rank, ranks).exists() for rank in range(ranks)):
        return None
    if other := next(folder.models.glob("replay_0_of_*.pt"), None):
        return f"The replay buffer was saved by {other.stem.rpartition('_')[2]} rank(s), not by {ranks}."
    return f"No replay buffer was saved in {folder.models}."


RUNNERS: dict[str, type[Runner]] = {
    "on_policy": OnPolicyRunner,
    "off_policy": OffPolicyRunner,
    "offline": OfflineRunner,
}
