"""Times an iteration, and tells the logs and the console about it."""

import logging
import time
from contextlib import ExitStack, closing
from dataclasses import replace

from pyrl.distributed import Group
from pyrl.engine.checkpoints import RunProgress
from pyrl.engine.diagnosis import diagnose
from pyrl.engine.job import Job
from pyrl.engine.load_meter import LoadMeter
from pyrl.engine.metrics import MetricsLog, Row
from pyrl.engine.phases import PHASES, PhaseClock
from pyrl.engine.rows import console_note, mean_metrics
from pyrl.engine.run_folder import RunFolder
from pyrl.engine.sizes import reaches_multiple
from pyrl.utils.progress import Bar, console

logger = logging.getLogger(__name__)

# The first iteration holds one-off work, such as the critic's warm-up.
_ITERATION_TO_DIAGNOSE = 2


class Reporter:
    def __init__(
        self, job: Job, group: Group, progress: RunProgress, clock: PhaseClock, cleanup: ExitStack
    ) -> None:
        self._job, self._group, self._progress, self._clock = job, group, progress, clock
        self._share = job.plan.ranks[group.rank]
        self._load = cleanup.enter_context(closing(LoadMeter(self._share.cores, self._share.gpu)))
        self._learning_iterations = 0
        self._others_percent = 0.0
        stats = job.recipe.train.ep_stats_cfg if job.recipe.rollout and job.recipe.rollout.with_info else None
        self._awaited_info = list((stats or {}).get("info_keys_mode", ()))
        if job.spec.identity.get("camera_backend") != "vulkan":
            # Its simulators are given a card, but do not draw on it.
            self._share = replace(self._share, sim_gpus=())
        if group.is_leader:
            log = MetricsLog(RunFolder(job.folder), job.recipe.log, progress, job.recipe.cfg)
            self._log = cleanup.enter_context(closing(log))
        self._measured_at = time.perf_counter()

    def report(self, values: Row, bar: Bar) -> None:
        progress, train = self._progress, self._job.recipe.train
        before, step = progress.reported_step, progress.step
        phases, measured = self._measure(step - before)
        row = {"step": step, **measured, **values}
        is_last = step >= self._job.plan.totals.total_steps

        def is_due(period: int | None) -> bool:
            return not period or is_last or step == before or reaches_multiple(before, step, period)

        if self._group.is_leader:
            self._log.write(row, chart=is_due(train.n_log))
            self._name_absent_info(row)
        progress.rows += 1
        progress.reported_step, progress.unreported = step, None
        if self._group.is_leader and step > before:
            self._show(row, bar, is_due(train.print_steps))
            self._learning_iterations += step > self._job.plan.totals.warm_steps
            if self._learning_iterations == _ITERATION_TO_DIAGNOSE and not is_last:
                logger.info("%s", diagnose(phases, self._share, self._others_percent))

    def conclude(self) -> None:
        if self._group.is_leader and self._progress.phase_seconds:
            logger.info("%s", diagnose(self._progress.phase_seconds, self._share, self._others_percent))

    def _name_absent_info(self, row: Row) -> None:
        """Only episodes can show which keys the env's `info` has."""
        if "env/lens_mean" not in row:
            return
        for key in self._awaited_info:
            if f"env/{key}_mean" not in row:
                logger.warning(
                    "train_cfg.ep_stats_cfg.info_keys_mode.%s has no effect so far: the info of the first "
                    "episodes has no such key. Check its spelling.",
                    key,
                )
        self._awaited_info = []

    def _measure(self, steps: int) -> tuple[dict[str, float], Row]:
        """Phase times are means over the ranks."""
        progress = self._progress
        shares = self._group.gather({**self._clock.take(), **self._load.read()})
        means = mean_metrics(shares)
        phases = {phase: means.pop(phase) for phase in PHASES}
        self._others_percent = means["load/cpu_others_percent"]
        now = time.perf_counter()
        seconds, self._measured_at = now - self._measured_at, now
        progress.seconds += seconds
        if steps:
            progress.phase_seconds = {p: progress.phase_seconds.get(p, 0.0) + phases[p] for p in PHASES}
        training_seconds = max(seconds - phases["evaluation"], 1e-9)
        return phases, {
            "time": progress.seconds,
            "steps_per_second": steps / training_seconds,
            "time/iteration": seconds,
            **{f"time/{phase}": value for phase, value in phases.items()},
            **means,
            **{key: sum(share[key] for share in shares) for key in ("load/memory_mb", "load/open_files")},
        }

    def _show(self, row: Row, bar: Bar, prints: bool) -> None:
        note = console_note(row, self._job.recipe.train)
        bar.advance(0, note)
        # On a terminal the bar says all this, and the line goes to the log file alone.
        level = logging.INFO if prints and not console().is_terminal else logging.DEBUG
        total = self._job.plan.totals.total_steps
        logger.log(level, "Step %s/%s  %s  %s", f"{row['step']:,}", f"{total:,}", bar.eta(), note)
