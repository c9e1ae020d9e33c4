"""The training loop of one rank."""

import copy
import logging
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch

from pyrl.agents.base import Context
from pyrl.data.demo_stream import DemoStream
from pyrl.demos.features import with_features
from pyrl.demos.prepare import read_start_states
from pyrl.distributed import Group
from pyrl.engine.checkpointer import Checkpointer
from pyrl.engine.evaluator import Evaluator
from pyrl.engine.forecast import Forecast
from pyrl.engine.held_out import METRIC, TIMES_A_RUN, held_out_loss
from pyrl.engine.hooks.base import Hook, HookList, RunInfo, RunResult
from pyrl.engine.hooks.curriculum import ReverseCurriculum
from pyrl.engine.hooks.diagnosis import Diagnosis
from pyrl.engine.hooks.loggers import build_loggers
from pyrl.engine.job import Job
from pyrl.engine.metrics import Row, episode_metrics, evaluation_metrics, mean_metrics
from pyrl.engine.plan import learner_threads, reaches_multiple
from pyrl.engine.runners import RUNNERS, Iteration
from pyrl.engine.scores import describe
from pyrl.engine.timing import Timer, torch_threads
from pyrl.sim.vec.episodes import EpisodeStats
from pyrl.utils.logs import muted
from pyrl.utils.progress import forecasting, progress_bar
from pyrl.utils.seeds import derive_seed

logger = logging.getLogger(__name__)

_CLONING_STEPS_A_ROUND = 100


class Trainer:
    """Each iteration is first trained, and then reported: evaluated, logged and checkpointed.

    A snapshot follows each half, so a run that ends during an evaluation resumes with that evaluation.
    """

    def __init__(
        self, job: Job, group: Group, device: torch.device, cleanup: ExitStack, hooks: Sequence[Hook] = ()
    ) -> None:
        self._job, self._group, self._rank = job, group, job.plan.ranks[group.rank]
        self._progress = replace(copy.deepcopy(job.start.progress), schedule_factor=job.plan.schedule_factor)
        self._total_steps = job.plan.totals.total_steps
        self._summary: dict[str, Any] | None = None
        torch.manual_seed(derive_seed(self._progress.seed, "weights"))
        # The launcher has built one to check it, and logged what there is to say.
        with muted():
            self.algorithm = job.build_algorithm(
                Context(job.spec, device, group, job.config.demos is not None)
            )
        self._held_out: DemoStream | None = None
        self._demos = demos = self._open_demos(device, cleanup)
        if demos is not None:
            self.algorithm.prepare(demos)
        self._timer = Timer(self._rank, group, lambda: 0.0 if demos is None else demos.wait_seconds)
        cleanup.callback(self._timer.close)
        self._forecast = Forecast(job, self._progress)
        cleanup.enter_context(forecasting(self._forecast.time_left))
        self._open_hooks(hooks, cleanup)
        self.checkpointer = Checkpointer(job, group, self.algorithm, demos, self._hooks)
        run = self._run_info()
        self._hooks.call("before_run", run)
        self.runner = RUNNERS[job.config.runner](
            job, self.algorithm, demos, self._timer, cleanup, run.episode_starts
        )
        self._forecast.runner = self.runner
        if group.is_leader and (self.algorithm.is_pretraining or job.config.runner == "offline"):
            cleanup.enter_context(self._forecast.trying_a_simulator())
        self._timer.restart()

    def run(self) -> RunResult:
        progress = self._progress
        self.checkpointer.retire_final()
        self._pretrain()
        is_new = not self._job.start.continues and progress.unreported is None
        if is_new and self._job.config.resumes_at_checkpoints:
            # Otherwise an early stop would leave nothing to continue from, not even the seed.
            self.checkpointer.snapshot(progress, is_needed=True)
            self._save_if_exact()
        while progress.unreported is not None or not progress.has_ended(self._total_steps):
            if progress.unreported is None:
                seed = self._seed_streams("iteration", progress.step)
                with self._forecast.stage("training"):
                    self._record(self.runner.iterate(progress.step, self._total_steps, seed))
            self._report()
        self.checkpointer.snapshot(progress, is_needed=True)
        self.runner.save_buffers(progress.step)
        self.checkpointer.save("final")
        result = self._job.result(progress.step, self._summary)
        self._hooks.call("after_run", result)
        return result

    def _record(self, iteration: Iteration) -> None:
        """Count what all ranks did, and leave its metrics for `_report`."""
        progress, source = self._progress, f"{type(self.algorithm).__name__}.update"
        shares = self._group.gather((mean_metrics(iteration.updates, source), iteration.episodes))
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
        self._steering.call_with_metrics(
            "after_episodes", progress.step, episodes, metrics=progress.unreported
        )

    def _report(self) -> None:
        progress, totals = self._progress, self._job.plan.totals
        before, step, row = progress.reported_step, progress.step, dict(progress.unreported or {})
        # The only iteration without steps is the cloning phase.
        after_cloning = step == before
        saves = after_cloning or reaches_multiple(before, step, totals.n_checkpoint)
        evaluates = (
            after_cloning
            or progress.has_ended(totals.total_steps)
            or reaches_multiple(before, step, totals.n_eval)
            or (
                self._is_chosen_by_loss
                and not totals.n_eval
                and reaches_multiple(before, step, -(-totals.total_steps // TIMES_A_RUN))
            )
        )
        is_exact = self._job.config.resumes_at_checkpoints
        # An evaluation may write model_best, which a run can continue from too.
        saves = saves or (is_exact and evaluates and self._job.config.evaluation is not None)
        with self._timer.phase("checkpoint"):
            self.checkpointer.snapshot(progress, is_needed=saves or evaluates)
            if saves:
                self._save_if_exact()
        if evaluates:
            row |= self._evaluate()
        measured = self._timer.measure(step - before)
        progress.seconds += measured["time/iteration"]
        row = {"step": step, "time": progress.seconds, **measured, **row}
        if not all(
            self._group.gather(self._steering.call_with_metrics("after_iteration", step, metrics=row))
        ):
            progress.stopped_short_of = totals.total_steps
            logger.info("A hook ends the run at step %s.", f"{step:,}")
            if not evaluates:
                self.checkpointer.snapshot(progress, is_needed=True)
                self._save_if_exact()
                row |= self._evaluate()
        self._forecast.note_iteration(step - before, row)
        self.runner.forget_iteration()
        self._loggers.call("after_iteration", step, row)
        progress.rows, progress.reported_step, progress.unreported = progress.rows + 1, step, None
        with self._timer.phase("checkpoint"):
            if self._has_user_hooks:
                # They may have changed the algorithm, which must be saved together with their own state.
                self.checkpointer.snapshot(progress, is_needed=saves)
            else:
                self.checkpointer.note(progress)
            if saves:
                if not is_exact:
                    self.runner.save_buffers(step)
                self.checkpointer.save(step)

    def _save_if_exact(self) -> None:
        """It comes before an evaluation, since a stop during that could not save the replay buffers."""
        if self._job.config.resumes_at_checkpoints:
            with self.runner.checkpointing_exactly(self._progress.step):
                self.checkpointer.save(self._progress.step, tells_hooks=False)

    def _evaluate(self) -> Row:
        job, progress, step = self._job, self._progress, self._progress.step
        row = self._measure_held_out()
        if job.config.evaluation is None:
            return row
        folder = job.folder.path / f"eval_{step}"
        with self._timer.phase("evaluation"), self._forecast.stage("evaluation"):
            self._summary = summary = Evaluator(job, self._group, self.algorithm.policy).run(
                folder, step=step
            )
        when = "cloning" if step == progress.reported_step else f"{step:,} steps of {self.algorithm.title}"
        logger.info("After %s: %s.", when, describe(summary))
        self._keep_if_best([summary["success_rate"] or 0.0, summary["mean_reward"]])
        self._hooks.call("after_evaluation", step, copy.deepcopy(summary), folder)
        return row | evaluation_metrics(summary)

    def _measure_held_out(self) -> Row:
        if self._held_out is None:
            return {}
        with torch_threads(learner_threads(self._rank.cores)), self._timer.phase("evaluation"):
            loss = held_out_loss(self.algorithm, self._held_out, self._job.plan.ranks[0].batch_size)
        logger.info("After %s steps: held-out loss %.4g.", f"{self._progress.step:,}", loss)
        if self._is_chosen_by_loss and math.isfinite(loss):
            self._keep_if_best([-loss])
        return {METRIC: loss}

    @property
    def _is_chosen_by_loss(self) -> bool:
        return self._held_out is not None and self._job.config.evaluation is None

    def _keep_if_best(self, score: list[float]) -> None:
        progress = self._progress
        # A loss and an evaluation's score cannot be compared, should a resumed run change between them.
        if (
            progress.best_score is None
            or len(score) != len(progress.best_score)
            or score > progress.best_score
        ):
            progress.best_score = score
            self.checkpointer.save("best")

    def _pretrain(self) -> None:
        cloning, demos = self.algorithm.cloning, self._demos
        if demos is None or cloning is None or cloning.steps_left == 0:
            return
        with (
            self._forecast.stage("cloning"),
            progress_bar("Cloning", cloning.steps_left, shown=self._group.is_leader) as bar,
        ):
            while (left := cloning.steps_left) > 0:
                self._seed_streams("cloning", left)
                started = time.monotonic()
                with torch_threads(learner_threads(self._rank.cores)), self._timer.learning():
                    updates = [cloning.step(demos) for _ in range(min(left, _CLONING_STEPS_A_ROUND))]
                    cloning.check()
                self._forecast.note_cloning(len(updates) * cloning.cfg.batch_size, time.monotonic() - started)
                means = mean_metrics(updates)
                bar.advance(
                    len(updates), f"error {means.get('clone/abs_err', means.get('clone/loss', 0)):.4f}"
                )
                if cloning.steps_left > 0:
                    self.checkpointer.snapshot(self._progress)
        self._record(Iteration(updates=updates))

    def _open_demos(self, device: torch.device, cleanup: ExitStack) -> DemoStream | None:
        job, group, stored = self._job, self._group, self._job.start.continued
        if job.config.demos is None:
            return None
        seed = derive_seed(self._progress.seed, "demos")
        paths, spec, wanted = job.data.demos, job.sample_spec.narrow(job.spec), job.sample_spec
        if encoders := self.algorithm.frozen_encoders():
            paths, spec = with_features([job.config.demos.scan(path) for path in paths], spec, encoders)
            wanted = replace(wanted, obs_keys=None)
        stream = job.config.demos.open_stream(
            paths,
            spec,
            wanted,
            rank=group.rank,
            world_size=group.size,
            seed=seed,
            device=device,
        )
        cleanup.callback(stream.close)
        if job.config.demos.holds_out(paths, spec, wanted):
            self._held_out = job.config.demos.open_stream(paths, spec, wanted, device=device, held_out=True)
            cleanup.callback(self._held_out.close)
        elif job.config.demos.held_out:
            logger.warning("There is only one episode, so none is held out.")
        if stored is not None and "demos" in stored.ranks[0]:
            stream.load_state_dict(stored.ranks[group.rank % len(stored.ranks)]["demos"])
        return stream

    def _open_hooks(self, given: Sequence[Hook], cleanup: ExitStack) -> None:
        job, config, is_leader = self._job, self._job.config, self._group.is_leader
        hooks: list[Hook] = []
        if config.train.curriculum_cfg is not None:
            hooks.append(
                ReverseCurriculum(
                    config.train.curriculum_cfg, read_start_states(job.data.demos), self._progress.seed
                )
            )
        hooks += [kind(**options) for kind, options in config.hooks if is_leader or kind.every_rank]
        hooks += [hook for hook in given if is_leader or hook.every_rank]
        self._has_user_hooks = any(self._group.gather(bool(config.hooks or given)))
        diagnosis = Diagnosis(job.plan, renders_on_gpu=self._rank.max_procs is not None)
        loggers = [*build_loggers(config, self._forecast.under_way), diagnosis] if is_leader else []
        self._hooks = HookList([*hooks, *loggers])
        # The loggers see an iteration after the hooks that may add to its metrics, or end the run.
        self._steering, self._loggers = HookList(hooks), HookList(loggers)
        for hook in self._hooks:
            cleanup.enter_context(closing(hook))
        self._hooks.load_state_dict(job.start.continued.hooks if job.start.continued else {})

    def _run_info(self) -> RunInfo:
        job, progress = self._job, self._progress
        return RunInfo(
            work_dir=job.folder.path,
            config=copy.deepcopy(job.config.written),
            plan=job.plan.to_dict(),
            spec=job.spec,
            seed=progress.seed,
            total_steps=self._total_steps,
            step=progress.reported_step,
            iterations=progress.rows,
            rank=self._group.rank,
            algorithm=self.algorithm,
        )

    def _seed_streams(self, *purpose: int | str) -> int:
        seed = derive_seed(self._progress.seed, self._group.rank, *purpose)
        torch.manual_seed(seed)
        return seed
