"""The training loop of one rank."""

import copy
import logging
from contextlib import ExitStack
from typing import Any

import torch

from pyrl.agents.base import AgentContext
from pyrl.data.batch import SampleSpec
from pyrl.data.demo_stream import DemoStream
from pyrl.demos.prepare import read_start_states
from pyrl.distributed import Group
from pyrl.engine.checkpoints import Checkpoint
from pyrl.engine.curriculum import ReverseCurriculum
from pyrl.engine.evaluation import EvaluationSite
from pyrl.engine.job import Job, RunResult
from pyrl.engine.phases import PhaseClock
from pyrl.engine.regimes import REGIMES, Iteration, Rank
from pyrl.engine.reporter import Reporter
from pyrl.engine.restoring import restore_agent
from pyrl.engine.rows import episode_metrics, evaluation_metrics, mean_metrics
from pyrl.engine.run_folder import RunFolder
from pyrl.engine.scores import describe
from pyrl.engine.sizes import learner_threads, reaches_multiple
from pyrl.engine.snapshots import Snapshots
from pyrl.engine.threads import torch_threads
from pyrl.sim.vec.episodes import EpisodeStats
from pyrl.utils.progress import Bar, progress_bar
from pyrl.utils.seeds import derive_seed

logger = logging.getLogger(__name__)

_CLONING_STEPS_A_ROUND = 100


class Trainer:
    """Each iteration is first trained, and then reported: evaluated, logged and checkpointed.

    A snapshot follows each half, so a run that ends during an evaluation resumes with that evaluation.
    """

    def __init__(self, job: Job, group: Group, device: torch.device, cleanup: ExitStack) -> None:
        self._job, self._group = job, group
        self._share = job.plan.ranks[group.rank]
        self._progress = copy.deepcopy(job.start.progress)
        self._last_step = job.plan.totals.total_steps
        self._summary: dict[str, Any] | None = None
        torch.manual_seed(derive_seed(self._progress.seed, "weights"))
        self._agent = job.recipe.build_agent(AgentContext(job.spec, device, group), self._share.batch_size)
        restore_agent(self._agent, job.start)
        self._demos = demos = self._open_demos(device, cleanup)
        self._clock = PhaseClock(group, device, lambda: 0.0 if demos is None else demos.wait_seconds)
        self._curriculum = self._open_curriculum(cleanup)
        starts = None if self._curriculum is None else self._curriculum.starts
        self.regime = REGIMES[job.recipe.regime](
            Rank(job, group, device, self._agent, demos, self._clock, cleanup, starts)
        )
        self.snapshots = Snapshots(
            job, group, self._agent, lambda: {} if demos is None else {"demos": demos.state_dict()}
        )
        self._reporter = Reporter(job, group, self._progress, self._clock, cleanup)

    def run(self) -> RunResult:
        progress = self._progress
        self.snapshots.retire_final()
        self._clone()
        with progress_bar(
            "Training", self._last_step, done=progress.step, shown=self._group.is_leader, lines=False
        ) as bar:
            if progress.unreported is not None:
                self.snapshots.take(progress)
                self._report(bar)
            while progress.step < self._last_step:
                seed = self._seed_streams("iteration", progress.step)
                iteration = self.regime.iterate(progress.step, self._last_step, seed)
                bar.advance(iteration.steps)
                self._finish(iteration)
                self._report(bar)
        self.snapshots.take(progress)
        self.regime.save_buffers(progress.step)
        self.snapshots.save("final")
        self._reporter.conclude()
        return RunResult(self._job.plan.to_dict(), self._job.folder, progress.step, self._summary)

    def _open_demos(self, device: torch.device, cleanup: ExitStack) -> DemoStream | None:
        job, group, stored = self._job, self._group, self._job.start.checkpoint
        if job.recipe.demos is None:
            return None
        stream = job.recipe.demos.open_stream(
            job.demo_files,
            job.spec,
            SampleSpec(self._agent.demo_fields),
            rank=group.rank,
            world_size=group.size,
            seed=derive_seed(self._progress.seed, "demos"),
            device=device,
        )
        cleanup.callback(stream.close)
        if job.start.continues and isinstance(stored, Checkpoint) and "demos" in stored.ranks[0]:
            stream.load_state_dict(stored.ranks[group.rank % len(stored.ranks)]["demos"])
        return stream

    def _open_curriculum(self, cleanup: ExitStack) -> ReverseCurriculum | None:
        if (settings := self._job.recipe.train.curriculum) is None:
            return None
        curriculum = ReverseCurriculum(settings, read_start_states(self._job.demo_files))
        cleanup.callback(curriculum.close)
        if self._progress.curriculum is not None:
            curriculum.load_state_dict(self._progress.curriculum)
        return curriculum

    def _seed_streams(self, *purpose: int | str) -> int:
        seed = derive_seed(self._progress.seed, self._group.rank, *purpose)
        torch.manual_seed(seed)
        return seed

    def _clone(self) -> None:
        agent, demos = self._agent, self._demos
        if demos is None or agent.cloning_steps_left == 0:
            return
        with progress_bar("Cloning", agent.cloning_steps_left, shown=self._group.is_leader) as bar:
            while (left := agent.cloning_steps_left) > 0:
                self._seed_streams("cloning", left)
                with torch_threads(learner_threads(self._share.cores)), self._clock.learning():
                    updates = [agent.clone(demos) for _ in range(min(left, _CLONING_STEPS_A_ROUND))]
                    agent.check_updates()
                bar.advance(len(updates), f"action error {mean_metrics(updates).get('clone/abs_err', 0):.4f}")
                if agent.cloning_steps_left > 0:
                    self.snapshots.take(self._progress)
        self._finish(Iteration(updates=updates))

    def _finish(self, iteration: Iteration) -> None:
        progress = self._progress
        shares = self._group.gather((mean_metrics(iteration.updates), iteration.episodes))
        episodes = sum((own for _, own in shares), EpisodeStats())
        progress.step += iteration.steps
        progress.episodes += len(episodes)
        progress.updates += len(iteration.updates) if iteration.steps else 0
        progress.unreported = {
            **mean_metrics(learned for learned, _ in shares),
            **episode_metrics(episodes),
            "train/num_episodes": len(episodes),
            "train/total_episodes": progress.episodes,
            "train/total_updates": progress.updates,
        }
        if self._curriculum is not None:
            progress.unreported |= self._curriculum.follow(episodes, progress.step / self._last_step)
            progress.curriculum = self._curriculum.state_dict()
        with self._clock.phase("checkpoint"):
            self.snapshots.take(progress)

    def _report(self, bar: Bar) -> None:
        progress, totals = self._progress, self._job.plan.totals
        before, step, values = progress.reported_step, progress.step, dict(progress.unreported or {})
        # The only iteration without steps is the cloning phase.
        after_cloning, is_last = step == before, step >= self._last_step
        if after_cloning or is_last or reaches_multiple(before, step, totals.n_eval):
            agent = self._job.recipe.cfg["agent_cfg"]["type"]
            agent = "DAPG+PPO" if agent == "PPO" and self._demos is not None else agent
            title = "After cloning" if after_cloning else f"After {step:,} steps of {agent}"
            values |= self._evaluate(title)
        self._reporter.report(values, bar)
        with self._clock.phase("checkpoint"):
            self.snapshots.note(progress)
            if after_cloning or reaches_multiple(before, step, totals.n_checkpoint):
                self.regime.save_buffers(step)
                self.snapshots.save(step)

    def _evaluate(self, title: str) -> dict[str, float]:
        job, progress = self._job, self._progress
        if job.recipe.evaluation is None or job.eval_setup is None:
            return {}
        setup = job.eval_setup.on_gpus(self._share.sim_gpus)
        site = EvaluationSite(
            setup, self._group, self._share.cores, RunFolder(job.folder), f"eval_{progress.step}"
        )
        with self._clock.phase("evaluation"):
            self._summary = job.recipe.evaluation.run(
                self._agent.policy, site, progress.seed, step=progress.step
            )
        if self._group.is_leader:
            logger.info("%s: %s.", title, describe(self._summary))
        score = [self._summary["success_rate"] or 0.0, self._summary["mean_reward"]]
        if progress.best_score is None or score > progress.best_score:
            progress.best_score = score
            self.snapshots.save("best")
        return evaluation_metrics(self._summary)
