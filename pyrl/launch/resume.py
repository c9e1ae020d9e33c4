"""Finds the checkpoint that a run starts from, if any."""

import logging
import os
import re
import secrets
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyrl.compat.checkpoint import ReferenceCheckpoint
from pyrl.compat.keys_map import entries_of_algorithm, entries_of_file, merge_files
from pyrl.config.load import TEACHER
from pyrl.config.schema import Cfg, Count, check_value
from pyrl.config.text import differences
from pyrl.engine.checkpoint import (
    Checkpoint,
    DamagedCheckpointError,
    RunProgress,
    decode_checkpoint,
    read_checkpoint,
    read_tensors,
)
from pyrl.engine.restore import Start
from pyrl.engine.run_dir import RunDir
from pyrl.errors import InputError
from pyrl.launch.options import RunOptions

logger = logging.getLogger(__name__)

_OWN_CHECKPOINT_WINS = "--resume-from (or resume_from) has no effect: the run's own checkpoint is used."

_Found = tuple[Checkpoint | ReferenceCheckpoint, Path]


def chosen_seed(options: RunOptions, cfg: Cfg) -> int | None:
    """A config's seed is for training: runs of different seeds must be tested on the same episodes."""
    if options.seed is not None:
        return check_value(options.seed, Count, "--seed")
    seed: int | None = check_value(cfg.get("seed"), Count | None, "seed")
    return None if options.evaluation else seed


def seed_of(folder: RunDir) -> int | None:
    """An earlier release kept it in the checkpoints alone."""
    if (seed := folder.described("seed")) is not None:
        return seed
    for path in folder.checkpoints_newest_first():
        with suppress(InputError):
            checkpoint = read_checkpoint(path)
            return checkpoint.progress.seed if isinstance(checkpoint, Checkpoint) else None
    return None


def find_start(options: RunOptions, cfg: Cfg, folder: RunDir, first_step: int) -> Start:
    seed = chosen_seed(options, cfg)
    named = options.resume_from or check_value(cfg.get("resume_from"), str | list[str] | None, "resume_from")
    if options.resume_keys_map and not named:
        raise InputError("--resume-keys-map renames the keys of a checkpoint. Name one with --resume-from.")
    if options.evaluation:
        # What a config trains from is not what its run should be scored on.
        is_trained = bool(folder.checkpoints_newest_first())
        if named and is_trained and (options.auto_resume or not options.resume_from):
            logger.info(_OWN_CHECKPOINT_WINS)
            named = None
        found = _read_named(named, options) if named else _read_newest(folder)
        if found is None:
            raise InputError(
                f"--evaluation found no checkpoint in {folder.models}. Train first, name the run with "
                "--work-dir, or name a checkpoint with --resume-from."
            )
        return Start(RunProgress(seed or 0, step=step_of(*found)), *found)
    fresh = RunProgress(secrets.randbelow(2**31) if seed is None else seed)
    if options.auto_resume:
        if found := _later_best(folder, newest := _read_newest(folder)) or newest:
            if named:
                logger.info(_OWN_CHECKPOINT_WINS)
            return _continued(*found, fresh, seed, cfg)
        if cfg.get(TEACHER) and (begun_with := seed_of(folder.teacher)) is not None:
            # The run was stopped in its teacher's stage.
            fresh = RunProgress(begun_with)
            _warn_of_another_seed(begun_with, seed)
        else:
            logger.warning(
                "--auto-resume found no checkpoint in %s, so the run starts afresh.", folder.models
            )
    fresh = replace(fresh, step=first_step, reported_step=first_step)
    return Start(fresh, *_read_named(named, options)) if named else Start(fresh)


def _continued(
    checkpoint: Checkpoint | ReferenceCheckpoint, path: Path, fresh: RunProgress, seed: int | None, cfg: Cfg
) -> Start:
    step = step_of(checkpoint, path)
    logger.info("Continuing from %s, at step %s.", path, f"{step:,}")
    if not isinstance(checkpoint, Checkpoint):
        return Start(replace(fresh, step=step, reported_step=step), checkpoint, path, continues=True)
    for key, (old, new) in differences(checkpoint.config, cfg).items():
        logger.warning(
            "The config has changed since the checkpoint: %s was %r, and is now %r.", key, old, new
        )
    _warn_of_another_seed(checkpoint.progress.seed, seed)
    return Start(checkpoint.progress, checkpoint, path, continues=True)


def _warn_of_another_seed(own: int, asked: int | None) -> None:
    if asked not in (None, own):
        logger.warning("A continued run keeps its seed, %d, so %d is not used.", own, asked)


def step_of(checkpoint: Checkpoint | ReferenceCheckpoint, path: Path) -> int:
    if isinstance(checkpoint, Checkpoint):
        return checkpoint.progress.step
    match = re.fullmatch(r"model_([0-9]+)", path.stem)
    # ManiSkill2-Learn's final checkpoint has no count, but is at least as late as its numbered ones.
    return int(match[1]) if match else max(RunDir(path.parent.parent).numbered_checkpoints(), default=0)


def _read_newest(folder: RunDir) -> _Found | None:
    candidates = folder.checkpoints_newest_first()
    for path in candidates:
        try:
            return read_checkpoint(path), path
        except DamagedCheckpointError as error:
            logger.warning("%s FALLING BACK to the checkpoint before it.", error)
    if candidates:
        raise InputError(
            f"Every checkpoint in {folder.models} is damaged. Restore one, or give another --work-dir."
        )
    return None


def _later_best(folder: RunDir, newest: _Found | None) -> _Found | None:
    """A kill between an evaluation and the next checkpoint leaves the best one as the latest."""
    path = folder.checkpoint("best")
    with suppress(DamagedCheckpointError):
        best = read_checkpoint(path) if path.exists() else None
        if isinstance(best, Checkpoint) and (newest is None or best.progress.step > step_of(*newest)):
            return best, path
    return None


def _read_named(named: Any, options: RunOptions) -> _Found:
    paths = [
        Path(name).expanduser() for name in ([named] if isinstance(named, (str, os.PathLike)) else named)
    ]
    merged = None
    if len(paths) > 1 or options.resume_keys_map:
        merged = merge_files(paths, list(map(_entries, paths)), options.resume_keys_map, options.evaluation)
    return merged or read_checkpoint(paths[-1]), paths[-1]


def _entries(path: Path) -> dict[str, Any]:
    own = decode_checkpoint(content := read_tensors(path), path)
    return entries_of_algorithm(own.agent) if own else entries_of_file(content, path)
