"""Takes a checked config through its folder, its plan and its demonstrations to its ranks."""

import logging
import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from pyrl.distributed import Group
from pyrl.engine.checkpoints import RunProgress
from pyrl.engine.job import Job, RunResult, Start
from pyrl.engine.run_folder import RunFolder
from pyrl.errors import InputError
from pyrl.launch.devices import Placement
from pyrl.launch.heartbeat import watching_self
from pyrl.launch.local_ranks import run_local_ranks
from pyrl.launch.making_job import estimate_memory, make_job, with_demos
from pyrl.launch.options import RunOptions
from pyrl.launch.plan_table import plan_table
from pyrl.launch.preflight import Checked
from pyrl.launch.rank import do_job
from pyrl.launch.seating import local_cpus, local_rank, local_seats
from pyrl.launch.signals import StopGuard
from pyrl.launch.starting import chosen_seed, find_start
from pyrl.launch.work_dir import check_folder, choose_folder, create_dated, ready_folder
from pyrl.utils.logs import RunLog

logger = logging.getLogger(__name__)


@dataclass
class Launcher:
    """Under torchrun every rank has one, and rank 0's does all that touches the run's folder."""

    checked: Checked
    options: RunOptions
    config_name: str
    placements: list[Placement]
    log: RunLog
    guard: StopGuard
    stack: ExitStack
    _is_locked: bool = False

    def launch(self, torchrun_group: Group | None) -> RunResult:
        options, group = self.options, torchrun_group or Group()
        seats, cpus = local_seats(self.placements, self.checked.setup), local_cpus(self.placements)
        if torchrun_group is not None:
            seats = group.gather(seats[local_rank()])
        folder, is_new, start = group.agree(self._find_start, leader_only=True)
        job, fields = group.agree(lambda: make_job(self.checked, options, seats, folder, start))
        logger.info("%s", plan_table(job.recipe, job.plan))
        for note in job.plan.notes if not options.evaluation else ():
            logger.info("Note: %s", note)
        if start.source == folder.checkpoint("final") and start.continues and self._has_ended(job):
            return RunResult(job.plan.to_dict(), job.folder, start.progress.step)
        if not (is_new or options.dry_run):
            group.agree(lambda: check_folder(job, options), leader_only=True)
        job = group.agree(lambda: with_demos(job, fields, options.dry_run))
        if not options.evaluation:
            estimate_memory(job, fields, len(self.placements))
        if options.dry_run:
            return RunResult(job.plan.to_dict())
        path, log_path = group.agree(lambda: self._open_folder(job, is_new), leader_only=True)
        job = replace(job, folder=path)
        self.log.write_to(log_path)
        logger.info("Seed %d. Results go to %s", start.progress.seed, path)
        if job.plan.world_size > group.size:
            return run_local_ranks(job, cpus, self.log, log_path, options.debug)
        os.sched_setaffinity(0, cpus[local_rank()])
        if torchrun_group is None:
            self.stack.enter_context(watching_self(self.guard.fail))
        return do_job(job, group, self.guard, options.debug)

    def _find_start(self) -> tuple[RunFolder, bool, Start]:
        try:
            return self._look_for_start()
        except OSError as error:
            cause = f"{error.filename!s:.300} cannot be opened: {error.strerror}."
            raise InputError(f"{cause} Check --work-dir and --resume-from.") from error

    def _look_for_start(self) -> tuple[RunFolder, bool, Start]:
        options, recipe = self.options, self.checked.recipe
        seed = chosen_seed(options, recipe.cfg)
        folder, is_new = choose_folder(options, self.config_name, recipe.cfg["agent_cfg"]["type"], seed)
        if options.dry_run and options.evaluation and not (options.resume_from or folder.models.exists()):
            return folder, is_new, Start(RunProgress(seed=0))
        # Locked before its checkpoints are read. A new folder is made only once all is checked.
        self._is_locked = not (options.dry_run or is_new) and folder.path.exists()
        if self._is_locked:
            self._lock(folder)
        return folder, is_new, find_start(options, recipe.cfg, folder, recipe.train.resume_steps)

    def _open_folder(self, job: Job, is_new: bool) -> tuple[Path, Path]:
        if not self._is_locked:
            folder = create_dated(RunFolder(job.folder)) if is_new else RunFolder(job.folder)
            job = replace(job, folder=folder.path)
            self._lock(folder)
            check_folder(job, self.options)
        return job.folder, ready_folder(job, self.options, self.checked.config_files)

    def _lock(self, folder: RunFolder) -> None:
        # A live run's checkpoints may be evaluated meanwhile.
        name = "".join(filter(str.isalnum, self.options.test_name))[:100]
        self.stack.enter_context(folder.locked(f"test-{name}" if self.options.evaluation else "train"))

    def _has_ended(self, job: Job) -> bool:
        step = job.start.progress.step
        if step >= job.plan.totals.total_steps:
            logger.info("The run ended at step %s. Raise train_cfg.total_steps to extend it.", f"{step:,}")
        return step >= job.plan.totals.total_steps
