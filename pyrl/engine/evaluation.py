"""`eval_cfg`: scores a policy on episodes that are spread over the ranks."""

import json
import logging
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from pyrl.config.schema import Cfg, CountOrAll, Positive, PositiveCount
from pyrl.data.formats.writing import Episode, write_demos
from pyrl.distributed import Group
from pyrl.engine.playing import Actor, Assignment, play
from pyrl.engine.run_folder import RunFolder
from pyrl.engine.scores import Score, statistics_csv, summarize
from pyrl.engine.sizes import split
from pyrl.engine.threads import torch_threads
from pyrl.policies.actor import Policy
from pyrl.registry import EVALUATIONS
from pyrl.sim.vec.eval_worker import EpisodeResult, EvalWorker, VideoConfig
from pyrl.sim.vec.setup import WorkerSetup
from pyrl.sim.vec.worker import started_workers
from pyrl.spaces import EnvSpec
from pyrl.utils.files import write_bytes, write_text
from pyrl.utils.progress import progress_bar
from pyrl.utils.seeds import evaluation_seeds

logger = logging.getLogger(__name__)

# Episodes are played in rounds, which bounds the memory that a rank's trajectories and videos take.
_ROUND_EPISODES_PER_PROCESS = 8


@dataclass(frozen=True)
class EvaluationSite:
    """Where an evaluation runs, and where its results go."""

    setup: WorkerSetup
    group: Group
    cores: int
    folder: RunFolder
    name: str
    # For --evaluation: other episodes than those that chose model_best, and no earlier result is replaced.
    is_test: bool = False


@EVALUATIONS.register_module(name=["Evaluation", "BatchEvaluation"])
@dataclass(frozen=True)
class Evaluation:
    IGNORED_KEYS: ClassVar[Mapping[str, str]] = {
        "use_log": "ManiSkill2-Learn ignores it too",
        "use_hidden_state": "no policy has a hidden state",
        "enable_merge": "the results of all processes always form one set of files",
        "log_all": "the results of all processes always reach one log",
    }
    REFUSED_KEYS: ClassVar[Mapping[str, str]] = {
        "eval_levels": "it is a leftover of ManiSkill 1; --seed chooses the episodes"
    }

    num: Annotated[int, Field(ge=1, le=10**6)] = 1
    num_procs: PositiveCount | Literal["auto"] = 1
    sample_mode: Literal["eval", "mean", "sample", "explore"] = "eval"
    save_video: bool = True
    num_videos: CountOrAll = 5
    video_size: Annotated[int, Field(ge=16, le=4096)] = 256
    fps: Positive = 20.0
    video_format: Literal["mp4"] = "mp4"
    save_traj: bool = True
    only_save_success_traj: bool = False
    log_every_episode: bool = True
    log_every_step: bool = False
    env_cfg: Cfg | None = None

    def output_files(self, directory: Path) -> list[Path]:
        videos = [directory / "videos" / f"{episode}.mp4" for episode in range(self._filmed)]
        trajectory = [directory / "trajectory.h5"] * self.save_traj
        return [directory / "summary.json", directory / "statistics.csv", *trajectory, *videos]

    def run(self, policy: Policy, site: EvaluationSite, seed: int, **described: Any) -> dict[str, Any]:
        """Every rank calls this and gets the summary, which includes `described`. Rank 0 writes the files."""
        summary = None
        if site.group.is_leader:
            # JSON has no infinity.
            env_cfg = json.loads(json.dumps(site.setup.env_cfg, default=repr), parse_constant=str)
            with site.folder.staged(site.folder.path / site.name, keep_earlier=site.is_test) as directory:
                scores = self._keep(self._play_all(policy, site, seed), policy.spec, directory)
                summary = {**described, "seed": seed, "env_cfg": env_cfg, **summarize(scores)}
                write_text(directory / "statistics.csv", statistics_csv(scores))
                write_text(directory / "summary.json", json.dumps(summary, indent=2))
        else:
            list(self._play_all(policy, site, seed))
        return site.group.gather(summary)[0] or {}

    def _keep(
        self, episodes: Generator[EpisodeResult, None, None], spec: EnvSpec, directory: Path
    ) -> list[Score]:
        scores: list[Score] = []

        def scored() -> Iterator[EpisodeResult]:
            for episode, played in enumerate(episodes):
                scores.append(_score(played))
                self._report(episode, played, directory)
                if self.save_traj and (scores[-1].success_once or not self.only_save_success_traj):
                    yield played

        with closing(episodes):
            if self.save_traj:
                write_demos(directory / "trajectory.h5", spec, map(_as_episode, scored()), "evaluation")
            else:
                list(scored())
        return scores

    @property
    def _filmed(self) -> int:
        if not self.save_video:
            return 0
        return self.num if self.num_videos < 0 else min(self.num, self.num_videos)

    def _play_all(
        self, policy: Policy, site: EvaluationSite, seed: int
    ) -> Generator[EpisodeResult, None, None]:
        """Rank 0 gets every episode, in order. The other ranks play their share, and get none."""
        group, video_config = site.group, VideoConfig(self.video_size, self.fps)
        assignments = [
            Assignment(
                episode, episode_seed, video_config if episode < self._filmed else None, self.save_traj
            )
            for episode, episode_seed in enumerate(evaluation_seeds(seed, self.num, test=site.is_test))
        ]
        wanted = site.cores if self.num_procs == "auto" else split(self.num_procs, group.size)[group.rank]
        num_procs = min(max(1, wanted), len(assignments[group.rank :: group.size]))
        round_size = _ROUND_EPISODES_PER_PROCESS * max(group.gather(num_procs)) * group.size
        act = Actor(policy, sample=self.sample_mode in ("sample", "explore"))
        with (
            started_workers(site.setup, EvalWorker, num_procs) as workers,
            torch_threads(1),
            progress_bar("Evaluating", self.num, shown=group.is_leader) as bar,
        ):
            for part in _rounds(assignments, round_size):
                own = dict(play(act, workers, part[group.rank :: group.size]))
                # One from each rank at a time, so that rank 0 never holds the whole round.
                for turn in _rounds(part, group.size):
                    played = own.pop(turn[group.rank].episode) if group.rank < len(turn) else None
                    yield from filter(None, group.gather_on_leader(played))
                bar.advance(len(part))

    def _report(self, episode: int, played: EpisodeResult, directory: Path) -> None:
        if played.video is not None:
            write_bytes(directory / "videos" / f"{episode}.mp4", played.video)
        elif played.why_no_video and episode == 0:
            logger.warning("No videos are written: %s Set eval_cfg.save_video=False.", played.why_no_video)
        # At this level, lines go to the log file and not to the console.
        for step, reward in enumerate(played.rewards if self.log_every_step else ()):
            logger.debug("Episode %d, step %d: reward %.4f", episode, step, reward)
        if self.log_every_episode:
            logger.debug("Episode %d: %s", episode, _score(played))


def _rounds(assignments: Sequence[Assignment], size: int) -> Iterable[Sequence[Assignment]]:
    return (assignments[start : start + size] for start in range(0, len(assignments), size))


def _score(played: EpisodeResult) -> Score:
    once, at_end = (any(played.successes), played.successes[-1]) if played.successes else (None, None)
    strict = any(played.strict_successes) if played.strict_successes else None
    return Score(played.seed, len(played.rewards), sum(played.rewards), once, at_end, strict)


def _as_episode(played: EpisodeResult) -> Episode:
    dones = np.zeros(len(played.actions), bool)
    dones[-1] = played.terminated
    return Episode(
        obs={key: np.stack([obs[key] for obs in played.observations]) for key in played.observations[0]},
        actions=np.stack(played.actions),
        rewards=np.array(played.rewards),
        dones=dones,
        success=np.array(played.successes) if len(played.successes) == len(dones) else None,
        states=np.stack(played.states) if played.states else None,
        seed=played.seed,
    )
