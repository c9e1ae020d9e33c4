"""Finds the checkpoint that a run starts from, if any."""

import logging
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from pyrl.compat.weights import without_wrapper
from pyrl.config.schema import Cfg, Count, check_value
from pyrl.config.text import differences
from pyrl.engine.checkpoints import (
    FORMAT,
    Checkpoint,
    DamagedCheckpointError,
    ReferenceCheckpoint,
    RunProgress,
    read_checkpoint,
    read_tensors,
)
from pyrl.engine.job import Start
from pyrl.engine.restoring import PartialCheckpoint
from pyrl.engine.run_folder import RunFolder
from pyrl.errors import InputError
from pyrl.launch.options import RunOptions

logger = logging.getLogger(__name__)

_OWN_CHECKPOINT_WINS = "--resume-from (or resume_from) has no effect: the run's own checkpoint is used."
_DROP = "None"

_Found = tuple[Checkpoint | ReferenceCheckpoint, Path]


def chosen_seed(options: RunOptions, cfg: Cfg) -> int | None:
    """A config's seed is for training: runs of different seeds must be tested on the same episodes."""
    if options.seed is not None:
        return check_value(options.seed, Count, "--seed")
    seed: int | None = check_value(cfg.get("seed"), Count | None, "seed")
    return None if options.evaluation else seed


def seed_of(folder: RunFolder) -> int | None:
    """An earlier release kept it in the checkpoints alone."""
    if (seed := folder.described("seed")) is not None:
        return seed
    for path in folder.checkpoints_newest_first():
        with suppress(InputError):
            checkpoint = read_checkpoint(path)
            return checkpoint.progress.seed if isinstance(checkpoint, Checkpoint) else None
    return None


def find_start(options: RunOptions, cfg: Cfg, folder: RunFolder, first_step: int) -> Start:
    seed = chosen_seed(options, cfg)
    named = options.resume_from or check_value(cfg.get("resume_from"), str | list[str] | None, "resume_from")
    _report_idle_flags(options)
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
        return Start(RunProgress(seed or 0, step=_step_of(*found)), *found)
    fresh = RunProgress(secrets.randbelow(2**31) if seed is None else seed)
    if options.auto_resume:
        if found := _later_best(folder, newest := _read_newest(folder)) or newest:
            if named:
                logger.info(_OWN_CHECKPOINT_WINS)
            return _continued(*found, fresh, seed, cfg)
        logger.warning("--auto-resume found no checkpoint in %s, so the run starts afresh.", folder.models)
    fresh = replace(fresh, step=first_step, reported_step=first_step)
    return Start(fresh, *_read_named(named, options)) if named else Start(fresh)


def _report_idle_flags(options: RunOptions) -> None:
    if options.clean_up and (options.evaluation or options.auto_resume):
        logger.info("--clean-up has no effect with --evaluation or --auto-resume, as in ManiSkill2-Learn.")
    if options.test_name != RunOptions.test_name and not options.evaluation:
        logger.info("--test-name has no effect without --evaluation. Name a training run with --work-dir.")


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


def _read_newest(folder: RunFolder) -> _Found | None:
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


def _later_best(folder: RunFolder, newest: _Found | None) -> _Found | None:
    """A kill between an evaluation and the next checkpoint leaves the best one as the latest."""
    path = folder.checkpoint("best")
    with suppress(DamagedCheckpointError):
        best = read_checkpoint(path) if path.exists() else None
        if isinstance(best, Checkpoint) and (newest is None or best.progress.step > _step_of(*newest)):
            return best, path
    return None


def _read_named(named: Any, options: RunOptions) -> _Found:
    keys_map = options.resume_keys_map
    paths = [
        Path(name).expanduser() for name in ([named] if isinstance(named, (str, os.PathLike)) else named)
    ]
    if len(paths) == 1 and not keys_map:
        return read_checkpoint(paths[0]), paths[0]
    rules = _read_rules(keys_map)
    files = [_entries(path) for path in paths]
    for pattern, new in rules:
        if not any(pattern.match(key) for entries in files for key in entries) and new != _DROP:
            raise InputError(
                f"--resume-keys-map {pattern.pattern!r} matches the start of no key in the checkpoint. "
                f"Its keys look like {next(iter(files[0]))!r}."
            )
    files = [_renamed(entries, rules) for entries in files]
    merged = {key: value for entries in files for key, value in entries.items()}
    if idle := _overridden(paths, files, options.evaluation):
        remedy = " To score each, run --evaluation once for each, with its own --test-name."
        logger.warning(
            "--resume-from lays its files over one another, so nothing is used of %s.%s",
            *(", ".join(map(str, idle)), remedy if options.evaluation else ""),
        )
    if options.evaluation and idle == paths[:-1] and not keys_map:
        return read_checkpoint(paths[-1]), paths[-1]
    if not any(isinstance(value, Tensor) and "." in key for key, value in merged.items()):
        raise InputError("--resume-keys-map drops every weight. Keep some, or remove --resume-from.")
    is_partial = any(new == _DROP for _, new in rules)
    return (PartialCheckpoint if is_partial else ReferenceCheckpoint)(merged), paths[-1]


def _overridden(paths: list[Path], files: list[dict[str, Any]], evaluating: bool) -> list[Path]:
    """The files whose every weight a later file replaces. Only the policy's count in an evaluation."""
    used = ("actor.", "obs_rms.") if evaluating else ("",)
    source = {key: index for index, entries in enumerate(files) for key in entries if key.startswith(used)}
    return [path for index, path in enumerate(paths) if index not in source.values()]


def _entries(path: Path) -> dict[str, Any]:
    """A file's entries under ManiSkill2-Learn's top-level names. It may hold only part of an agent."""
    content = read_tensors(path)
    if isinstance(content, Mapping) and content.get("format") == FORMAT:
        checkpoint = read_checkpoint(path)
        assert isinstance(checkpoint, Checkpoint)
        policy, networks = checkpoint.agent["policy"], checkpoint.agent.get("networks", {})
        return {re.sub(r"^normalizer\.stats\.", "obs_rms.", key): value for key, value in policy.items()} | {
            f"{name}.{key}": value for name, weights in networks.items() for key, value in weights.items()
        }
    state = content.get("state_dict", content) if isinstance(content, Mapping) else None
    if not isinstance(state, Mapping) or not any(isinstance(value, Tensor) for value in state.values()):
        raise InputError(f"{path} is a torch file, but holds no named weights. Check the path.")
    return without_wrapper(state)


def _read_rules(keys_map: Sequence[str]) -> list[tuple[re.Pattern[str], str]]:
    rules = []
    for rule in keys_map:
        try:
            text, new = rule.split("=", 1)
            rules.append((re.compile(text), new))
            # Checks the replacement's references to groups.
            rules[-1][0].sub(new, "")
        except (ValueError, IndexError, re.error) as error:
            raise InputError(
                f"--resume-keys-map {rule!r} is not PATTERN=NEW, with a regular expression ({error})."
            ) from error
    return rules


def _renamed(entries: Mapping[str, Any], rules: list[tuple[re.Pattern[str], str]]) -> dict[str, Any]:
    """The first pattern that matches the start of a key decides."""
    renamed: dict[str, Any] = {}
    for key, value in entries.items():
        pattern, new = next(((p, new) for p, new in rules if p.match(key)), (None, key))
        if pattern is None:
            # A key that is renamed onto this one is meant to replace it.
            renamed.setdefault(key, value)
        elif new != _DROP:
            renamed[pattern.sub(new, key, count=1)] = value
    return renamed
