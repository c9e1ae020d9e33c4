"""Finds the checkpoint that a run starts from, if any."""

import logging
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyrl.config.text import differences
from pyrl.config.values import Cfg, Count, check_value
from pyrl.engine.checkpoints import (
    Checkpoint,
    DamagedCheckpointError,
    ReferenceCheckpoint,
    RunProgress,
    read_checkpoint,
)
from pyrl.engine.job import Start
from pyrl.engine.run_folder import RunFolder
from pyrl.errors import InputError
from pyrl.launch.options import RunOptions

logger = logging.getLogger(__name__)


def find_start(options: RunOptions, cfg: Cfg, folder: RunFolder, first_step: int) -> Start:
    seed = options.seed
    if seed is None and cfg.get("seed") is not None:
        seed = check_value(cfg["seed"], Count, "seed")
    if seed is not None:
        check_value(seed, Count, "--seed")
    named = options.resume_from or check_value(cfg.get("resume_from"), str | list[str] | None, "resume_from")
    if options.evaluation:
        # What a config trains from is not what its run should be scored on.
        is_trained = bool(folder.checkpoints_newest_first())
        named = None if is_trained and (options.auto_resume or not options.resume_from) else named
        found = _read_named(named, options.resume_keys_map) if named else _read_newest(folder)
        if found is None:
            raise InputError(
                f"--evaluation found no checkpoint in {folder.models}. Train first, name the run with "
                "--work-dir, or name a checkpoint with --resume-from."
            )
        return Start(RunProgress(seed or 0, step=_step_of(*found)), *found)
    fresh = RunProgress(secrets.randbelow(2**31) if seed is None else seed)
    if options.auto_resume:
        if found := _read_newest(folder):
            return _continued(*found, fresh, seed, cfg)
        logger.warning("--auto-resume found no checkpoint in %s, so the run starts afresh.", folder.models)
    if options.resume_keys_map and not named:
        raise InputError("--resume-keys-map renames the keys of a checkpoint. Name one with --resume-from.")
    fresh = replace(fresh, step=first_step, reported_step=first_step)
    return Start(fresh, *_read_named(named, options.resume_keys_map)) if named else Start(fresh)


def _continued(
    checkpoint: Checkpoint | ReferenceCheckpoint, path: Path, fresh: RunProgress, seed: int | None, cfg: Cfg
) -> Start:
    step = _step_of(checkpoint, path)
    logger.info("Continuing from %s, at step %s.", path, f"{step:,}")
    if not isinstance(checkpoint, Checkpoint):
        return Start(replace(fresh, step=step, reported_step=step), checkpoint, path, continues=True)
    for key, (old, new) in differences(checkpoint.config, cfg).items():
        logger.warning(
            "The config has changed since the checkpoint: %s was %r, and is now %r.", key, old, new
        )
    if seed not in (None, checkpoint.progress.seed):
        logger.warning(
            "A continued run keeps its seed, %d, so %d is not used.", checkpoint.progress.seed, seed
        )
    return Start(checkpoint.progress, checkpoint, path, continues=True)


def _step_of(checkpoint: Checkpoint | ReferenceCheckpoint, path: Path) -> int:
    if isinstance(checkpoint, Checkpoint):
        return checkpoint.progress.step
    match = re.fullmatch(r"model_([0-9]+)", path.stem)
    # ManiSkill2-Learn's final checkpoint has no count, but is at least as late as its numbered ones.
    return int(match[1]) if match else max(RunFolder(path.parent.parent).numbered_checkpoints(), default=0)


def _read_newest(folder: RunFolder) -> tuple[Checkpoint | ReferenceCheckpoint, Path] | None:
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


def _read_named(named: Any, keys_map: Sequence[str]) -> tuple[Checkpoint | ReferenceCheckpoint, Path]:
    paths = [
        Path(name).expanduser() for name in ([named] if isinstance(named, (str, os.PathLike)) else named)
    ]
    checkpoints = [read_checkpoint(path) for path in paths]
    if len(paths) == 1 and not keys_map:
        return checkpoints[0], paths[0]
    merged: dict[str, Any] = {}
    for path, checkpoint in zip(paths, checkpoints, strict=True):
        if isinstance(checkpoint, Checkpoint):
            raise InputError(
                f"{path} is a pyrl checkpoint, which loads whole. Several --resume-from files and "
                "--resume-keys-map are for those of ManiSkill2-Learn. Give this one alone."
            )
        merged |= _renamed(checkpoint.state, keys_map)
    return ReferenceCheckpoint(merged), paths[-1]


def _renamed(state: Mapping[str, Any], keys_map: Sequence[str]) -> dict[str, Any]:
    """The first pattern that matches the start of a key decides; "None" drops the key."""
    try:
        rules = [(re.compile(pattern), new) for pattern, new in (rule.split("=", 1) for rule in keys_map)]
        renamed = {}
        for key, value in state.items():
            pattern, new = next(((p, new) for p, new in rules if p.match(key)), (None, key))
            if new != "None":
                renamed[key if pattern is None else pattern.sub(new, key, count=1)] = value
    except (ValueError, re.error) as error:
        raise InputError(
            f"--resume-keys-map takes PATTERN=NEW, with a regular expression ({error})."
        ) from error
    return renamed
