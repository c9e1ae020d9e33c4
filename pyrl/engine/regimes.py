"""What one iteration means for on-policy, off-policy and offline learning."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from pyrl.agents.base import Agent, Experience, Metrics
from pyrl.data.batch import TRANSITION_FIELDS, Rollout, Sampler, SampleSpec, TensorObs
from pyrl.distributed import Group
from pyrl.engine.checkpoints import DamagedCheckpointError, read_tensors
from pyrl.engine.collector import Collector, Explore
from pyrl.engine.job import Job
from pyrl.engine.phases import PhaseClock
from pyrl.engine.run_folder import RunFolder
from pyrl.engine.sizes import learner_threads, reaches_multiple
from pyrl.engine.threads import torch_threads
from pyrl.sim.demo_starts import DemoStarts
from pyrl.sim.vec.episodes import EpisodeStats
from pyrl.sim.vec.setup import open_vec_env
from pyrl.utils.files import atomic_path
from pyrl.utils.pulse import pulse

logger = logging.getLogger(__name__)

_DEFAULT_STEPS_BETWEEN_ROWS = 1000
_Stateless = Callable[[TensorObs], tuple[Tensor, dict[str, Tensor]]]


def _with_state(explore: _Stateless) -> Explore:
    def adapted(obs: TensorObs, state: TensorObs) -> tuple[Tensor, TensorObs, TensorObs]:
        actions, extras = explore(obs)
        return actions, state, extras

    return adapted


@dataclass(frozen=True)
class Rank:
    """One rank's share of a job, and the parts that it learns with."""

    job: Job
    group: Group
    device: torch.device
    agent: Agent
    demos: Sampler | None
    clock: PhaseClock
    cleanup: ExitStack
    starts: DemoStarts | None = None


@dataclass
class Iteration:
    # Over all ranks. The rest is this rank's.
    steps: int = 0
    updates: list[Metrics] = field(default_factory=list)
    episodes: EpisodeStats = field(default_factory=EpisodeStats)


class Regime(ABC):
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._train = rank.job.recipe.train
        self._plan = rank.job.plan
        self._share = self._plan.ranks[rank.group.rank]
        self._threads = learner_threads(self._share.cores)

    @abstractmethod
    def iterate(self, step: int, last_step: int, seed: int) -> Iteration:
        """Go on from `step`, and not past `last_step`."""

    def save_buffers(self, step: int) -> None:  # noqa: B027
        """Write what is too large for a checkpoint."""

    def _update(self, iteration: Iteration, experiences: Iterable[Experience]) -> None:
        with torch_threads(self._threads), self._rank.clock.learning():
            for experience in experiences:
                iteration.updates.append(self._rank.agent.update(experience))
                pulse.beat()
            self._rank.agent.check_updates()


class Offline(Regime):
    """A step is a gradient step."""

    def iterate(self, step: int, last_step: int, seed: int) -> Iteration:
        period = self._train.n_log or self._train.n_updates
        events = [p for p in (period, self._plan.totals.n_eval, self._plan.totals.n_checkpoint) if p]
        iteration = Iteration(steps=min(last_step - step, *(p - step % p for p in events)))
        steps = range(step, step + iteration.steps)
        self._update(
            iteration, (Experience(demos=self._rank.demos, progress=done / last_step) for done in steps)
        )
        return iteration


class _Online(Regime):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        job = rank.job
        assert job.setup is not None
        info_keys = {key: reduction for key, (_, reduction, _) in self._train.info_modes.items()}
        setup, size = job.setup.on_gpus(self._share.sim_gpus), self._share.num_envs or self._share.num_procs
        self._vec_env = open_vec_env(setup, size, rank.device, info_keys, rank.starts, job.spec)
        rank.cleanup.callback(self._vec_env.close)
        self._collector = Collector(self._vec_env, rank.device, lambda _: {})
        self._has_episodes = False

    def _reset(self, seed: int) -> None:
        with self._rank.clock.collecting(self._vec_env):
            self._collector.reset(seed)
        self._has_episodes = True

    def _collect(self, iteration: Iteration, steps_left: int, explore: _Stateless) -> tuple[Rollout, int]:
        """Returns the rollout, and how many episodes ended in it."""
        sizes = self._plan.next_collection(steps_left)
        spare_cores = max(1, self._threads - self._share.num_procs)
        with torch_threads(spare_cores), self._rank.clock.collecting(self._vec_env):
            rollout, episodes = self._collector.collect(sizes[self._rank.group.rank], _with_state(explore))
        # Otherwise the wait for a slower rank's simulators would be put down to the first all-reduce.
        with self._rank.clock.phase("slowest_simulator"):
            self._rank.group.sum_(torch.zeros(1))
        iteration.steps += sum(sizes)
        iteration.episodes += episodes
        return rollout, len(episodes)


class OnPolicy(_Online):
    def iterate(self, step: int, last_step: int, seed: int) -> Iteration:
        rank, settings = self._rank, self._rank.job.recipe.rollout
        assert settings is not None
        steps_per_env = self._share.n_steps / self._vec_env.num_envs
        if not self._has_episodes or settings.resets_each_iteration(steps_per_env, rank.job.spec.horizon):
            self._reset(seed)
        iteration = Iteration()
        rollout, _ = self._collect(iteration, last_step - step, rank.agent.explore)
        experience = Experience(rollout=rollout, demos=rank.demos, progress=step / last_step)
        self._update(iteration, [experience] * self._train.n_updates)
        return iteration


class OffPolicy(_Online):
    """An iteration is the collections and updates up to the next multiple of `n_log`."""

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        job = rank.job
        assert job.recipe.replay is not None
        self._replay = job.recipe.replay.build(self._share.capacity, job.spec, rank.device)
        rank.cleanup.callback(self._replay.close)
        self._bounds = torch.tensor([job.spec.action_low, job.spec.action_high], device=rank.device)
        why_not = next(filter(None, rank.group.gather(self._restore_replay())), None)
        is_restored = job.start.continues and why_not is None
        if not is_restored:
            self._replay.clear()
            self._preload()
        warm_steps = self._plan.totals.warm_steps
        self._random_until = 0 if self._train.use_policy_to_warm_up else warm_steps
        self._learn_from = warm_steps if is_restored else job.start.progress.step + warm_steps
        if why_not and rank.group.is_leader:
            is_idle = self._learn_from >= self._plan.totals.total_steps
            outcome = ", which leaves NO STEP TO LEARN FROM" if is_idle else ""
            logger.warning("%s The buffer refills for %s steps first%s.", why_not, f"{warm_steps:,}", outcome)

    def iterate(self, step: int, last_step: int, seed: int) -> Iteration:
        if not self._has_episodes:
            self._reset(seed)
        rank, iteration, totals = self._rank, Iteration(), self._plan.totals
        periods = (self._train.n_log or _DEFAULT_STEPS_BETWEEN_ROWS, totals.n_eval, totals.n_checkpoint)
        now = step
        while now < last_step and not any(reaches_multiple(step, now, period) for period in periods):
            explore = self._random_actions if now < self._random_until else rank.agent.explore
            rollout, episodes_ended = self._collect(iteration, last_step - now, explore)
            now = step + iteration.steps
            with rank.clock.learning():
                self._replay.add(rollout)
                rank.agent.observe(rollout.transitions(), episodes_ended)
            if now > self._learn_from:
                experience = Experience(replay=self._replay, demos=rank.demos, progress=now / last_step)
                self._update(iteration, [experience] * self._train.n_updates)
        return iteration

    def save_buffers(self, step: int) -> None:
        if self._train.save_replay:
            with atomic_path(self._replay_path()) as partial, partial.open("wb") as file:
                RunFolder(self._rank.job.folder).claim(self._replay_path())
                torch.save({**self._replay.state_dict(), "step": step}, file)

    def _replay_path(self) -> Path:
        return RunFolder(self._rank.job.folder).replay(self._rank.group.rank, self._rank.group.size)

    def _restore_replay(self) -> str | None:
        """In a run that continues, load the saved buffer, or say why that cannot be done."""
        job, path = self._rank.job, self._replay_path()
        if not job.start.continues:
            return None
        if why_not := why_no_saved_replay(job) or (None if path.exists() else f"{path} is missing."):
            return why_not
        try:
            state = read_tensors(path)
            self._replay.load_state_dict(state)
        except (DamagedCheckpointError, KeyError, TypeError):
            return f"The saved replay buffer {path} is damaged."
        step = job.start.progress.step
        if self._rank.group.is_leader and (saved_at := state.get("step", step)) != step:
            logger.warning(
                "The replay buffer is that of step %s, not of step %s, where the run continues.",
                *(f"{saved_at:,}", f"{step:,}"),
            )
        return None

    def _preload(self) -> None:
        job = self._rank.job
        if job.replay_files and job.recipe.replay is not None:
            with closing(
                job.recipe.replay.open_stream(job.replay_files, job.spec, SampleSpec(TRANSITION_FIELDS))
            ) as stream:
                self._replay.preload(stream)

    def _random_actions(self, obs: TensorObs) -> tuple[Tensor, dict[str, Tensor]]:
        count, device = len(next(iter(obs.values()))), self._rank.device
        if (choices := self._rank.job.spec.num_choices) is not None:
            return torch.randint(choices, (count,), device=device), {}
        low, high = self._bounds.nan_to_num(posinf=1.0, neginf=-1.0)
        return low + (high - low) * torch.rand(count, len(low), device=device), {}


def why_no_saved_replay(job: Job) -> str | None:
    folder, ranks = RunFolder(job.folder), job.plan.world_size
    if not job.recipe.train.save_replay:
        return "No replay buffer is kept, as train_cfg.save_replay is False."
    if any(folder.replay(rank, ranks).exists() for rank in range(ranks)):
        return None
    if other := next(folder.models.glob("replay_0_of_*.pt"), None):
        return f"The replay buffer was saved by {other.stem.rpartition('_')[2]} rank(s), not by {ranks}."
    return f"No replay buffer was saved in {folder.models}."


REGIMES: dict[str, type[Regime]] = {"on_policy": OnPolicy, "off_policy": OffPolicy, "offline": Offline}
