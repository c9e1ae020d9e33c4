"""Scores a policy on episodes that are spread over the ranks, each the same whichever process plays it."""

import json
import logging
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field

from pyrl.config.schema import Cfg, Count, CountOrAll, Positive, PositiveCount, Section
from pyrl.cuda_graphs import Graphed
from pyrl.data.batch import SampleSpec
from pyrl.data.formats.reading import unchanged
from pyrl.data.formats.writing import Episode, write_demos
from pyrl.distributed import Group
from pyrl.engine.checkpoint import Checkpoint
from pyrl.engine.plan import split
from pyrl.engine.restore import changed_settings
from pyrl.engine.scores import Score, describe, statistics_csv, summarize, summarize_tasks
from pyrl.engine.timing import torch_threads
from pyrl.errors import RunError
from pyrl.networks.inputs import for_policy
from pyrl.policies.base import Policy, State
from pyrl.sim.vec.eval_worker import EpisodeResult, EvalWorker, VideoConfig
from pyrl.sim.vec.worker import Worker, WorkerFailure, started_workers, wait_for_any
from pyrl.spaces import Array, Obs
from pyrl.utils.files import write_bytes, write_text
from pyrl.utils.logs import muted
from pyrl.utils.progress import progress_bar
from pyrl.utils.seeds import derive_seed, evaluation_seeds

if TYPE_CHECKING:
    from pyrl.engine.job import Job

logger = logging.getLogger(__name__)

# Episodes are played in rounds, which bounds the memory that a rank's trajectories and videos take.
_ROUND_EPISODES_PER_PROCESS = 8
_REGRESSION_BATCH = 256


class EvalConfig(Section):
    IGNORED_KEYS: ClassVar[Mapping[str, str]] = {
        "use_log": "ManiSkill2-Learn ignores it too",
        "use_hidden_state": "a policy that has a state always keeps it",
        "enable_merge": "the results of all processes always form one set of files",
        "log_all": "the results of all processes always reach one log",
    }
    REFUSED_KEYS: ClassVar[Mapping[str, str]] = {
        "eval_levels": "it is a leftover of ManiSkill 1; --seed chooses the episodes"
    }

    type: Literal["Evaluation", "BatchEvaluation"] = "Evaluation"
    num: Annotated[int, Field(ge=1, le=10**6)] = 1
    num_procs: PositiveCount | Literal["auto"] = 1
    sample_mode: Literal["eval", "mean", "sample", "explore"] = "eval"
    save_video: bool = True
    num_videos: CountOrAll = 5
    videos_per_outcome: Count = 0
    video_overlay: bool = False
    video_observation: bool = False
    video_size: Annotated[int, Field(ge=16, le=4096)] = 256
    fps: Positive = 20.0
    video_format: Literal["mp4"] = "mp4"
    save_traj: bool = True
    only_save_success_traj: bool = False
    log_every_episode: bool = True
    log_every_step: bool = False
    env_cfg: Cfg | None = None

    @property
    def videos(self) -> int:
        """How many episodes are recorded."""
        if not self.save_video:
            return 0
        return self.num if self.num_videos < 0 else min(self.num, self.num_videos)

    def output_files(self, directory: Path) -> list[Path]:
        videos = [directory / "videos" / f"{episode}.mp4" for episode in range(self.videos)]
        trajectory = [directory / "trajectory.h5"] * self.save_traj
        return [directory / "summary.json", directory / "statistics.csv", *trajectory, *videos]


@dataclass
class _RunningEpisode:
    index: int
    seed: int
    steps: int = 0
    policy_state: State = field(default_factory=dict)


class Evaluator:
    def __init__(self, job: "Job", group: Group, policy: Policy) -> None:
        assert job.config.evaluation is not None and job.config.eval_setup is not None
        self._job, self._cfg, self._group, self._policy = job, job.config.evaluation, group, policy
        self._rank, self._device = job.plan.ranks[group.rank], policy.device
        self._setup = job.config.eval_setup.on_gpus(self._rank.sim_gpus)
        # Of the episodes that were played once more, to show an outcome that the first videos lack.
        self._further_videos: dict[int, bytes] = {}
        self._step = Graphed(policy.step, "Evaluation", self._device, policy.buffers)

    def run(self, directory: Path, **described: Any) -> dict[str, Any]:
        """Every rank calls this and gets the summary, which includes `described`. Rank 0 writes the files.

        --evaluation plays other episodes than those that chose model_best, and replaces no earlier result.
        """
        seed, is_test, summary = self._job.start.progress.seed, self._job.test_name is not None, None
        episodes = self._play_all(evaluation_seeds(seed, self._cfg.num, test=is_test))
        if self._group.is_leader:
            # JSON has no infinity.
            env_cfg = json.loads(json.dumps(self._setup.env_cfg, default=repr), parse_constant=str)
            with self._job.folder.staged(directory, keep_earlier=is_test) as stage, closing(episodes):
                scores = self._keep(episodes, stage)
                summary = {**described, "seed": seed, "env_cfg": env_cfg, **summarize(scores)}
                summary |= summarize_tasks(scores, self._setup.settings.tasks)
                write_text(stage / "statistics.csv", statistics_csv(scores))
                write_text(stage / "summary.json", json.dumps(summary, indent=2))
        else:
            list(episodes)
        return self._group.gather(summary)[0] or {}

    def _keep(self, episodes: Iterable[EpisodeResult], directory: Path) -> list[Score]:
        cfg, scores = self._cfg, []

        def scored() -> Iterator[Episode]:
            for index, result in enumerate(episodes):
                scores.append(_score(result))
                self._report(index, result, directory)
                if cfg.save_traj and (scores[-1].success_once or not cfg.only_save_success_traj):
                    yield _as_episode(result)

        if cfg.save_traj:
            write_demos(directory / "trajectory.h5", self._policy.spec, scored(), "evaluation")
        else:
            list(scored())
        for index, video in self._further_videos.items():
            write_bytes(directory / "videos" / f"{index}.mp4", video)
        return scores

    def _play_all(self, seeds: Sequence[int]) -> Generator[EpisodeResult, None, None]:
        """Rank 0 gets every episode, in order. The other ranks play their share, and get none."""
        cfg, group, episodes = self._cfg, self._group, list(enumerate(seeds))
        wanted = self._rank.cores if cfg.num_procs == "auto" else split(cfg.num_procs, group.size)[group.rank]
        num_procs = min(max(1, wanted), len(episodes[group.rank :: group.size]))
        round_size = _ROUND_EPISODES_PER_PROCESS * max(group.gather(num_procs)) * group.size
        with (
            started_workers(self._setup, EvalWorker, num_procs) as workers,
            torch_threads(1),
            progress_bar("Evaluating", cfg.num, shown=group.is_leader) as bar,
        ):
            outcomes = []
            for part in _chunks(episodes, round_size):
                own = {}
                for index, played in self._play(workers, iter(part[group.rank :: group.size]), cfg.videos):
                    own[index] = played
                    bar.advance(group.size)
                # One from each rank at a time, so that rank 0 never holds the whole round.
                for turn in _chunks(part, group.size):
                    result = own.pop(turn[group.rank][0]) if group.rank < len(turn) else None
                    for each in filter(None, group.gather_on_leader(result)):
                        outcomes.append(None if each.why_no_video else _score(each).success_once)
                        yield each
            again = [episodes[index] for index in self._unfilmed(outcomes)]
            for index, played in self._play(workers, iter(again), cfg.num):
                if played.video is not None:
                    self._further_videos[index] = played.video

    def _unfilmed(self, outcomes: Sequence[bool | None]) -> list[int]:
        """The first successes and failures, as far as `videos_per_outcome` asks for more than there are."""
        cfg = self._cfg
        if not cfg.save_video or None in outcomes:
            return []
        by_outcome = ([i for i, each in enumerate(outcomes) if each is wanted] for wanted in (True, False))
        return [index for own in by_outcome for index in own[: cfg.videos_per_outcome] if index >= cfg.videos]

    def _play(
        self, workers: Sequence[Worker], upcoming: Iterator[tuple[int, int]], filmed: int
    ) -> Iterator[tuple[int, EpisodeResult]]:
        """Yield (index, result) as episodes end. One whose simulator fails is played again from its start."""
        cfg, running = self._cfg, {}
        observed = tuple(self._policy.inputs) if cfg.video_observation else ()
        video = VideoConfig(cfg.video_size, cfg.fps, cfg.video_overlay, observed)

        def begin(worker: Worker, index: int, seed: int) -> None:
            running[worker] = _RunningEpisode(index, seed, policy_state=self._policy.start_state(1))
            worker.send("begin", seed, video if index < filmed else None, cfg.save_traj)

        for worker, first in zip(workers, upcoming, strict=False):
            begin(worker, *first)
        while running:
            for worker in wait_for_any(list(running)):
                episode = running[worker]
                try:
                    answer = worker.receive()
                except WorkerFailure as failure:
                    worker.replace(failure, f"in the evaluation episode of seed {episode.seed}")
                    begin(worker, episode.index, episode.seed)
                    continue
                if not isinstance(answer, EpisodeResult):
                    worker.send("step", self._act(answer, episode))
                    continue
                worker.reset_failures()
                del running[worker]
                if following := next(upcoming, None):
                    begin(worker, *following)
                yield episode.index, answer

    @torch.no_grad()
    def _act(self, obs: Obs, episode: _RunningEpisode) -> Array:
        """On a batch of one: a network's output moves with the batch size, and physics magnifies that."""
        batch = {key: torch.tensor(value, device=self._device)[None] for key, value in obs.items()}
        episode.steps += 1
        # Even a deterministic step may take random numbers, as a diffusion policy's does.
        generators = (
            torch.cuda.default_generators if self._device.type == "cuda" else [torch.default_generator]
        )
        generators[self._device.index or 0].manual_seed(derive_seed(episode.seed, episode.steps))
        deterministic = self._cfg.sample_mode in ("eval", "mean")
        actions, episode.policy_state = self._step(for_policy(batch), episode.policy_state, deterministic)
        if not (action := actions[0].cpu()).isfinite().all():
            raise RunError(
                "The policy's action holds NaN or infinity, so its weights are broken. "
                "Use an earlier checkpoint."
            )
        return action.numpy()

    def _report(self, index: int, result: EpisodeResult, directory: Path) -> None:
        if result.video is not None:
            write_bytes(directory / "videos" / f"{index}.mp4", result.video)
        elif result.why_no_video and index == 0:
            logger.warning("No videos are written: %s Set eval_cfg.save_video=False.", result.why_no_video)
        # At this level, lines go to the log file and not to the console.
        for step, reward in enumerate(result.rewards if self._cfg.log_every_step else ()):
            logger.debug("Episode %d, step %d: reward %.4f", index, step, reward)
        if self._cfg.log_every_episode:
            logger.debug("Episode %d: %s", index, _score(result))


def evaluate_checkpoint(job: "Job", group: Group, device: torch.device) -> dict[str, Any]:
    """`--evaluation`. It needs no optimizer, and demonstrations only for --reg-loss."""
    config, start = job.config, job.start
    assert job.test_name is not None
    # The launcher has built it once to check it, and logged what there is to say.
    with muted():
        policy = job.build_policy().to(device)
    summary: dict[str, Any] = {"checkpoint": str(start.source), "step": start.progress.step}
    if isinstance(start.checkpoint, Checkpoint):
        changed = changed_settings(start.checkpoint, config.written, job.spec, evaluating=True)
        summary["changed_since_training"] = list(changed)
    if job.regression_loss and group.is_leader:
        summary |= (losses := _regression_loss(policy, job))
        job.folder.write(job.folder.regression(job.test_name), json.dumps(summary), keep_earlier=True)
        logger.info("Against the demonstrations: %s.", ", ".join(f"{k} {v:.5f}" for k, v in losses.items()))
    if config.evaluation is not None:
        summary = Evaluator(job, group, policy).run(
            job.folder.path / job.test_name, **summary, written_as=job.test_name
        )
        if group.is_leader:
            logger.info("%s: %s.", start.source, describe(summary))
    return summary


@torch.no_grad()
def _regression_loss(policy: Policy, job: "Job") -> dict[str, float]:
    assert job.config.demos is not None
    errors = []
    with (
        unchanged(job.data.stamps),
        closing(
            job.config.demos.open_stream(job.data.demos, job.spec, SampleSpec(), device=policy.device)
        ) as demos,
    ):
        for left in range(len(demos), 0, -_REGRESSION_BATCH):
            batch = demos.sample(min(left, _REGRESSION_BATCH))
            actions, _ = policy.step(batch.obs, policy.start_state(len(batch.actions)), True)
            errors.append((actions - batch.actions).float())
    error = torch.cat(errors)
    return {"mse_loss": error.square().mean().item(), "abs_err": error.abs().mean().item()}


def _chunks(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _score(result: EpisodeResult) -> Score:
    once, at_end = (any(result.successes), result.successes[-1]) if result.successes else (None, None)
    strict = any(result.strict_successes) if result.strict_successes else None
    return Score(result.seed, len(result.rewards), sum(result.rewards), once, at_end, strict)


def _as_episode(result: EpisodeResult) -> Episode:
    dones = np.zeros(len(result.actions), bool)
    dones[-1] = result.terminated
    return Episode(
        obs={key: np.stack([obs[key] for obs in result.observations]) for key in result.observations[0]},
        actions=np.stack(result.actions),
        rewards=np.array(result.rewards),
        dones=dones,
        success=np.array(result.successes) if len(result.successes) == len(dones) else None,
        states=np.stack(result.states) if result.states else None,
        seed=result.seed,
    )
