"""Records a task's scripted expert or motion planner, training-ready or in ManiSkill's raw layout."""

import itertools
import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from pyrl.data.buffer_config import Recording
from pyrl.data.formats.scanning import scan
from pyrl.data.formats.sidecar import sidecar_path
from pyrl.data.formats.writing import Episode, write_episode, write_raw_episode
from pyrl.demos.cache import cache_path, is_made, make_once, source_of
from pyrl.demos.convert import Conversion, convert
from pyrl.demos.episode_recorder import EpisodeRecorder
from pyrl.demos.parts import (
    WARN_BELOW_SUCCESS,
    Parts,
    Tally,
    demo_setup,
    parts_for,
    settings_hash,
    unobserved,
)
from pyrl.errors import InputError
from pyrl.sim.env import Env
from pyrl.sim.experts.base import Expert, find_expert
from pyrl.sim.experts.planner import CONTROL_MODE, PlanningError, find_planner
from pyrl.sim.settings import EnvSettings, as_json
from pyrl.sim.vec.setup import WorkerSetup
from pyrl.spaces import Array, EnvSpec
from pyrl.utils.files import atomic_path
from pyrl.utils.seeds import derive_seed

logger = logging.getLogger(__name__)

_TITLES = {"scripted": "scripted expert", "planner": "motion planner"}
_ADJECTIVES = {"scripted": "scripted", "planner": "planned"}
# For a task with no time limit.
MAX_EPISODE_STEPS = 10_000
# Recording stops once this many episodes have failed for each that succeeded, and as many more.
_FAILURES_PER_SUCCESS = 20
_STEPS_PER_PUSH = 4
# As a share of `push`. Sizes are spread evenly over the orders of magnitude in between.
_SMALLEST_PUSH = 0.05
_FEWER_FAILURES = (
    "Lower the noise, lengthen env_cfg.horizon, or use a control_mode that can turn the wrist, "
    "such as pd_ee_delta_pose."
)
_BETTER_WAYPOINTS = (
    "It avoids no obstacle and must finish within the task's time limit, so check its waypoints."
)


def find_maker(recording: Recording, task: str) -> type:
    """The expert's or the planner's class."""
    return find_planner(task) if recording.expert == "planner" else find_expert(task)


def with_defaults(recording: Recording, task: str, noisy: bool) -> Recording:
    """Fill in what the user left to the expert. Only a `noisy` recording takes its noise."""
    if recording.expert == "planner":
        find_planner(task)
        if given := [key for key in ("noise", "push", "hold_steps") if getattr(recording, key)]:
            raise InputError(
                f"The motion planner takes no {given[0]}: it follows its plan to the end, and corrects no "
                "error. Remove that setting, and add noise with `pyrl demos augment` or the key augment."
            )
        return recording
    expert = find_expert(task)
    noise = (expert.noise if noisy else 0.0) if recording.noise is None else recording.noise
    hold_steps = expert.hold_steps if recording.hold_steps is None else recording.hold_steps
    return recording.model_copy(update={"noise": noise, "hold_steps": hold_steps})


def planning_setup(setup: WorkerSetup) -> WorkerSetup:
    """As for the official files: joint positions, and the task's own time limit, whatever training uses."""
    limits = {"horizon": None, "time_horizon_factor": 1.0, "unwrapped": False}
    return demo_setup(unobserved(setup), control_mode=CONTROL_MODE, reward_mode="sparse", **limits)


def record_ready(output: Path, setup: WorkerSetup, recording: Recording, num_procs: int) -> Tally:
    """Run the expert in the training env itself, and keep its observations. Plans are converted to it."""
    recording = with_defaults(recording, setup.env_cfg["env_name"], noisy=True)
    if recording.expert == "planner":
        raw = cached_raw_file(setup, recording, num_procs)
        assert raw is not None
        return convert(scan(raw), output, setup, Conversion(), num_procs)
    with parts_for(output, _hash(setup, "ready", recording)) as parts:
        _record(parts, demo_setup(setup), recording, num_procs, raw=False)
        return parts.join(_origin(recording))


def cached_raw_file(
    setup: WorkerSetup, recording: Recording, num_procs: int, dry_run: bool = False
) -> Path | None:
    """The cache's raw file of this recording, made if need be. A dry run gives None in place of making it."""
    task = setup.env_cfg["env_name"]
    recording = with_defaults(recording, task, noisy=False)
    bare = planning_setup(setup) if recording.expert == "planner" else unobserved(setup)
    fingerprint = _hash(bare, "raw", recording)
    adjective = _ADJECTIVES[recording.expert]
    path = cache_path(f"{task}-{adjective}-{recording.num}", fingerprint)
    if dry_run and not is_made(path):
        logger.info("Training would record %d %s demonstrations into %s.", recording.num, adjective, path)
        return None
    return make_once(path, lambda output: record_raw(output, setup, recording, num_procs))


def record_raw(output: Path, setup: WorkerSetup, recording: Recording, num_procs: int) -> Tally:
    """Write the actions as executed and the states, with a .json beside them, as ManiSkill does."""
    recording = with_defaults(recording, setup.env_cfg["env_name"], noisy=False)
    if recording.noise or recording.push:
        logger.warning(
            "A raw file holds the actions as executed, so behaviour cloning learns the disturbances "
            "too. Add --ready to keep the expert's own actions as labels."
        )
    bare = planning_setup(setup) if recording.expert == "planner" else demo_setup(unobserved(setup))
    with parts_for(output, _hash(setup, "raw", recording)) as parts:
        _record(parts, bare, recording, num_procs, raw=True)
        # An earlier recording keeps its own .json until the new episodes are whole.
        with atomic_path(sidecar_path(output)) as sidecar:
            sidecar.write_text(json.dumps(_sidecar(parts, setup, recording), indent=2), encoding="utf-8")
            return parts.join(_origin(recording), raw=True)


def _hash(setup: WorkerSetup, layout: str, recording: Recording) -> str:
    maker = find_maker(recording, setup.env_cfg["env_name"])
    return settings_hash(setup, layout, dict(recording), source_of(maker))


def _origin(recording: Recording) -> str:
    if recording.expert == "planner":
        return _TITLES["planner"]
    pushes = f", pushes up to {recording.push:g}" if recording.push else ""
    return f"{_TITLES['scripted']}, noise {recording.noise:g}{pushes}"


def _record(parts: Parts, setup: WorkerSetup, recording: Recording, num_procs: int, raw: bool) -> None:
    task, is_planned = setup.env_cfg["env_name"], recording.expert == "planner"
    remedy = _BETTER_WAYPOINTS if is_planned else _FEWER_FAILURES
    progress = parts.make(
        f"Recording {task}",
        setup,
        plan_episode if is_planned else record_episode,
        (recording.model_copy(update={"seed": seed}) for seed in itertools.count(recording.seed)),
        total=recording.num,
        num_procs=num_procs,
        write=_write_raw if raw else write_episode,
        replace_dropped=True,
    )
    for _ in progress:
        if parts.dropped >= _FAILURES_PER_SUCCESS * (len(parts.kept) + 1):
            progress.close()
            raise InputError(
                f"The {_TITLES[recording.expert]} of {task} succeeded in {len(parts.kept)} of "
                f"{parts.tried} episodes. {remedy}"
            )
    logger.info(
        "Recorded %d %s episodes of %s; %d failed. That took %s simulator steps.",
        *(len(parts.kept), _ADJECTIVES[recording.expert], task, parts.dropped, f"{parts.simulator_steps:,}"),
    )
    if len(parts.kept) < WARN_BELOW_SUCCESS * parts.tried:
        logger.warning("So many failed that the set leans towards easy starts. %s", remedy)


def plan_episode(env: Env, recording: Recording) -> Episode | None:
    """The whole plan, or as much as the time limit allows. None unless it ends in success."""
    recorder = EpisodeRecorder(env, recording.seed)
    try:
        for action in find_planner(env.settings.env_name)(env).actions():
            if recorder.step(action).truncated:
                break
    except PlanningError:
        return None
    info = recorder.last.info if len(recorder) else {}
    return recorder.episode() if info.get("strict_success", info.get("success")) else None


def record_episode(env: Env, recording: Recording) -> Episode | None:
    """One episode up to its last successful step, or None if the task defines success and it failed."""
    recorder = EpisodeRecorder(env, recording.seed)
    expert = find_expert(env.settings.env_name)(env)
    rng = np.random.default_rng(derive_seed(recording.seed, "expert noise"))
    limit = env.horizon or MAX_EPISODE_STEPS
    last_success = None
    while len(recorder) < limit:
        label = _checked(expert.act(recorder.obs), env.spec, type(expert).__name__)
        executed = expert.disturb(label, recording.noise, rng) if recording.noise else label
        if recording.push and len(recorder) < recording.push_steps:
            executed = _pushed(expert, executed, recording, len(recorder))
        step = recorder.step(executed, label=label)
        if step.info.get("success"):
            last_success, limit = len(recorder), min(limit, len(recorder) + (recording.hold_steps or 0))
        elif step.terminated:
            break
        if step.truncated:
            break
    episode = recorder.episode(last_success)
    return episode if last_success or episode.success is None else None


def _pushed(expert: Expert, action: Array, recording: Recording, step: int) -> Array:
    """One disturbance for several steps, which carries the robot further off course than noise does."""
    rng = np.random.default_rng(derive_seed(recording.seed, "expert push", step // _STEPS_PER_PUSH))
    return expert.disturb(action, recording.push * _SMALLEST_PUSH ** rng.random(), rng)


def _checked(action: Any, spec: EnvSpec, expert: str) -> Any:
    action = np.asarray(action, np.float64)
    if action.shape != spec.action.shape or not np.isfinite(action).all():
        raise InputError(
            f"{expert}.act gave {action!r:.200}, but must give finite numbers of shape {spec.action.shape}."
        )
    if spec.num_choices is not None and not (0 <= action < spec.num_choices and action % 1 == 0):
        raise InputError(
            f"{expert}.act gave {action:g}, but must give a whole number from 0 to {spec.num_choices - 1}."
        )
    return action.astype(spec.action.dtype)


def _write_raw(group: h5py.Group, episode: Episode) -> None:
    if episode.states is None or episode.success is None:
        raise InputError("Only ManiSkill tasks have a raw layout. Add --ready for a training-ready file.")
    executed = episode.actions if episode.executed_actions is None else episode.executed_actions
    write_raw_episode(group, replace(episode, actions=executed))
    group.file.attrs["seed"] = episode.seed


def _sidecar(parts: Parts, setup: WorkerSetup, recording: Recording) -> dict[str, Any]:
    spec = parts.spec
    control_mode = spec.identity.get("control_mode")
    options = EnvSettings.from_cfg(setup.env_cfg).simulator_options
    episodes = []
    for number, path in enumerate(parts.kept):
        with h5py.File(path, "r") as part:
            seed, success = int(part.attrs["seed"]), part["episode/success"][()]
        episodes.append(
            {
                "episode_id": number,
                "episode_seed": seed,
                "reset_kwargs": {"seed": seed},
                "control_mode": control_mode,
                "elapsed_steps": len(success),
                "info": {"elapsed_steps": len(success), "success": bool(success[-1])},
                # Where ManiSkill3 looks for it.
                "success": bool(success[-1]),
            }
        )
    env_info = {
        "env_id": setup.env_cfg["env_name"],
        "max_episode_steps": spec.horizon,
        "env_kwargs": {**as_json(options), "obs_mode": "none", "control_mode": control_mode},
    }
    source = {
        "source_type": "motionplanning" if recording.expert == "planner" else "scripted",
        "source_desc": f"Recorded by pyrl's {_TITLES[recording.expert]}",
    }
    return {"env_info": env_info, "commit_info": None, **source, "episodes": episodes}
