"""Chooses a run's folder, and readies it without losing anything that is there."""

import itertools
import json
import logging
import os
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pyrl.config.text import config_source, flatten
from pyrl.data.formats.search import find_files
from pyrl.engine.checkpoint import RunProgress
from pyrl.engine.config import RunConfig
from pyrl.engine.job import Job
from pyrl.engine.restore import Start
from pyrl.engine.run_dir import RunDir
from pyrl.errors import InputError
from pyrl.launch.options import RunOptions
from pyrl.launch.resume import chosen_seed, find_start, seed_of
from pyrl.utils.files import unused_name
from pyrl.utils.logs import muted

logger = logging.getLogger(__name__)

_STAMP = re.compile(r"[0-9]{8}_[0-9]{6}(_[0-9]+)?")
_TEST_NAME = re.compile(r"(?!(models|tf_logs|wandb|eval_[0-9]+)$)\w[\w .,=+-]{0,99}")


@dataclass
class WorkDir:
    """Under torchrun, only rank 0 calls these."""

    options: RunOptions
    config: RunConfig
    config_name: str
    config_files: Sequence[Path]
    # Holds the folder's lock.
    cleanup: ExitStack
    _is_new: bool = False
    _is_locked: bool = False

    def find_start(self) -> tuple[RunDir, Start]:
        options, cfg = self.options, self.config.written
        try:
            seed = chosen_seed(options, cfg)
            folder, self._is_new = choose_folder(options, self.config_name, cfg["agent_cfg"]["type"], seed)
            if options.dry_run and options.evaluation and not (options.resume_from or folder.models.exists()):
                return folder, Start(RunProgress(seed=0))
            # Locked before its checkpoints are read. A new folder is made only once all is checked.
            if not (options.dry_run or self._is_new) and folder.path.exists():
                self._lock(folder)
            return folder, find_start(options, cfg, folder, self.config.train.resume_steps)
        except OSError as error:
            cause = f"{error.filename!s:.300} cannot be opened: {error.strerror}."
            raise InputError(f"{cause} Check --work-dir and --resume-from.") from error

    def check(self, job: Job) -> None:
        if not (self._is_new or self.options.dry_run):
            check_folder(job, self.options)

    def open(self, job: Job) -> tuple[RunDir, Path]:
        """The folder, ready for the run, and the path of its text log."""
        if not self._is_locked:
            job = replace(job, folder=create_dated(job.folder) if self._is_new else job.folder)
            self._lock(job.folder)
            check_folder(job, self.options)
        return job.folder, ready_folder(job, self.options, self.config_files)

    def _lock(self, folder: RunDir) -> None:
        # A live run's checkpoints may be evaluated meanwhile.
        name = "".join(filter(str.isalnum, self.options.test_name))[:100]
        self.cleanup.enter_context(folder.locked(f"test-{name}" if self.options.evaluation else "train"))
        self._is_locked = True


def choose_folder(
    options: RunOptions, config_name: str, agent_type: str, seed: int | None = None
) -> tuple[RunDir, bool]:
    """Also says whether the folder is a new dated one, which `create_dated` then makes.

    Training with a `seed` continues only a run of that seed, so that a loop over seeds trains each.
    """
    if options.work_dir is None and options.agent_type_first:
        root = Path("work_dirs", agent_type, config_name)
    else:
        root = Path("work_dirs", config_name) if options.work_dir is None else Path(options.work_dir)
        root = root.expanduser() / (agent_type if options.with_agent_type or options.agent_type_first else "")
    root = root.absolute()
    if options.work_dir is not None and not options.dev:
        return RunDir(root), False
    if options.evaluation or options.auto_resume:
        runs = [RunDir(path) for path in root.glob("*") if _STAMP.fullmatch(path.name)]
        for run in sorted(runs, key=lambda run: [int(n) for n in run.path.name.split("_")], reverse=True):
            is_trained = run.plan.exists() or run.models.exists()
            if is_trained and (options.evaluation or seed is None or seed_of(run) in (seed, None)):
                return run, False
    return RunDir(root / time.strftime("%Y%m%d_%H%M%S")), True


def create_dated(folder: RunDir) -> RunDir:
    """Runs that start in the same second each get their own."""
    path, attempts = folder.path, itertools.count(2)
    while True:
        try:
            path.mkdir(parents=True)
            return RunDir(path)
        except OSError as error:
            if not path.exists():
                raise InputError(f"{path} cannot be made: {error.strerror}. Give a --work-dir.") from error
        path = folder.path.with_name(f"{folder.path.name}_{next(attempts)}")


def check_folder(job: Job, options: RunOptions) -> None:
    """Refuse a start that would cost a checkpoint, an input, or any file that pyrl did not write."""
    folder, start = job.folder, job.start
    folder.check_version()
    if job.test_name is not None:
        _check_test_folder(job, folder, job.test_name)
        return
    if folder.described("version") and folder.plan.exists() and folder.foreign([folder.marker]):
        raise InputError(
            f"{folder.path} is a run without its list of files, {folder.manifest.name}, which `cp RUN/*` "
            "leaves out. Without it pyrl cannot tell its own files from yours. Copy that file too, or train "
            "on with --resume-from and another --work-dir."
        )
    evaluations = [path for path, step in folder.evaluations().items() if _is_ahead(job, step)]
    outputs = [folder.config, folder.plan, folder.metrics, folder.marker]
    if job.config.evaluation is not None:
        outputs += [
            path for directory in evaluations for path in job.config.evaluation.output_files(directory)
        ]
    if job.config.train.save_replay:
        outputs += [folder.replay(rank, job.plan.world_size) for rank in range(job.plan.world_size)]
    if foreign := folder.foreign(outputs):
        raise InputError(
            f"The run would overwrite {foreign[0]}, which pyrl did not write. Give another --work-dir."
        )
    if start.continues:
        _check_continuing(job, folder)
        replaced = folder.own_files(*evaluations)
    else:
        _check_afresh(job, options, folder)
        replaced = _earlier_files(folder, options)
    _check_inputs_stay(
        replaced, _inputs(job, options), "Copy it elsewhere first, or give another --work-dir."
    )


def _is_ahead(job: Job, step: int) -> bool:
    progress = job.start.progress
    is_reported = job.start.continues and progress.unreported is None
    return progress.step + is_reported <= step <= job.plan.totals.total_steps


def _check_continuing(job: Job, folder: RunDir) -> None:
    start = job.start
    ahead = [
        path
        for step, path in folder.numbered_checkpoints().items()
        if step >= start.progress.step and path != start.source
    ]
    if foreign := folder.foreign([folder.checkpoint("final"), folder.checkpoint("best"), *ahead]):
        raise InputError(
            f"Continuing would overwrite {foreign[0]}, which pyrl did not write here. "
            "Train on from it with --resume-from and another --work-dir."
        )


def _check_afresh(job: Job, options: RunOptions, folder: RunDir) -> None:
    source, old = job.start.source, sorted(folder.models.glob("model_*.ckpt"))
    if source is not None and source.resolve() in [path.resolve() for path in old]:
        raise InputError(
            f"--resume-from starts a new count, which would overwrite the checkpoints beside {source}. "
            "Give another --work-dir, or continue that run with --auto-resume."
        )
    if foreign := folder.foreign([*old, folder.checkpoint("final")]):
        raise InputError(
            f"{foreign[0]} was not written by pyrl, which will neither delete nor overwrite it. "
            "Give another --work-dir, with --resume-from to train on from it."
        )
    if old and not _cleans_up(options):
        raise InputError(
            f"{folder.path} already holds checkpoints. Continue with --auto-resume, delete that run with "
            "--clean-up, or give another --work-dir."
        )


def _check_test_folder(job: Job, folder: RunDir, name: str) -> None:
    is_taken = (folder.path / name).is_file() or RunDir(folder.path / name).plan.exists()
    if is_taken or not _TEST_NAME.fullmatch(name):
        raise InputError(
            f"--test-name {name!r} must be a plain folder name that training does not use, such as 'test'."
        )
    outputs = job.config.evaluation.output_files(folder.path / name) if job.config.evaluation else []
    if foreign := folder.foreign(outputs + [folder.regression(name)] * job.regression_loss):
        hint = f" (or {folder.manifest.name} was not copied)" if folder.foreign([folder.marker]) else ""
        raise InputError(
            f"The results would overwrite {foreign[0]}, which pyrl did not write{hint}. "
            "Give another --test-name."
        )
    if outputs:
        inputs = [job.start.source, *(_demonstrations(job) if job.regression_loss else ())]
        _check_inputs_stay(folder.own_files(folder.path / name), inputs, "Give another --test-name.")


def _cleans_up(options: RunOptions) -> bool:
    return options.clean_up and not options.auto_resume


def _earlier_files(folder: RunDir, options: RunOptions) -> list[Path]:
    """What must make way for a run that starts afresh."""
    results = [folder.config, folder.plan, folder.metrics, folder.tensorboard, folder.models]
    return folder.own_files(*([folder.path] if _cleans_up(options) else [*results, *folder.evaluations()]))


def _inputs(job: Job, options: RunOptions) -> list[Any]:
    """Any text in the config may name a file, such as the weights that a network of the user's loads."""
    values = [options.resume_from, *flatten(job.config.written).values()]
    named = [each for value in values for each in (value if isinstance(value, (list, tuple)) else [value])]
    return [*named, *_demonstrations(job)]


def _demonstrations(job: Job) -> list[Path]:
    files = []
    for section in (job.config.demos, job.config.replay):
        # What is wrong with a name is reported where the files are read.
        with suppress(InputError), muted():
            files += find_files(section.buffer_filenames, "") if section and section.buffer_filenames else []
    return files


def _check_inputs_stay(replaced: list[Path], inputs: Iterable[Any], remedy: str) -> None:
    real = {os.path.realpath(path): path for path in replaced}
    for name in [name for name in inputs if isinstance(name, (str, os.PathLike)) and "\0" not in str(name)]:
        if path := real.get(os.path.realpath(os.path.expanduser(name))):  # noqa: PTH111
            raise InputError(f"This would delete or move {path}, which the run itself reads. {remedy}")


def ready_folder(job: Job, options: RunOptions, config_files: Sequence[Path] = ()) -> Path:
    """Write what describes the run, and return the path of its text log."""
    folder, start, stamp = job.folder, job.start, time.strftime("%Y%m%d_%H%M%S")
    if job.test_name is not None:
        folder.mark()
        return folder.claim(folder.path / f"{stamp}-eval-{job.test_name}.log")
    read = {path.resolve() for path in config_files}
    if not start.continues:
        earlier = [path for path in _earlier_files(folder, options) if path.resolve() not in read]
        has_results = bool(folder.evaluations()) or (
            folder.metrics in earlier and folder.metrics.stat().st_size
        )
        if earlier and has_results and not _cleans_up(options):
            # An attempt that left no checkpoint, or whose checkpoints were taken away.
            folder.move_own(earlier, folder.path, unused_name(folder.path / "attempt"))
        else:
            folder.remove(earlier)
    folder.remove_partial_files()
    folder.mark(start.progress.seed)
    if folder.config.resolve() in read:
        folder.write(merged := folder.path / f"{stamp}-config.py", config_source(job.config.written))
        logger.info(
            "%s is an input and stays as it is. The merged config is in %s.", folder.config, merged.name
        )
    else:
        folder.write(folder.config, config_source(job.config.written))
    folder.write(folder.plan, json.dumps(job.plan.to_dict(), indent=2))
    return folder.claim(folder.path / f"{stamp}-train.log")
