"""Replays raw demonstrations in the training env, to get its observations, rewards and controller."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pyrl.data.formats.agreement import Doubts, check_success, differences, other_arguments
from pyrl.data.formats.contents import DemoFile, EpisodeEntry, Layout
from pyrl.data.formats.reading import EpisodeReader, open_scanned
from pyrl.data.formats.writing import Episode
from pyrl.demos.episode_recorder import EpisodeRecorder
from pyrl.demos.parts import WARN_BELOW_SUCCESS, Tally, demo_setup, parts_for, settings_hash
from pyrl.errors import InputError
from pyrl.sim.env import Env
from pyrl.sim.settings import EnvSettings, as_json
from pyrl.sim.vec.setup import WorkerSetup
from pyrl.spaces import Array

logger = logging.getLogger(__name__)

CONVERTED = "converted from"
_KEEP_FAILED = "Add --keep-failed (in a config, allow_failed=True) to keep failed episodes."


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
    wanted = [entry for entry in entries if conversion.keep_failed or entry.success is not False]
    # No state can be restored beneath a wrapper, so there the actions alone are replayed.
    sources = read_sources(
        file, wanted, conversion.keep_failed, with_states=not setup.env_cfg.get("extra_wrappers")
    )
    with (
        parts_for(output, conversion_hash(file, setup, conversion)) as parts,
        as_recorded(file, setup) as rebuilt,
    ):
        description, total = f"Converting {file.path.name}", len(wanted)
        for _ in parts.make(description, rebuilt, replay, sources, total=total, num_procs=num_procs):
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
    if any(episode.arguments != file.episodes[0].arguments for episode in file.episodes):
        raise InputError(
            f"{file.path} joins recordings whose tasks had different arguments, so no one env replays them. "
            "Name the files that were merged."
        )
    if "control_mode" not in file.identity and wanted.get("control_mode"):
        raise InputError(f"{file.path} does not record its control_mode. Add that to the .json's env_kwargs.")


def conversion_hash(file: DemoFile, setup: WorkerSetup, conversion: Conversion, *more: Any) -> str:
    starts = [(e.group, e.seed, dict(e.reset_options), e.success) for e in file.episodes]
    # Which of the recorded paths hold depends on this machine.
    options = EnvSettings.from_cfg(setup.env_cfg).options_as_recorded(file.episodes[0].arguments)
    source = [str(file.path.resolve()), file.stamp[1:], file.identity, starts, options]
    return settings_hash(setup, source, asdict(conversion), *more)


@contextmanager
def as_recorded(file: DemoFile, setup: WorkerSetup) -> Iterator[WorkerSetup]:
    """The training env, with the recording's own seeds and the arguments that its task had."""
    settings = EnvSettings.from_cfg(setup.env_cfg)
    options = settings.options_as_recorded(file.episodes[0].arguments)
    if options is None:
        yield demo_setup(setup, fix_seed=None)
        return
    own = {key: value for key, value in setup.env_cfg.items() if key not in settings.simulator_options}
    try:
        yield demo_setup(replace(setup, env_cfg=own | options), fix_seed=None)
    except InputError as error:
        if str(file.path) in str(error):
            raise
        raise InputError(
            f"{file.path} is replayed with the arguments of its recording, "
            f"{file.episodes[0].arguments!r:.300}, laid over env_cfg. {error} If a recorded path lies "
            "elsewhere here, give its key in env_cfg. Other arguments can be fixed in "
            f"{file.sidecar or 'the raw recording'}."
        ) from error


def replay_doubts(file: DemoFile, env_cfg: Mapping[str, Any]) -> Doubts:
    """Where the task of a file that is replayed or retraced differs from the config's."""
    settings = EnvSettings.from_cfg(env_cfg)
    own = as_json(settings.simulator_options)
    replayed = as_json(settings.options_as_recorded(file.episodes[0].arguments))
    for key, difference in other_arguments(file, own, with_looks=False):
        is_ours = replayed is None or replayed.get(key) == own.get(key)
        yield key, f"{difference}. Its episodes are replayed with the {'latter' if is_ours else 'former'}."


def replay(env: Env, source: Source) -> Episode | None:
    try:
        same_controller = source.control_mode == env.spec.identity.get("control_mode")
        episode = _replay_as_recorded(env, source) if same_controller else _replay_converted(env, source)
    except InputError as error:
        raise InputError(f"{source.where}: {error}") from error
    return episode if source.keep_failed or episode.success is None or episode.success.any() else None


def _start(env: Env, source: Source) -> EpisodeRecorder:
    first = None if source.states is None else source.states[0]
    return EpisodeRecorder(env, source.seed, source.entry.reset_options, first, source.state_parts)


def _replay_as_recorded(env: Env, source: Source) -> Episode:
    if source.actions.shape[1:] != env.spec.action.shape:
        raise InputError(
            f"its actions have shape {source.actions.shape[1:]}, but those of {source.control_mode} have "
            f"{env.spec.action.shape}. Restore the .json that was recorded with it."
        )
    recorder = _start(env, source)
    later_states = iter(() if source.states is None else source.states[1:])
    succeeds = False
    for action, label in zip(source.actions, source.labels, strict=True):
        state = next(later_states, None)
        info = recorder.step(action, label=label, lands_in=state).info
        succeeds = succeeds or bool(info.get("success", True) or info.get("success_in_state"))
    episode = recorder.episode()
    if not source.has_every_state or source.success is None:
        return episode
    if source.success.any() and not succeeds:
        path = source.where.rpartition(": ")[0]
        if not _is_marked_by_hand(source.entry, info):
            logger.warning(
                "%s has episodes that were recorded as successes, but succeed in none of their states here. "
                "The scene or the goal is another, so they count as failures. Check the env_kwargs.",
                path,
            )
            return episode
        logger.warning(
            "%s has episodes that are marked as successes, though the task's own conditions are unmet, as "
            "they were in the recording. The marks are taken for a person's, and stand.",
            path,
        )
    # The observations are of the recorded states, so the recorded verdict is the more exact one.
    return replace(episode, success=source.success, dones=source.success)


def _is_marked_by_hand(entry: EpisodeEntry, last_info: Mapping[str, Any]) -> bool:
    """Whether the recording itself shows an unmet condition, and the replay ends with the very same flags."""
    flags = {key: flag for key, flag in entry.last_flags.items() if key in last_info}
    return not all(flags.values()) and all(np.array_equal(last_info[key], flags[key]) for key in flags)


def _replay_converted(env: Env, source: Source) -> Episode:
    # Restored states give the same targets after any reset; only a replay of actions needs an exact one.
    env.reset(source.seed, exact=not source.has_every_state, options=dict(source.entry.reset_options))
    states = None if source.states is None else env.fit_states(source.states, source.state_parts)
    actions = env.backend.convert_actions(env, source.control_mode, source.actions, states)
    recorder = _start(env, source)
    for action in actions:
        recorder.step(action)
    return recorder.episode()


def read_sources(
    file: DemoFile, entries: list[EpisodeEntry], keep_failed: bool, with_states: bool
) -> Iterator[Source]:
    for entry in entries:
        with open_scanned(file) as handle:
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


def _report(file: DemoFile, kept: int, lost: int, failed_before: int) -> None:
    if not kept:
        raise InputError(
            f"{file.path} has no successful episode after conversion: all {lost} failed in the replay. "
            "Check that env_cfg is the recorded task, with a control_mode that can do it, and that the "
            f".json's env_kwargs are those of the recording. {_KEEP_FAILED}"
        )
    share = kept / (kept + lost)
    logger.log(
        logging.WARNING if share < WARN_BELOW_SUCCESS else logging.INFO,
        "%s: kept %d episodes, %.0f%% of those replayed; %d failed in the replay, %d before it.",
        *(file.path, kept, 100 * share, lost, failed_before),
    )
