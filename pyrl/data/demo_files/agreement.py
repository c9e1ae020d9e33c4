"""Checks that demonstrations fit the environment that they are to be used in."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pyrl.data.demo_files.contents import DemoFile, Layout
from pyrl.data.demo_files.hdf5 import open_hdf5
from pyrl.data.demo_files.reading import EpisodeReader
from pyrl.errors import InputError, Problems
from pyrl.spaces import EnvSpec, with_unset_changes

logger = logging.getLogger(__name__)

MUST_AGREE = ("env_name", "control_mode", "obs_mode", "obs_frame", "n_points", "n_goal_points")
SHOULD_AGREE = ("camera_backend", "camera_cfgs", "extra_wrappers", "versions")
# The shapes show a mismatch of the others.
_NOT_SHOWN_BY_SHAPES = ("env_name", "control_mode", "obs_frame")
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
    """Refuse a file that does not fit; warn of lesser differences and of what cannot be checked."""
    problems = Problems()
    for reason in mismatches(file, spec, fields):
        problems.add(
            f"{file.path} does not fit this run: {reason}. Change the config, or make a file for it with "
            "`pyrl demos convert RAW.h5 OUT.h5 --config CONFIG`."
        )
    problems.raise_if_any()
    if spec.num_choices is not None:
        _check_choices(file, spec.num_choices)
    found, wanted = known_identity(file), with_unset_changes(spec.identity)
    for key in differences(found, wanted, SHOULD_AGREE):
        logger.warning(
            "%s was made with %s %s, and this run has %s. Observations may differ.",
            *(file.path, key, found[key], wanted[key]),
        )
    unchecked = [key for key in _NOT_SHOWN_BY_SHAPES if key in spec.identity and key not in file.identity]
    if unchecked:
        logger.warning(
            "%s has the right shapes, but does not record its %s, so pyrl could not check for %s.",
            file.path,
            " or ".join(unchecked),
            ", ".join(f"{key}={spec.identity[key]!r}" for key in unchecked),
        )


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
    with open_hdf5(file.path) as handle:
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
