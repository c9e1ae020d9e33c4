"""Chooses a run's folder, and readies it without losing anything that is there."""

import itertools
import json
import re
import time
from pathlib import Path

from pyrl.config.text import config_source
from pyrl.engine.job import Job
from pyrl.engine.run_folder import RunFolder
from pyrl.errors import InputError
from pyrl.files import write_text
from pyrl.launch.options import RunOptions

_STAMP = re.compile(r"[0-9]{8}_[0-9]{6}(_[0-9]+)?")
_TEST_NAME = re.compile(r"(?!(models|tf_logs|wandb|eval_[0-9]+)$)\w[\w .,=+-]{0,99}")


def choose_folder(options: RunOptions, config_name: str, agent_type: str) -> tuple[RunFolder, bool]:
    """Also says whether the folder is a new dated one, which `create_dated` then makes."""
    root = (
        Path("work_dirs", agent_type, config_name)
        if options.agent_type_first
        else Path("work_dirs", config_name)
    )
    if options.work_dir is not None:
        root = Path(options.work_dir).expanduser()
    if options.with_agent_type or options.agent_type_first:
        is_in_path = options.agent_type_first and options.work_dir is None
        root = root if is_in_path else root / agent_type
    root = root.absolute()
    if options.work_dir is not None and not options.dev:
        return RunFolder(root), False
    if options.evaluation or options.auto_resume:
        runs = [RunFolder(path) for path in root.glob("*") if _STAMP.fullmatch(path.name)]
        if trained := [run for run in runs if run.plan.exists() or run.models.exists()]:
            return max(trained, key=lambda run: [int(part) for part in run.path.name.split("_")]), False
    return RunFolder(root / time.strftime("%Y%m%d_%H%M%S")), True


def create_dated(folder: RunFolder) -> RunFolder:
    """Runs that start in the same second each get their own."""
    for attempt in itertools.count(1):
        path = folder.path.with_name(folder.path.name + (f"_{attempt}" if attempt > 1 else ""))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                path.mkdir()
                break
        except OSError as error:
            if not path.exists():
                raise InputError(f"{path} cannot be made: {error.strerror}. Give a --work-dir.") from error
    return RunFolder(path)


def check_folder(job: Job, options: RunOptions) -> None:
    """Refuse a start that would overwrite a checkpoint, or any file that pyrl did not write."""
    folder, start = RunFolder(job.folder), job.start
    folder.check_version()
    if job.test_name is not None:
        _check_test_folder(job, folder, job.test_name)
        return
    if foreign := folder.foreign([folder.config, folder.plan, folder.metrics, folder.marker]):
        raise InputError(
            f"The run would overwrite {foreign[0]}, which pyrl did not write. Give another --work-dir."
        )
    if start.continues:
        ahead = [path for step, path in folder.numbered_checkpoints().items() if step > start.progress.step]
        if foreign := folder.foreign([folder.checkpoint("final"), folder.checkpoint("best"), *ahead]):
            raise InputError(
                f"Continuing would overwrite {foreign[0]}, which pyrl did not write here. "
                "Train on from it with --resume-from and another --work-dir."
            )
        return
    old = sorted(folder.models.glob("model_*.ckpt"))
    if start.source is not None and start.source.resolve() in [path.resolve() for path in old]:
        raise InputError(
            f"--resume-from starts a new count, which would overwrite the checkpoints beside {start.source}. "
            "Give another --work-dir, or continue that run with --auto-resume."
        )
    if foreign := folder.foreign(old):
        raise InputError(
            f"{foreign[0]} was not written by pyrl, which will neither delete nor overwrite it. "
            "Give another --work-dir, with --resume-from to train on from it."
        )
    if old and not (options.clean_up and not options.auto_resume):
        raise InputError(
            f"{folder.path} already holds checkpoints. Continue with --auto-resume, delete that run with "
            "--clean-up, or give another --work-dir."
        )


def _check_test_folder(job: Job, folder: RunFolder, name: str) -> None:
    if not _TEST_NAME.fullmatch(name) or (folder.path / name).is_file():
        raise InputError(
            f"--test-name {name!r} must be a plain folder name that training does not use, such as 'test'."
        )
    outputs = job.recipe.evaluation.output_files(folder.path / name) if job.recipe.evaluation else []
    if foreign := folder.foreign(outputs):
        raise InputError(
            f"The results would overwrite {foreign[0]}, which pyrl did not write. Give another --test-name."
        )


def ready_folder(job: Job, options: RunOptions) -> Path:
    """Write what describes the run, and return the path of its text log."""
    folder, start, stamp = RunFolder(job.folder), job.start, time.strftime("%Y%m%d_%H%M%S")
    if job.test_name is not None:
        folder.mark()
        return folder.claim(folder.path / f"{stamp}-eval-{job.test_name}.log")
    if not start.continues:
        # Without checkpoints, an earlier attempt's charts and scores would only mislead.
        earlier = [folder.path] if options.clean_up else [folder.tensorboard, *folder.path.glob("eval_*")]
        for path in earlier:
            folder.remove_own(path)
    elif (final := folder.checkpoint("final")).exists():
        # The run goes on, so this is no longer its end, and --evaluation must not prefer it.
        renamed = (
            folder.checkpoint(start.progress.step) if start.source == final else final.with_suffix(".old")
        )
        final.replace(folder.claim(renamed))
    folder.remove_partial_files()
    folder.mark()
    write_text(folder.claim(folder.config), config_source(job.recipe.cfg))
    write_text(folder.claim(folder.plan), json.dumps(job.plan.to_dict(), indent=2))
    return folder.claim(folder.path / f"{stamp}-train.log")
