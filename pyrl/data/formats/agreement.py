"""Checks that demonstrations fit the environment that they are to be used in."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from pyrl.data.formats.contents import DemoFile, Layout
from pyrl.data.formats.reading import EpisodeReader, open_scanned
from pyrl.errors import InputError, Problems
from pyrl.spaces import TASK_ARGUMENTS, Array, EnvSpec, task_arguments, with_unset_changes

logger = logging.getLogger(__name__)

MUST_AGREE = ("env_name", "control_mode", "obs_mode", "obs_frame", "n_points", "n_goal_points")
SHOULD_AGREE = ("camera_backend", "camera_cfgs", "extra_wrappers", "point_sampling", "vary", "versions")
# The shapes show a mismatch of the others.
_NOT_SHOWN_BY_SHAPES = ("env_name", "control_mode", "obs_frame")
_MAX_GUESSED_CHOICES = 100_000
# Each is a kind, which files may share, and the rest of a sentence that begins with the file's name.
Doubts = Iterator[tuple[str, str]]
_SAME_AS: dict[str, dict[Any, Any]] = {"obs_frame": {"world": "base"}, "n_goal_points": {-1: 0}}


def differences(found: Mapping[str, Any], wanted: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    """Those of `keys` that both identities record, with different meanings."""
    return [
        key
        for key in keys
        if found.get(key) is not None
        and wanted.get(key) is not None
        and _meaning(key, found[key]) != _meaning(key, wanted[key])
    ]


def known_identity(file: DemoFile) -> dict[str, Any]:
    """Another tool's file says nothing of wrappers, whether or not it had any."""
    return with_unset_changes(file.identity) if file.layout is Layout.PYRL else file.identity


def widest_bounds(spec: EnvSpec, files: Sequence[DemoFile]) -> EnvSpec:
    """An imported file's action bounds hold its own actions, and perhaps not those of the others."""
    specs = [file.spec for file in files if file.spec and file.spec.action == spec.action]
    if "env_name" in spec.identity or not specs:
        return spec
    if spec.num_choices is not None:
        return replace(spec, num_choices=max(each.num_choices or 0 for each in (spec, *specs)))
    low = np.min([each.action_low for each in (spec, *specs)], axis=0)
    high = np.max([each.action_high for each in (spec, *specs)], axis=0)
    return replace(spec, action_low=tuple(low.tolist()), action_high=tuple(high.tolist()))


def with_bounds(spec: EnvSpec, largest: Array, path: Path) -> EnvSpec:
    """For an env that is not at hand, from the largest absolute value in each column of its actions."""
    if not largest.shape:
        if largest >= _MAX_GUESSED_CHOICES:
            raise InputError(
                f"{path} has discrete actions as large as {largest:g}, and without an env pyrl takes "
                f"at most {_MAX_GUESSED_CHOICES:,} choices. Count them from 0, or give the config an env_cfg."
            )
        return replace(spec, num_choices=int(largest) + 1)
    # ManiSkill and robomimic scale actions to [-1, 1]; anything else gets bounds that hold its data.
    high = np.maximum(largest, 1.0)
    return replace(spec, action_low=tuple((-high).tolist()), action_high=tuple(high.tolist()))


def mismatches(file: DemoFile, spec: EnvSpec, fields: Iterable[str]) -> list[str]:
    """Every reason why `file` cannot give these fields to a learner in this environment."""
    fields = set(fields)
    keys = (*MUST_AGREE, "reward_mode") if "rewards" in fields else MUST_AGREE
    reasons = [
        f"its {key} is {file.identity[key]!r}, but env_cfg.{key} is {spec.identity[key]!r}"
        for key in differences(file.identity, spec.identity, keys)
    ]
    if reasons:
        return reasons
    if missing := sorted(fields - file.fields):
        reasons.append(f"it has no {' or '.join(missing)}, which the agent needs")
    if file.action.shape != spec.action.shape:
        reasons.append(f"its actions have shape {file.action.shape}, but the env's {spec.action.shape}")
    elif spec.num_choices is not None and file.action.dtype != spec.action.dtype:
        reasons.append("its actions are continuous, but the env's are discrete")
    return reasons + (_obs_mismatches(file, spec) if file.obs else [])


def check_agreement(file: DemoFile, spec: EnvSpec, fields: Iterable[str]) -> None:
    """Refuse a file that does not fit. `doubts` has the lesser differences."""
    check_learnable(file, fields)
    problems = Problems()
    for reason in mismatches(file, spec, fields):
        problems.add(
            f"{file.path} does not fit this run: {reason}. Change the config, or make a file for it with "
            "`pyrl demos convert RAW.h5 OUT.h5 --config CONFIG`."
        )
    problems.raise_if_any()
    if spec.num_choices is not None:
        _check_choices(file, spec.num_choices)


def check_learnable(file: DemoFile, fields: Iterable[str]) -> None:
    """Refuse what another tool's file lacks, and no conversion of pyrl's can add."""
    if file.layout is Layout.ROBOMIMIC and not file.obs:
        raise InputError(
            f"{file.path} is a robomimic file with simulator states and no observations. Extract those "
            "first, with robomimic's scripts/dataset_states_to_obs.py."
        )
    if file.layout is Layout.D4RL and file.obs and "next_obs" in set(fields) - file.fields:
        raise InputError(
            f"{file.path} is a D4RL table without next_observations or timeouts, so its episodes cannot "
            "be told apart. Give the task's step limit beside buffer_filenames, as in episode_steps=1000."
        )


def doubts(file: DemoFile, spec: EnvSpec) -> Doubts:
    """The lesser differences of a file that is used as it is, and what cannot be checked."""
    found, wanted = known_identity(file), with_unset_changes(spec.identity)
    for key in differences(found, wanted, SHOULD_AGREE):
        yield (
            key,
            f"was made with {key} {found[key]}, and this run has {wanted[key]}. Observations may differ.",
        )
    if unchecked := [
        key for key in _NOT_SHOWN_BY_SHAPES if key in spec.identity and key not in file.identity
    ]:
        keys, values = " or ".join(unchecked), ", ".join(f"{key}={spec.identity[key]!r}" for key in unchecked)
        yield (
            keys,
            f"has the right shapes, but does not record its {keys}, so pyrl could not check for {values}.",
        )
    for key, difference in other_arguments(file, spec.identity.get(TASK_ARGUMENTS), with_looks=True):
        yield key, f"{difference}. Its episodes may not solve this task."


def other_arguments(file: DemoFile, wanted: Mapping[str, Any] | None, with_looks: bool) -> Doubts:
    """Each of the task's arguments that was another in the recording, with both values."""
    if wanted is None:
        return
    ours = task_arguments(wanted, with_looks)
    for recorded, _ in groupby(episode.arguments for episode in file.episodes):
        theirs = ours if recorded is None else task_arguments(recorded, with_looks)
        for key in sorted(theirs.keys() | ours.keys()):
            if theirs.get(key) != ours.get(key):
                then, now = (
                    f"{key}={each[key]!r:.100}" if key in each else f"the task's default {key}"
                    for each in (theirs, ours)
                )
                yield key, f"was made with {then}, and env_cfg has {now}"


def warn_of(files: Sequence[DemoFile], find: Callable[[DemoFile], Doubts]) -> None:
    """One warning for each kind of doubt, however many files raise it."""
    kinds: dict[str, dict[Path, str]] = defaultdict(dict)
    for file in files:
        if file.unlisted:
            kinds["unlisted"][file.path] = (
                f"has {file.unlisted} episodes that are left out, as its .json omits them."
            )
        for kind, text in find(file):
            kinds[kind].setdefault(file.path, text)
    for (path, text), *rest in (texts.items() for texts in kinds.values()):
        more = f" The like holds for {len(rest):,} more of the files, such as {rest[0][0]}." if rest else ""
        logger.warning("%s %s%s", path, text, more)


def warn_of_repeats(files: Sequence[DemoFile]) -> None:
    """A folder may well hold a file beside its conversion, its copy or a merge of it."""
    holders: dict[tuple[int | None, int], list[Path]] = defaultdict(list)
    for file in files:
        for key in {(episode.seed, episode.checksum) for episode in file.episodes}:
            holders[key].append(file.path)
    for file in files:
        shared = [holders[episode.seed, episode.checksum] for episode in file.episodes]
        if all(len(paths) > 1 for paths in shared):
            logger.warning(
                "Each episode of %s has the same actions as one in another file, such as %s, and may be "
                "learned from twice. If one was converted, merged or copied from the other, name only one.",
                *(file.path, next(path for path in shared[0] if path != file.path)),
            )
            return


def check_success(files: list[DemoFile], remedy: str) -> None:
    """Refuse a set in which every episode is known to have failed."""
    outcomes = [episode.success for file in files for episode in file.episodes]
    names = ", ".join(str(file.path) for file in files[:3]) + (" and others" if files[3:] else "")
    if all(outcome is False for outcome in outcomes):
        raise InputError(f"{names} has no successful episode among its {len(outcomes)}. {remedy}")
    if not any(outcomes) and all(file.layout is Layout.MANISKILL2_LEARN for file in files):
        logger.warning("%s shows no successful episode: `dones` is never true.", names)


def _check_choices(file: DemoFile, count: int) -> None:
    """A choice that the policy has no output for would crash an update, some way into the run."""
    with open_scanned(file) as handle:
        for episode in file.episodes:
            for name in sorted(episode.columns.keys() & {"actions", "executed_actions"}):
                # Floats, since the file's type was judged by its first episode alone.
                choices = EpisodeReader(handle, file, episode).rows(name, "float64")
                for step in np.flatnonzero((choices < 0) | (choices >= count) | (choices % 1 != 0))[:1]:
                    raise InputError(
                        f"{file.path}: {episode.group} has {choices[step]:g} in its {name} at step "
                        f"{episode.first_row + step}, but the choices are 0 to {count - 1}. Use "
                        "demonstrations of this env, with choices counted from 0."
                    )


def _obs_mismatches(file: DemoFile, spec: EnvSpec) -> list[str]:
    if missing := sorted(spec.obs.keys() - file.obs.keys()):
        return [f"its observations have {', '.join(file.obs):.300} but not the env's {', '.join(missing)}"]
    reasons = []
    for key, wanted in spec.obs.items():
        found = file.obs[key]
        if found.shape != wanted.shape:
            reasons.append(f"its obs/{key} has shape {found.shape}, but the env's has {wanted.shape}")
        elif np.dtype(found.dtype).kind == "f" and np.dtype(wanted.dtype).kind != "f":
            reasons.append(f"its obs/{key} is {found.dtype}, but the env's is {wanted.dtype}")
    return reasons


def _meaning(key: str, value: Any) -> Any:
    synonyms = _SAME_AS.get(key, {})
    return synonyms.get(value, value) if isinstance(value, (str, int)) else value
