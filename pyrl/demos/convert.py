"""Replays raw demonstrations in the training env, to get its observations, rewards and controller."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pyrl.data.demo_files.agreement import check_success, differences
from pyrl.data.demo_files.contents import DemoFile, EpisodeEntry, Layout
from pyrl.data.demo_files.hdf5 import open_hdf5
from pyrl.data.demo_files.reading import EpisodeReader
from pyrl.data.demo_files.sidecar import read_sidecar
from pyrl.data.demo_files.writing import Episode
from pyrl.demos.parts import WARN_BELOW_SUCCESS, Tally, demo_setup, parts_for, settings_hash
from pyrl.demos.tape import Tape
from pyrl.errors import InputError
from pyrl.sim.env import Env
from pyrl.sim.state_replay import fit_states, is_maniskill2, is_maniskill3
from pyrl.sim.worker import WorkerSetup
from pyrl.spaces import Array

logger = logging.getLogger(__name__)

CONVERTED = "converted from"
# Another controller lags behind the recorded one, so it gets these steps to arrive.
_SETTLING_STEPS = 10
_KEEP_FAILED = "Add --keep-failed (in a config, allow_failed=True) to keep failed episodes."
# The training config chooses these, whatever they were during the recording.
_OWN_CHOICE = {
    *("obs_mode", "control_mode", "reward_mode", "render_mode", "num_envs", "sim_backend", "render_backend"),
    *("shader_dir", "human_render_camera_configs", "viewer_camera_configs"),
}


@dataclass(frozen=True)
class Conversion:
    max_episodes: int = -1
    keep_failed: bool = False


class Source(NamedTuple):
    """One recorded episode, as sent to a simulator process."""

    where: str
    entry: EpisodeEntry
    control_mode: Any
    actions: Array
    # The labels of a noisy recording, where they differ from `actions`.
    labels: Array
    states: Array | None
    success: Array | None
    keep_failed: bool
    state_parts: Mapping[str, int] = {}

    @property
    def seed(self) -> int:
        assert self.entry.seed is not None
        return self.entry.seed

    @property
    def has_every_state(self) -> bool:
        return self.states is not None and len(self.states) > len(self.actions)


def convert(
    file: DemoFile, output: Path, setup: WorkerSetup, conversion: Conversion, num_procs: int
) -> Tally:
    check_convertible(file, setup.env_cfg)
    entries = list(file.episodes if conversion.max_episodes < 0 else file.episodes[: conversion.max_episodes])
    if not conversion.keep_failed:
        check_success([replace(file, episodes=tuple(entries))], _KEEP_FAILED)
    _mention_other_settings(file, setup.env_cfg)
    wanted = [entry for entry in entries if conversion.keep_failed or entry.success is not False]
    # No state can be restored beneath a wrapper, so there the actions alone are replayed.
    sources = read_sources(
        file, wanted, conversion.keep_failed, with_states=not setup.env_cfg.get("extra_wrappers")
    )
    with parts_for(output, conversion_hash(file, setup, conversion)) as parts:
        description, total = f"Converting {file.path.name}", len(wanted)
        own_seeds = demo_setup(setup, fix_seed=None)
        for _ in parts.make(description, own_seeds, replay, sources, total=total, num_procs=num_procs):
            pass
        _report(file, len(parts.kept), parts.dropped, len(entries) - len(wanted))
        source = (file.path.name, file.identity.get("control_mode"), file.origin)
        tally = parts.join(f"{CONVERTED} {', '.join(str(part) for part in source if part)}")
    return replace(tally, dropped=len(entries) - tally.kept)


def check_convertible(file: DemoFile, wanted: Mapping[str, Any]) -> None:
    """What can be known without a simulator. `wanted` is an env_cfg or an env's identity."""
    if not file.layout.is_raw and file.layout is not Layout.PYRL:
        raise InputError(
            f"{file.path} is in the layout of {file.layout.value}, which has no states and seeds to replay. "
            "Name it in buffer_filenames as it is, or convert the raw recording that it came from."
        )
    if differences(file.identity, wanted, ["env_name"]):
        raise InputError(
            f"{file.path} does not fit this run: its env_name is {file.identity['env_name']!r}, but "
            f"env_cfg.env_name is {wanted['env_name']!r}. Use the config or the demonstrations of one task."
        )
    if unseeded := [episode.group for episode in file.episodes if episode.seed is None]:
        raise InputError(
            f"{file.path} records no episode_seed for {unseeded[0]}, so its scene cannot be built again. "
            "Restore the .json that was recorded with it."
        )
    if "control_mode" not in file.identity and wanted.get("control_mode"):
        raise InputError(f"{file.path} does not record its control_mode. Add that to the .json's env_kwargs.")


def conversion_hash(file: DemoFile, setup: WorkerSetup, conversion: Conversion, *more: Any) -> str:
    status = file.path.stat()
    starts = [(e.group, e.seed, dict(e.reset_options), e.success) for e in file.episodes]
    source = [str(file.path.resolve()), status.st_size, status.st_mtime_ns, file.identity, starts]
    return settings_hash(setup, source, asdict(conversion), *more)


def recorded_options(file: DemoFile) -> dict[str, Any]:
    """The arguments that the task had during the recording, but for those that a conversion chooses."""
    arguments = read_sidecar(file.sidecar).env_kwargs if file.sidecar else {}
    return {key: value for key, value in arguments.items() if key not in _OWN_CHOICE}


def replay(env: Env, source: Source) -> Episode | None:
    try:
        same_controller = source.control_mode == env.spec.identity.get("control_mode")
        episode = _replay_as_recorded(env, source) if same_controller else _replay_converted(env, source)
    except InputError as error:
        raise InputError(f"{source.where}: {error}") from error
    return episode if source.keep_failed or episode.success is None or episode.success.any() else None


def _start(env: Env, source: Source) -> Tape:
    first = None if source.states is None else source.states[0]
    return Tape(env, source.seed, source.entry.reset_options, first, source.state_parts)


def _replay_as_recorded(env: Env, source: Source) -> Episode:
    if source.actions.shape[1:] != env.spec.action.shape:
        raise InputError(
            f"its actions have shape {source.actions.shape[1:]}, but those of {source.control_mode} have "
            f"{env.spec.action.shape}. Restore the .json that was recorded with it."
        )
    tape = _start(env, source)
    later_states = iter(() if source.states is None else source.states[1:])
    for action, label in zip(source.actions, source.labels, strict=True):
        tape.step(action, label=label, lands_in=next(later_states, None))
    episode = tape.episode()
    if source.has_every_state and source.success is not None:
        # The observations are of the recorded states, so the recorded verdict is the one that holds.
        return replace(episode, success=source.success, dones=source.success)
    return episode


def _replay_converted(env: Env, source: Source) -> Episode:
    if is_maniskill2(env):
        from pyrl.sim.controller_conversion import follow, joint_targets
    elif is_maniskill3(env):
        from pyrl.sim.maniskill3.controller_conversion import follow, joint_targets
    else:
        raise InputError(
            f"its control_mode is {source.control_mode!r}, but env_cfg.control_mode is "
            f"{env.spec.identity.get('control_mode')!r}, and pyrl converts controllers in ManiSkill only. "
            "Change the config."
        )
    # Restored states give the same targets after any reset; only a replay of actions needs an exact one.
    env.reset(source.seed, exact=not source.has_every_state, options=dict(source.entry.reset_options))
    states = None if source.states is None else fit_states(env, source.states, source.state_parts)
    targets = joint_targets(env.native, source.control_mode, source.actions, states)
    tape = _start(env, source)
    for action in follow(env.native, targets):
        tape.step(action)
    for action in follow(env.native, np.repeat(targets[-1:], _SETTLING_STEPS, axis=0)):
        if tape.last.info.get("success", True):
            break
        tape.step(action)
    return tape.episode()


def read_sources(
    file: DemoFile, entries: list[EpisodeEntry], keep_failed: bool, with_states: bool
) -> Iterator[Source]:
    for entry in entries:
        with open_hdf5(file.path) as handle:
            reader = EpisodeReader(handle, file, entry)
            labels = reader.rows("actions", "float32")
            noisy = "executed_actions" in entry.columns
            source = Source(
                where=f"{file.path}: {entry.group}",
                entry=entry,
                control_mode=file.identity.get("control_mode"),
                actions=reader.rows("executed_actions", "float32") if noisy else labels,
                labels=labels,
                states=reader.states() if with_states else None,
                success=reader.rows("success", bool).ravel() if "success" in entry.columns else None,
                keep_failed=keep_failed,
                state_parts=reader.state_parts(),
            )
        yield source


def _mention_other_settings(file: DemoFile, env_cfg: Mapping[str, Any]) -> None:
    recorded = recorded_options(file)
    if other := {key: value for key, value in recorded.items() if env_cfg.get(key) != value}:
        logger.warning("%s was recorded with %.300s, which env_cfg does not have.", file.path, other)


def _report(file: DemoFile, kept: int, lost: int, failed_before: int) -> None:
    if not kept:
        raise InputError(
            f"{file.path} has no successful episode after conversion: all {lost} failed in the replay. "
            f"Check that env_cfg is the recorded task, with a control_mode that can do it. {_KEEP_FAILED}"
        )
    share = kept / (kept + lost)
    logger.log(
        logging.WARNING if share < WARN_BELOW_SUCCESS else logging.INFO,
        "%s: kept %d episodes, %.0f%% of those replayed; %d failed in the replay, %d before it.",
        *(file.path, kept, 100 * share, lost, failed_before),
    )
