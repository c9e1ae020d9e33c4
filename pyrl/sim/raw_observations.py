"""From what a stock simulator or a real robot reports to an observation, through `observations.py`.

All that this needs is in an env's spec, so it runs where no simulator is installed.
"""

import logging
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from pyrl.config.schema import check_value
from pyrl.errors import InputError, suggest
from pyrl.registry import WRAPPERS, entries
from pyrl.sim import observations
from pyrl.sim.gymnasium.env import apply_wrappers
from pyrl.sim.gymnasium_spaces import ObservationConverter
from pyrl.sim.multitask import TASK_ID, with_task_id
from pyrl.sim.observations import GROUND_HEIGHT, Cloud, Image
from pyrl.sim.point_sampling import FIRST_VIEW_PIXELS
from pyrl.sim.settings import EnvSettings
from pyrl.spaces import STATE, Array, EnvSpec, Obs, leaves

logger = logging.getLogger(__name__)

MILLIMETRE = 1e-3
# ManiSkill3 gives depth in whole millimetres, so its table's top is not exactly at 0.
_ROUGH_GROUND_HEIGHT = 3e-3
_SETTINGS = ("obs_frame", "n_points", "n_goal_points", "point_sampling", "extra_wrappers")
# Parts of a state that are worked out from the others.
_DERIVED = ("frame_related_states", "frame_goal_related_poses", TASK_ID)


class ObservationRecipe:
    """How training made a ManiSkill task's observations."""

    def __init__(self, spec: EnvSpec, relative_poses: bool = False) -> None:
        self.spec, identity = spec, spec.identity
        self.kind = "cloud" if "xyz" in spec.obs else "images" if "rgb" in spec.obs else "state"
        self.is_maniskill3 = "mani_skill" in identity.get("versions", {})
        self.ground_height = _ROUGH_GROUND_HEIGHT if self.is_maniskill3 else GROUND_HEIGHT
        chosen = {key: identity[key] for key in ("env_name", *_SETTINGS) if identity.get(key)}
        if self.kind == "images":
            chosen["img_size"] = spec.obs["rgb"].shape[:0:-1]
        chosen["relative_poses"] = relative_poses or "relative/up_in_hand" in spec.state_names
        self.settings = EnvSettings.from_cfg(chosen)

    @property
    def names_whole_state(self) -> bool:
        named = sum(stop - start for start, stop in self.spec.state_names.values())
        return STATE in self.spec.obs and named == self.spec.obs[STATE].shape[0]

    def readings(self) -> dict[str, int]:
        """The sizes of the robot's and the task's readings, as far as the spec tells them."""
        names, obs = self.spec.state_names, self.spec.obs
        sizes = {name: stop - start for name, (start, stop) in names.items() if name not in _DERIVED}
        if self.kind == "images":
            sizes.pop("extra/tcp_to_goal_pos", None)
        if self.kind == "cloud":
            # The landmarks are the base, the hand, the goal, and the way from the hand to the goal.
            landmarks = obs["frame_related_states"].shape[0] if "frame_related_states" in obs else 0
            sizes["agent/base_pose"] = 7
            if landmarks in (2, 4):
                sizes["extra/tcp_pose"] = 7
            if "frame_goal_related_poses" in obs:
                sizes["extra/goal_pose"] = 7
            elif landmarks == 4 and len(self.settings.tasks) == 1:
                sizes["extra/goal_pos"] = 3
        return {name: size for name, size in sizes.items() if not name.startswith("relative/")}


def is_maniskill(spec: EnvSpec) -> bool:
    return not {"mani_skill2", "mani_skill"}.isdisjoint(spec.identity.get("versions", {}))


class Preprocessor:
    """Serves one episode, since its samples, first view and some wrappers depend on the steps before."""

    def __init__(self, spec: EnvSpec, relative_poses: bool = False) -> None:
        self._spec = spec.for_policy
        self._recipe = ObservationRecipe(spec, relative_poses) if is_maniskill(spec) else None
        self._rng = np.random.default_rng(0)
        self._wrapped: _Wrapped | None = None
        self._first_view: observations.FirstView | None = None
        self._was_blind = False

    def __call__(self, raw: Any, task: str | None = None, ground_height: float | None = None) -> Obs:
        tasks = EnvSettings(self._spec.identity.get("env_name", "")).tasks
        if task not in tasks and (task is not None or tasks[1:]):
            raise InputError(
                f"The policy was trained on {', '.join(tasks)}, but preprocess got task={task!r}. "
                f"{suggest(task, tasks)}"
            )
        raw = _arrays(raw)
        if self._recipe is None:
            obs = self._from_gymnasium(raw)
        else:
            obs = self._from_maniskill(self._recipe, raw, ground_height)
        if not tasks[1:]:
            return obs
        if STATE in obs and obs[STATE].size > self._spec.state_names[TASK_ID][0]:
            raise InputError(f"The observation's state is longer than that of {task}. Check its task.")
        return with_task_id(obs, self._spec, tasks.index(str(task)))

    def _from_gymnasium(self, raw: Any) -> Obs:
        given = dict(leaves(raw))
        if all(key in given and np.shape(given[key]) == entry.shape for key, entry in self._spec.obs.items()):
            # As a data set names and shapes them.
            return {key: given[key] for key in self._spec.obs}
        return ObservationConverter(self._space_of(raw))(raw)

    def _space_of(self, value: Any, name: str = "") -> gym.Space[Any]:
        if isinstance(value, Mapping):
            return gym.spaces.Dict(
                {k: self._space_of(v, f"{name}/{k}".lstrip("/")) for k, v in value.items()}
            )
        if isinstance(value, tuple):
            return gym.spaces.Tuple(self._space_of(v, f"{name}/{i}".lstrip("/")) for i, v in enumerate(value))
        if value.ndim == 0 and value.dtype.kind in "iu":
            # Its number of choices is the width of its one-hot vector.
            entry = self._spec.obs.get(name or STATE)
            start, stop = self._spec.state_names.get(name, (0, entry.shape[0] if entry else 1))
            if stop - start > 1:
                return gym.spaces.Discrete(stop - start)
        return _box(value)

    def _from_maniskill(self, recipe: ObservationRecipe, raw: Any, ground_height: float | None) -> Obs:
        if recipe.is_maniskill3:
            raw = _without_batch_axis(raw)
        if recipe.kind == "state":
            obs = {STATE: self._state(recipe, raw)}
        else:
            readings = _readings(recipe, raw)
            if recipe.kind == "cloud":
                ground = recipe.ground_height if ground_height is None else ground_height
                obs = self._cloud(recipe, raw, readings, ground)
                parts = observations.cloud_state(readings, obs)
            else:
                images = {name: camera.image for name, camera in _cameras(raw).items()}
                obs = observations.rgbd_observation(readings, images, recipe.settings)
                parts = observations.image_state(readings)
            obs[STATE] = _in_trained_order(recipe, parts)
        if not recipe.settings.wrappers:
            return obs
        self._wrapped = self._wrapped or _Wrapped(obs, recipe.settings)
        return self._wrapped.observe(obs)

    def _state(self, recipe: ObservationRecipe, raw: Any) -> Array:
        if isinstance(raw, Mapping):
            parts = _readings(recipe, raw)
            if recipe.settings.relative_poses:
                parts["relative"] = observations.relative_poses(parts["extra"])
            return _in_trained_order(recipe, parts)
        if not recipe.settings.relative_poses:
            return np.asarray(raw, np.float32)
        if not recipe.names_whole_state or raw.shape != (sum(recipe.readings().values()),):
            raise InputError(
                f"The poses cannot be found in a state of shape {raw.shape}. Give the observation of "
                f"{recipe.settings.env_name} under obs_mode='state_dict'."
            )
        spans = self._spec.state_names.items()
        extra = {name[6:]: raw[start:stop] for name, (start, stop) in spans if name.startswith("extra/")}
        return observations.flatten({"state": raw, "relative": observations.relative_poses(extra)})

    def _cloud(self, recipe: ObservationRecipe, raw: Any, readings: dict[str, Any], ground: float) -> Obs:
        if "pointcloud" in raw:
            points = raw["pointcloud"]
            xyzw, rgb = _entry(points, "xyzw", "pointcloud", 4), _entry(points, "rgb", "pointcloud", 3)
            parts = [(Cloud(xyzw[:, :3], _bytes(rgb, "pointcloud"), _segmentation(points)), xyzw[:, 3] > 0.5)]
        else:
            parts = [camera.points() for camera in _cameras(raw).values()]
        clouds, valid = zip(*parts, strict=True)
        joined = (None if any(c is None for c in each) else np.concatenate(each) for each in zip(*clouds))  # noqa: B905
        cloud = Cloud(*joined)  # type: ignore[arg-type]
        counts = np.concatenate(valid) & np.isfinite(cloud.xyz).all(1)
        if (sampling := recipe.settings.point_sampling) and sampling.first_view and not self._first_view:
            whole = observations.sample_cloud(cloud, counts, FIRST_VIEW_PIXELS, self._rng, ground)
            self._first_view = observations.FirstView(whole, sampling, self._rng)
        cloud = observations.sample_cloud(cloud, counts, recipe.settings.camera_points, self._rng, ground)
        if not (len(cloud.xyz) or self._was_blind):
            self._was_blind = True
            logger.warning(
                "No point lies above the ground, so the policy acts blind. Check the cameras' poses, "
                "ground_height, and that depth is in metres as floats, or in millimetres as integers."
            )
        return observations.pointcloud_observation(
            readings, cloud, recipe.settings, self._rng, self._first_view
        )


class _Camera:
    """A real camera's `depth`, `rgb`, `intrinsics` and `pose`, or a simulated one's with its `lens`."""

    def __init__(self, where: str, given: Mapping[str, Any], lens: Mapping[str, Any] | None = None) -> None:
        self._where, self._given, self._lens = where, given, lens
        rgb, depth = _bytes(_entry(given, "rgb", where, 3), where), _entry(given, "depth", where)
        if rgb.ndim != 3 or depth.shape not in (rgb.shape[:2], (*rgb.shape[:2], 1)):
            raise InputError(
                f"{where} has rgb of shape {rgb.shape} and depth of shape {depth.shape}, but needs "
                "(height, width, 3) and (height, width). Align the depth to the colour image."
            )
        metres = depth.astype(np.float32) * np.float32(1 if depth.dtype.kind == "f" else MILLIMETRE)
        metres = np.nan_to_num(metres, nan=0, posinf=0, neginf=0).clip(min=0)
        self.image = Image(rgb, metres.reshape(*rgb.shape[:2], 1), _segmentation(given))

    def points(self) -> tuple[Cloud, Array]:
        """In the world frame, and which of them were measured."""
        rgb, depth, segmentation = self.image
        if self._lens is None:
            intrinsics = self._matrix(self._given, "intrinsics", (3, 3))
            pose, centre = self._matrix(self._given, "pose", (4, 4)), 0.0
        else:
            intrinsics = self._matrix(self._lens, "intrinsic_cv", (3, 3))
            # OpenGL's y points up and its z backwards, and its pixels' centres lie between whole numbers.
            pose, centre = self._matrix(self._lens, "cam2world_gl", (4, 4)) * [1, -1, -1, 1], 0.5
        rows, columns = np.indices(depth.shape[:2]).reshape(2, -1) + centre
        y = (rows - intrinsics[1, 2]) / intrinsics[1, 1]
        x = (columns - intrinsics[0, 2] - intrinsics[0, 1] * y) / intrinsics[0, 0]
        xyz = np.stack([x, y, np.ones_like(x)], 1) * depth.reshape(-1, 1) @ pose[:3, :3].T + pose[:3, 3]
        labels = None if segmentation is None else segmentation.reshape(len(xyz), -1)
        return Cloud(xyz.astype(np.float32), rgb.reshape(-1, 3), labels), depth.ravel() > 0

    def _matrix(self, holder: Mapping[str, Any], key: str, shape: tuple[int, int]) -> Array:
        matrix = _entry(holder, key, self._where)
        if matrix.shape != shape or not np.isfinite(matrix).all() or not np.linalg.det(matrix):
            raise InputError(f"{self._where}'s {key} must be an invertible {shape[0]}x{shape[1]} matrix.")
        return matrix.astype(float)


def _cameras(raw: Mapping[str, Any]) -> dict[str, _Camera]:
    if raw.get("cameras"):
        cameras = check_value(raw["cameras"], dict, "The observation's cameras")
        # Cameras are stacked by name only if all have ManiSkill's names, and otherwise as they are given.
        prefix = "" if set(cameras) <= set(observations.CAMERA_ORDER) else "cameras/"
        return {f"{prefix}{name}": _Camera(f"cameras/{name}", given) for name, given in cameras.items()}
    for pictures, lenses in (("image", "camera_param"), ("sensor_data", "sensor_param")):
        if raw.get(pictures):
            return {
                name: _Camera(f"{pictures}/{name}", given, raw.get(lenses, {}).get(name, {}))
                for name, given in raw[pictures].items()
            }
    raise InputError(
        "The observation has no pictures. Make the env with the obs_mode that the policy was trained on, or "
        "give cameras={NAME: dict(depth=..., rgb=..., intrinsics=..., pose=...)}."
    )


def _readings(recipe: ObservationRecipe, raw: Any) -> dict[str, Any]:
    if not isinstance(raw, Mapping):
        raise InputError(
            f"The observation is a plain array, but this policy sees {recipe.kind}. Make the env with "
            f"obs_mode={recipe.spec.identity.get('obs_mode')!r}."
        )
    readings = {part: dict(raw.get(part, {})) for part in ("agent", "extra")}
    if recipe.is_maniskill3 and recipe.kind != "state":
        readings["extra"].pop("is_grasped", None)
    given = dict(leaves(readings))
    has_two_hands = "extra/left_tcp_pose" in given
    for name, size in recipe.readings().items():
        if np.size(given.get(name, ())) != size and not (has_two_hands and name.startswith("extra/")):
            found = f"has shape {given[name].shape}" if name in given else "is missing"
            raise InputError(
                f"The observation's {name} {found}, but the policy needs {size} number(s) there. Give one "
                f"observation of {recipe.settings.env_name}, with no batch axis."
            )
    return readings


def _in_trained_order(recipe: ObservationRecipe, parts: Mapping[str, Any]) -> Array:
    """A robot's dict may list its readings in another order than the simulator did, or list more."""
    given, names = dict(leaves(parts)), [name for name in recipe.spec.state_names if name != TASK_ID]
    is_named = recipe.names_whole_state and all(name in given for name in names)
    return observations.flatten({name: given[name] for name in names} if is_named else parts)


class _Wrapped(gym.Env[Any, Any]):
    """Stands in for the simulator beneath the wrappers that training used."""

    def __init__(self, obs: Obs, settings: EnvSettings) -> None:
        for key, cfg in settings.wrappers.items():
            kind = entries(WRAPPERS).get(str(cfg.get("type")))
            if not (isinstance(kind, type) and issubclass(kind, gym.ObservationWrapper)):
                raise InputError(
                    f"The policy was trained with {key} ({cfg.get('type')}), which is no registered "
                    "ObservationWrapper, so preprocess cannot apply it. Import its module first, or take the "
                    "observations from pyrl.make_env."
                )
        self._is_vector = list(obs) == [STATE]
        boxes = {key: _box(value) for key, value in obs.items()}
        self.observation_space = boxes[STATE] if self._is_vector else gym.spaces.Dict(list(boxes.items()))
        self._outer, self._has_begun = apply_wrappers(self, settings), False
        self._convert = ObservationConverter(self._outer.observation_space)

    def observe(self, obs: Obs) -> Obs:
        self._obs = obs[STATE] if self._is_vector else obs
        wrapped = (self._outer.step(None) if self._has_begun else self._outer.reset())[0]
        self._has_begun = True
        return self._convert(wrapped)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self._obs, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._obs, 0.0, False, False, {}


def _box(value: Array) -> gym.spaces.Box:
    if value.dtype == np.uint8:
        return gym.spaces.Box(0, 255, value.shape, np.uint8)
    return gym.spaces.Box(-np.inf, np.inf, value.shape, np.float32)


def _arrays(value: Any, name: str = "") -> Any:
    if isinstance(value, Mapping):
        return {key: _arrays(entry, f"{name}/{key}") for key, entry in value.items()}
    if isinstance(value, tuple) and not name.startswith(("/agent", "/extra", "/cameras")):
        return tuple(_arrays(entry, name) for entry in value)
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "buif":
        raise InputError(f"The observation{name.replace('/', ' at ', 1)} is not an array of numbers.")
    return array


def _without_batch_axis(raw: Any) -> Any:
    """ManiSkill3 gives even one env's observation a batch axis. What a user adds to it need not have one."""
    if isinstance(raw, Mapping):
        return {key: _without_batch_axis(value) for key, value in raw.items()}
    return raw[0] if raw.ndim > 1 and len(raw) == 1 else raw


def _entry(holder: Any, key: str, where: str, width: int | None = None) -> Array:
    if not isinstance(holder, Mapping) or not isinstance(holder.get(key), np.ndarray):
        raise InputError(f"The observation's {where} has no {key}. Add it, as docs/deployment.md shows.")
    if width and (holder[key].ndim < 2 or holder[key].shape[-1] != width):
        raise InputError(
            f"The observation's {where}/{key} has shape {holder[key].shape}, not (..., {width})."
        )
    return holder[key]


def _bytes(rgb: Array, where: str) -> Array:
    if rgb.dtype != np.uint8:
        raise InputError(f"The observation's {where}/rgb is {rgb.dtype}. Give colours as uint8, 0 to 255.")
    return rgb


def _segmentation(holder: Mapping[str, Any]) -> Array | None:
    if "robot_seg" in holder:
        return holder["robot_seg"].astype(bool)
    return holder["Segmentation"].astype(np.int32) if "Segmentation" in holder else None
