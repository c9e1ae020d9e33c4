"""Retraces raw demonstrations into many short, training-ready episodes that also show recoveries."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pyrl.data.buffer_config import Augmentation
from pyrl.data.formats.agreement import check_success
from pyrl.data.formats.contents import DemoFile, EpisodeEntry
from pyrl.data.formats.reading import EpisodeReader, open_scanned
from pyrl.data.formats.writing import Episode
from pyrl.demos.convert import (
    Conversion,
    Source,
    as_recorded,
    check_convertible,
    conversion_hash,
    read_sources,
)
from pyrl.demos.episode_recorder import EpisodeRecorder
from pyrl.demos.parts import Parts, Tally, parts_for, unobserved
from pyrl.errors import InputError
from pyrl.sim.env import Env
from pyrl.sim.experts.panda import arm_noise_scale
from pyrl.sim.make import find_backend
from pyrl.sim.vec.jobs import run_jobs
from pyrl.sim.vec.setup import WorkerSetup
from pyrl.spaces import Array
from pyrl.utils.progress import progress_bar
from pyrl.utils.seeds import carried_over_seed, derive_seed

logger = logging.getLogger(__name__)

RETRACED = "retraced from"
_LEAST_KEPT = 0.1
_TRIES_BEFORE_GIVING_UP = 40
# Steps after the first success, which show a policy how to stay at the goal.
_HOLD_STEPS = 2
_SPARE_STEPS = 50
# The argument that names the robot, in ManiSkill2 and in ManiSkill3. Tasks default to one of the Pandas.
_ROBOT_KEYS = ("robot", "robot_uids")
_PANDAS = (None, "panda", "panda_wristcam")


class _Try(NamedTuple):
    route: Any
    step_limit: int
    seed: int
    options: dict[str, Any]
    # The recording's own first state. None for a new start, and beneath wrappers, which restore no state.
    start: Array | None
    noise: float
    noise_seed: int
    misjudge: float = 0.0


def copies_for(augmentation: Augmentation, sources: int) -> int:
    return augmentation.copies or math.ceil((augmentation.tries or 1) / max(1, sources))


def sources_of(file: DemoFile, limit: int = -1) -> list[EpisodeEntry]:
    """The episodes that are retraced: of the first `limit`, those not known to have failed."""
    return [entry for entry in file.episodes[: None if limit < 0 else limit] if entry.success is not False]


def require_retracing(task: str) -> None:
    if not find_backend(task).can_retrace:
        raise InputError(
            f"Only ManiSkill tasks are retraced, and env_cfg.env_name is {task!r}. Train on its "
            "demonstrations as they are, with augment=None."
        )


def check_retraceable(file: DemoFile, env_cfg: Mapping[str, Any], limit: int = -1) -> None:
    """What can be known without a simulator."""
    require_retracing(env_cfg["env_name"])
    entries = file.episodes[: None if limit < 0 else limit]
    check_success([replace(file, episodes=entries)], "Retracing needs episodes that succeed.")
    with open_scanned(file) as handle:
        for entry in sources_of(file, limit):
            states = EpisodeReader(handle, file, entry).states()
            if states is None or len(states) <= entry.length:
                remedy = (
                    "Run `pyrl demos convert` on it first, which replays the actions and keeps the states, "
                    "and retrace the result. Or train without retracing, with augment=None."
                    if file.layout.is_raw
                    else "Name the raw recording that it came from or, in a config, set augment=None."
                )
                raise InputError(
                    f"{file.path} has no env_states for the steps of {entry.group}, and retracing reads "
                    f"the hand's path from them. {remedy}"
                )
    check_convertible(file, env_cfg)
    if (recorded := file.episodes[0].arguments) is not None:
        for key in _ROBOT_KEYS:
            robots = recorded.get(key), env_cfg.get(key)
            if robots[0] != robots[1] and not all(robot in _PANDAS for robot in robots):
                then, now = (f"{key}={robot!r:.100}" if robot else "the task's default" for robot in robots)
                raise InputError(
                    f"{file.path} was recorded with another robot: it has {then}, and env_cfg has {now}. "
                    f"Give env_cfg the recording's {key}, or use demonstrations of the config's robot."
                )


def augmentation_hash(
    file: DemoFile, setup: WorkerSetup, augmentation: Augmentation, limit: int, *more: Any
) -> str:
    return conversion_hash(file, setup, Conversion(limit), dict(augmentation), *more)


def augment(
    file: DemoFile,
    output: Path,
    setup: WorkerSetup,
    augmentation: Augmentation,
    num_procs: int,
    limit: int = -1,
) -> Tally:
    """Try each of the first `limit` episodes from its own start, then from new ones. Keep the successes."""
    check_retraceable(file, setup.env_cfg, limit)
    entries = sources_of(file, limit)
    copies = copies_for(augmentation, len(entries))
    with (
        parts_for(output, augmentation_hash(file, setup, augmentation, limit)) as parts,
        as_recorded(file, setup) as rebuilt,
    ):
        routes = _read_routes(file, entries, unobserved(rebuilt), num_procs)
        tries = _tries(entries, routes, copies, augmentation, not setup.env_cfg.get("extra_wrappers"))
        total, own_kept = copies * len(entries), 0
        work = parts.make(
            f"Retracing {file.path.name}", rebuilt, _retrace, tries, total=total, num_procs=num_procs
        )
        with closing(work):
            for _ in work:
                own_kept = len(parts.kept) if parts.tried <= len(entries) else own_kept
                if parts.tried >= min(total, _TRIES_BEFORE_GIVING_UP):
                    _require_enough(file, parts, own_kept, len(entries))
        outcome = f"kept {own_kept:,} of {len(entries):,} from their own starts"
        if copies > 1:
            outcome += f" and {len(parts.kept) - own_kept:,} of {total - len(entries):,} from new ones"
        outcome += f", in {parts.simulator_steps:,} simulator steps"
        source = ", ".join(str(part) for part in (file.path.name, file.origin) if part)
        tally = parts.join(f"{RETRACED} {source}; {outcome}")
    logger.info(
        "%s: retracing %s. The mean episode has %.1f steps, where the recorded one has %.1f.",
        *(file.path, outcome, tally.steps / tally.kept, np.mean([entry.length for entry in entries])),
    )
    return tally


def _require_enough(file: DemoFile, parts: Parts, own_kept: int, sources: int) -> None:
    if len(parts.kept) >= _LEAST_KEPT * parts.tried:
        return
    if own_kept >= _LEAST_KEPT * min(sources, parts.tried):
        remedy = "The paths do not carry over to new starts, so ask for one copy of each."
    else:
        remedy = (
            "Check that env_cfg is the recorded task, with a control_mode that can turn the wrist, or lower "
            "the noise. If that does not help, the hand's path alone does not solve it. Use `pyrl demos "
            "convert` in its place; in a config, set augment=None."
        )
    raise InputError(
        f"{file.path} cannot be retraced: only {len(parts.kept)} of {parts.tried} tries succeeded, "
        f"which is under a tenth. {remedy}"
    )


def _read_routes(
    file: DemoFile, entries: list[EpisodeEntry], setup: WorkerSetup, num_procs: int
) -> list[tuple[Any, Array]]:
    sources = read_sources(file, entries, keep_failed=False, with_states=True)
    results = run_jobs(setup, _read_route, sources, min(num_procs, len(entries)), lambda source: source.seed)
    routes = []
    with closing(results), progress_bar(f"Reading {file.path.name}", len(entries)) as bar:
        for route in results:
            routes.append(route)
            bar.advance(1)
    return routes


def _tries(
    entries: Sequence[EpisodeEntry],
    routes: Sequence[tuple[Any, Array]],
    copies: int,
    augmentation: Augmentation,
    restores: bool,
) -> Iterator[_Try]:
    for copy in range(copies):
        for entry, (route, start) in zip(entries, routes, strict=True):
            assert entry.seed is not None
            which = (augmentation.seed, entry.group, entry.seed, copy)
            yield _Try(
                route,
                # Not the env's limit, which a config may have shortened for training.
                2 * entry.length + _SPARE_STEPS,
                carried_over_seed(*which) if copy else entry.seed,
                dict(entry.reset_options),
                start if restores and not copy else None,
                augmentation.noise,
                derive_seed(*which, "noise"),
                augmentation.misjudge,
            )


def _read_route(env: Env, source: Source) -> tuple[Any, Array]:
    """In a simulator process: an episode's route, and its first state."""
    # Imported here, since it needs SciPy, which comes with the simulators.
    from pyrl.sim.retracing.route import read_route

    assert source.states is not None
    try:
        env.reset(source.seed, exact=True, options=dict(source.entry.reset_options))
        scene, states = env.backend.open_scene(env), env.fit_states(source.states, source.state_parts)
        if states[0].shape != env.get_state().shape:
            raise InputError(
                f"its states have {states.shape[1]} numbers, but this env's have {len(env.get_state())}, so "
                "it was recorded with another robot or other objects. Give env_cfg the recording's robot, "
                "or add that to the env_kwargs of its .json."
            )
        mode, shape = source.control_mode or env.native.control_mode, source.labels.shape[1:]
        if (own := scene.action_shape(mode)) != shape:
            ours = f"has {own} there" if own else "has no such controller"
            raise InputError(
                f"its actions have shape {shape} in {mode}, but this env's robot {ours}, so it was "
                "recorded with another robot or controller. Give env_cfg the recording's robot, or "
                "restore the .json that was recorded with it."
            )
    except InputError as error:
        raise InputError(f"{source.where}: {error}") from error
    return read_route(scene, states, source.labels[:, -1]), states[0]


def _retrace(env: Env, attempt: _Try) -> Episode | None:
    """In a simulator process: noise disturbs the executed action, and the clean one is the label."""
    from pyrl.sim.retracing.retracer import Mistake, retrace

    _require_own_actions(env)
    recorder, scene = (
        EpisodeRecorder(env, attempt.seed, attempt.options, attempt.start),
        env.backend.open_scene(env),
    )
    # A new start may hold an object with fewer parts than the recorded one.
    if {name for part in attempt.route for name in (part.landmark, part.held)} - {None, *scene.landmarks}:
        return None
    rng, scale = np.random.default_rng(attempt.noise_seed), attempt.noise * arm_noise_scale(env)
    last_success, limit = None, attempt.step_limit
    mistake = Mistake.random(rng) if attempt.misjudge and rng.random() < attempt.misjudge else None
    for label, room, mistaken in retrace(scene, attempt.route, mistake):
        action = (label if mistaken is None else mistaken) + rng.normal(0, room * scale)
        action = np.clip(action, env.spec.action_low, env.spec.action_high)
        step = recorder.step(action, label=label)
        if step.info.get("strict_success", step.info.get("success")):
            last_success, limit = len(recorder), min(limit, len(recorder) + _HOLD_STEPS)
        if len(recorder) >= limit:
            break
    return recorder.episode(last_success) if last_success else None


def _require_own_actions(env: Env) -> None:
    """Labels are in the controller's units. A wrapper that merely clips has no bounds, and leaves those."""
    space, bounds = env.native.action_space, np.array([env.spec.action_low, env.spec.action_high])
    if env.spec.action.shape != space.shape or (
        np.isfinite(bounds).all() and not np.allclose(bounds, [space.low, space.high])
    ):
        raise InputError(
            "env_cfg.extra_wrappers changes the shape or the range of the actions, but retracing gives "
            "those of the controller. Remove that wrapper."
        )
