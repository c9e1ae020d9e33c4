"""The step from raw observations to a policy's inputs as a torch module, which an exported file can hold.

It is made of `batched_observations.py`, and a test holds it to `Policy.preprocess`.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyrl.errors import InputError
from pyrl.networks.inputs import TensorObs
from pyrl.policies.base import Policy, State
from pyrl.sim import batched_observations as batched
from pyrl.sim import point_sampling
from pyrl.sim.batched_observations import Clouds, Images
from pyrl.sim.multitask import TASK_ID
from pyrl.sim.observations import CAMERA_ORDER, NEAR_METRES
from pyrl.sim.raw_observations import ObservationRecipe, is_maniskill
from pyrl.spaces import STATE, ArraySpec

FIRST_VIEW = "first_view"
_REMEDY = "Export without it, or deploy with policy.preprocess."


class RawInputs(nn.Module):
    """`inputs` describes what it takes: a stock simulator's observation, or that of real `cameras`."""

    def __init__(
        self, policy: Policy, cameras: Sequence[str] = (), ground_height: float | None = None
    ) -> None:
        super().__init__()
        spec, self._wanted, self._is_real = policy.spec, list(policy.inputs), bool(cameras)
        if not is_maniskill(spec):
            raise InputError(
                "Only ManiSkill's observations have a preprocessing step that a file can hold, but this "
                f"policy is of {spec.identity.get('env_name', 'a data set')}. {_REMEDY}"
            )
        self._recipe = recipe = ObservationRecipe(spec, policy.relative_poses)
        self._ground = recipe.ground_height if ground_height is None else ground_height
        if wrappers := [str(cfg.get("type")) for cfg in recipe.settings.wrappers.values()]:
            raise InputError(
                f"An export's preprocessing cannot hold extra_wrappers ({', '.join(wrappers)}). {_REMEDY}"
            )
        has_mask = "seg" in self._wanted and spec.obs["seg"].shape[1] > bool(
            recipe.settings.remembered_points
        )
        if not recipe.names_whole_state or has_mask or "segs" in self._wanted:
            raise InputError(
                "An export's preprocessing cannot hold a segmentation, tasks that observe different things, "
                f"or a state whose parts the checkpoint does not name. {_REMEDY}"
            )
        self._cameras = list(cameras)
        self.inputs = self._describe()

    def check(self, example: TensorObs) -> None:
        """Tasks with two hands or with pictures of the goal have observations that this does not make."""
        try:
            made = {key: tuple(value.shape[1:]) for key, value in self(example)[0].items()}
        except KeyError:
            made = {}
        if made != {key: self._recipe.spec.obs[key].shape for key in self._wanted}:
            raise InputError(
                f"An export cannot preprocess the observations of {self._recipe.settings.env_name}. {_REMEDY}"
            )

    def initial_state(self, num_envs: int) -> State:
        """A first view's points, as position, colour and weight. With no weight, it is yet to be taken."""
        sampling = self._recipe.settings.point_sampling
        size = sampling.first_view_size if sampling else 0
        return {FIRST_VIEW: torch.zeros(num_envs, size, 7)} if size else {}

    def forward(self, raw: TensorObs, state: State | None = None) -> tuple[TensorObs, State]:
        recipe, names = self._recipe, self._recipe.spec.state_names
        state = dict(state or self.initial_state(next(iter(raw.values())).shape[0]))
        parts = {key: value for key, value in raw.items() if key.startswith(("agent/", "extra/"))}
        if recipe.kind == "state":
            parts = {name: raw[STATE][:, start:stop] for name, (start, stop) in names.items()}
        readings = {
            group: {key[6:]: value for key, value in parts.items() if key.startswith(f"{group}/")}
            for group in ("agent", "extra")
        }
        if recipe.kind == "cloud":
            whole, settings = self._whole_clouds(raw), recipe.settings
            obs = batched.pointcloud_observations(readings, self._sampled(whole, readings), settings, None)
            if settings.point_sampling and settings.point_sampling.first_view:
                state[FIRST_VIEW] = _first_view(settings.point_sampling, whole, state[FIRST_VIEW])
                obs |= self._with_first_view(obs, state[FIRST_VIEW], readings)
            obs["rgb"] = obs["rgb"] / 255
        elif recipe.kind == "images":
            obs = batched.rgbd_observations(readings, self._images(raw), recipe.settings)
            obs["depth"] = obs["depth"].float()
        else:
            relative = _relative_poses(readings["extra"]) if recipe.settings.relative_poses else []
            obs = {STATE: torch.cat([raw[STATE], *relative], 1)}
        if TASK_ID in names:
            task = raw["task"][:, None] == torch.arange(len(recipe.settings.tasks))
            obs[STATE] = torch.cat([obs[STATE], task.float()], 1)
        return {key: obs[key] for key in self._wanted}, state

    def _describe(self) -> dict[str, dict[str, Any]]:
        recipe, sizes = self._recipe, self._recipe.readings()
        if recipe.kind == "state":
            if self._cameras:
                raise InputError("--cameras names cameras, but this policy sees only a state. Use --raw.")
            inputs = {STATE: _entry(sum(sizes.values()))}
        else:
            inputs = {name: _entry(size) for name, size in sizes.items()}
        if recipe.kind == "cloud" and not self._cameras:
            inputs |= {
                "pointcloud/xyzw": _entry("points", 4),
                "pointcloud/rgb": _entry("points", 3, dtype="uint8"),
            }
        if recipe.kind == "images":
            self._name_cameras(recipe.spec.obs["depth"])
        for number, name in enumerate(self._cameras):
            size, prefix = (f"height{number}", f"width{number}"), self._prefix(name)
            inputs[f"{prefix}/rgb"] = _entry(*size, 3, dtype="uint8")
            inputs[f"{prefix}/depth"] = _entry(*size) if self._is_real else _entry(*size, 1)
            if recipe.kind == "cloud":
                inputs |= {f"{prefix}/intrinsics": _entry(3, 3), f"{prefix}/pose": _entry(4, 4)}
        if TASK_ID in recipe.spec.state_names:
            inputs["task"] = _entry(dtype="int64") | {"choices": recipe.settings.tasks}
        return inputs

    def _name_cameras(self, depth: ArraySpec) -> None:
        count = depth.shape[0]
        self._cameras = self._cameras or list(CAMERA_ORDER[-count:])
        if len(self._cameras) != count:
            raise InputError(f"The policy sees {count} camera(s). Name as many with --cameras.")

    def _prefix(self, camera: str) -> str:
        simulated = "sensor_data" if self._recipe.is_maniskill3 else "image"
        return f"{'cameras' if self._is_real else simulated}/{camera}"

    def _depth(self, raw: TensorObs, camera: str) -> Tensor:
        """(B, H, W) in metres, and 0 where nothing was measured."""
        depth = raw[f"{self._prefix(camera)}/depth"]
        if not self._is_real:
            depth = depth[..., 0] * (1e-3 if self._recipe.is_maniskill3 else 1)
        return torch.where((depth > 0) & (depth < torch.inf), depth, 0)

    def _images(self, raw: TensorObs) -> dict[str, Images]:
        def resized(images: Tensor) -> Tensor:
            size = self._recipe.spec.obs["rgb"].shape[1:]
            return functional.interpolate(images.movedim(3, 1).float(), size, mode="bilinear").movedim(1, 3)

        # Cameras are stacked by name only if all have ManiSkill's names, and otherwise as they are listed.
        prefix = "" if set(self._cameras) <= set(CAMERA_ORDER) else "cameras/"
        return {
            f"{prefix}{name}": Images(
                resized(raw[f"{self._prefix(name)}/rgb"]), resized(self._depth(raw, name)[..., None])
            )
            for name in self._cameras
        }

    def _whole_clouds(self, raw: TensorObs) -> Clouds:
        settings = self._recipe.settings
        parts = [self._back_projected(raw, name) for name in self._cameras]
        if not parts:
            xyzw = raw["pointcloud/xyzw"]
            parts = [Clouds(xyzw[..., :3], raw["pointcloud/rgb"], xyzw[..., 3] > 0.5)]
        # Points that do not count, so that there are always as many as are sampled.
        kept = settings.point_sampling.first_view_size if settings.point_sampling else 0
        count = max(settings.camera_points, kept)
        spare = [each.new_zeros(each.shape[0], count, *each.shape[2:]) for each in parts[0]]
        xyz, rgb, valid = (torch.cat(columns, 1) for columns in zip(*parts, spare, strict=True))
        return Clouds(xyz, rgb, valid & (xyz[..., 2] > self._ground))

    def _sampled(self, clouds: Clouds, readings: dict[str, TensorObs]) -> Clouds:
        settings = self._recipe.settings
        if settings.point_sampling is None:
            return clouds
        counts = torch.arange(settings.camera_points) < clouds.valid.sum(1, keepdim=True)
        candidates = Clouds(*batched.sample_clouds(clouds, settings.camera_points, None), counts)
        hand = readings["extra"].get("tcp_pose")
        weights = sampling_weights(settings.point_sampling, candidates, None if hand is None else hand[:, :3])
        return _as_clouds(_drawn(_weighted(candidates, weights), settings.fresh_points))

    def _with_first_view(self, obs: TensorObs, kept: Tensor, readings: dict[str, TensorObs]) -> TensorObs:
        settings, count = self._recipe.settings, self._recipe.settings.remembered_points
        xyz, rgb = batched.sample_clouds(_as_clouds(_drawn(kept, count)), count, None)
        to_frame = batched.matrices(batched.inverse(batched.origins(readings, settings)))
        xyz = torch.cat([batched.transform(to_frame, xyz), obs["xyz"]], 1)
        is_remembered = (torch.arange(xyz.shape[1]) < count)[:, None].expand(xyz.shape[0], -1, -1)
        return {"xyz": xyz, "rgb": torch.cat([rgb, obs["rgb"]], 1), "seg": is_remembered}

    def _back_projected(self, raw: TensorObs, camera: str) -> Clouds:
        depth, lens = self._depth(raw, camera), raw[f"cameras/{camera}/intrinsics"][..., None, None]
        y = (torch.arange(depth.shape[1])[:, None] - lens[:, 1, 2]) / lens[:, 1, 1]
        x = (torch.arange(depth.shape[2]) - lens[:, 0, 2] - lens[:, 0, 1] * y) / lens[:, 0, 0]
        in_camera = torch.stack([x * depth, y * depth, depth], 3).flatten(1, 2)
        xyz = batched.transform(raw[f"cameras/{camera}/pose"], in_camera)
        return Clouds(xyz, raw[f"cameras/{camera}/rgb"].flatten(1, 2), depth.flatten(1) > 0)


def _first_view(sampling: point_sampling.PointSampling, whole: Clouds, kept: Tensor) -> Tensor:
    weights = sampling_weights(sampling.for_first_view, whole, None)
    is_taken = kept[:, :1, 6:] > 0
    return torch.where(is_taken, kept, _drawn(_weighted(whole, weights), sampling.first_view_size))


def _weighted(clouds: Clouds, weights: Tensor) -> Tensor:
    return torch.cat([clouds.xyz, clouds.rgb.float(), weights[..., None]], 2)


def _as_clouds(points: Tensor) -> Clouds:
    return Clouds(points[..., :3], points[..., 3:6].to(torch.uint8), points[..., 6] > 0)


def _drawn(points: Tensor, count: int) -> Tensor:
    """The largest weights over exponential noise are a draw in proportion to the weights."""
    weights = points[..., 6]
    priorities = torch.where(weights > 0, weights / -(torch.rand_like(weights) + 1e-30).log(), -1)
    return points.gather(1, priorities.topk(count, dim=1).indices[..., None].expand(-1, -1, 7))


def sampling_weights(sampling: point_sampling.PointSampling, clouds: Clouds, hand: Tensor | None) -> Tensor:
    """`PointSampling.weights` for a batch. Points that are not valid count for nothing."""

    def totals(bins: Tensor, values: Tensor, size: int) -> Tensor:
        sums = values.new_zeros(values.shape[0], size).scatter_add(1, bins, values)
        return sums.gather(1, bins).clamp(min=1e-30)

    xyz, weights, steps = clouds.xyz, clouds.valid.float(), point_sampling.SHARE_STEPS
    cells = ((xyz / sampling.cell).floor().long() * torch.tensor(point_sampling.CELL_PRIMES)).sum(2)
    weights = weights / totals(cells % point_sampling.TABLE_SIZE, weights, point_sampling.TABLE_SIZE)
    if sampling.near_hand is not None and hand is not None:
        weights = weights / (1 + (xyz - hand[:, None]).square().sum(2) / sampling.near_hand**2)
    if sampling.even_colours:
        channels = clouds.rgb.float() + point_sampling.DARKNESS
        shares = (channels[..., :2] * steps / channels.sum(2, keepdim=True)).round().long()
        colours, count = shares[..., 0] * (steps + 1) + shares[..., 1], (steps + 1) ** 2
        if sampling.even_shades:
            shades = colours * point_sampling.SHADES + channels.sum(2).long() // point_sampling.SHADE_WIDTH
            weights = weights / totals(shades, weights, count * point_sampling.SHADES)
        weights = weights / totals(colours, weights, count)
    return weights


def _relative_poses(extra: TensorObs) -> list[Tensor]:
    """`observations.relative_poses` for a batch."""

    def offset(shift: Tensor, *turns: Tensor) -> list[Tensor]:
        return [shift, (shift / NEAR_METRES).tanh(), *(turn[:, :3, :2].flatten(1) for turn in turns)]

    poses = {
        name: torch.cat([value, torch.eye(4)[:1].expand(value.shape[0], 4)], 1)[:, :7]
        for name, value in extra.items()
        if (name.rpartition("_")[2], value.shape[1]) in (("pose", 7), ("pos", 3)) and "_to_" not in name
    }
    to_hand = batched.matrices(batched.inverse(poses.pop("tcp_pose")))
    seen = [to_hand @ batched.matrices(pose) for pose in poses.values()]
    parts = [to_hand[:, :3, 2], *(part for pose in seen for part in offset(pose[:, :3, 3], pose))]
    for a, b in combinations(seen, 2):
        shift = b[:, :3, 3] - a[:, :3, 3]
        parts += offset(shift, b[:, :3, :3] @ a[:, :3, :3].mT) + offset((shift[:, None] @ b[:, :3, :3])[:, 0])
    return parts


def _entry(*shape: int | str, dtype: str = "float32") -> dict[str, Any]:
    return {"shape": ["batch", *shape], "dtype": dtype}
