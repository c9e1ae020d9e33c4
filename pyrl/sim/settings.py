"""The keys of `env_cfg`."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal

from annotated_types import Interval, MaxLen, MinLen

from pyrl.config.schema import (
    Cfg,
    Count,
    CountOrAll,
    Fraction,
    NonNegative,
    Positive,
    PositiveCount,
    Section,
    check_value,
    construct,
)
from pyrl.errors import InputError
from pyrl.sim.point_sampling import PointSampling
from pyrl.spaces import TASK_ARGUMENTS, EnvSpec, task_arguments

MAX_POINTS = 1_000_000
MAX_PIXELS_A_SIDE = 4096
BATCHED_BACKENDS = ("gpu", "physx_cuda", "cuda")
# Without these a seed chooses among all models and links, so a recording that lacks them needs them unset.
_NARROW_THE_CHOICE = {"model_ids", "fixed_target_link_idx"}
_PATH_KEYS = ("_root", "_dir", "_path", "_file", "_json")
# Within pyrl, a list of tasks is one name. No Gymnasium id may hold this character.
TASK_SEPARATOR = "+"
MAX_TASKS = 100

_Colours = Annotated[list[tuple[Fraction, Fraction, Fraction]], MinLen(1)]


class Variation(Section):
    """The keys of `vary`."""

    # True for any colour.
    colours: bool | _Colours = False
    light: Fraction = 0.0
    camera_shift: NonNegative = 0.0
    camera_turn: NonNegative = 0.0
    distractors: Annotated[int, Interval(ge=0, le=100)] = 0
    distractor_colours: _Colours | None = None
    distractor_shapes: Annotated[list[Literal["box", "sphere", "capsule"]], MinLen(1)] = [
        "box",
        "sphere",
        "capsule",
    ]
    # The range of half their longest side, in metres.
    distractor_size: tuple[Positive, Positive] = (0.03, 0.05)


@dataclass(frozen=True)
class EnvSettings:
    env_name: str
    type: Literal["gym"] = "gym"
    obs_frame: Literal["world", "base", "ee"] = "world"
    n_points: PositiveCount = 1200
    n_goal_points: CountOrAll = -1
    point_sampling: PointSampling | None = None
    relative_poses: bool = False
    critic_state: bool = False
    vary: Variation | None = None
    pad_tasks: bool = False
    # The policy keeps the history, so no env reads this.
    stack_frame: Any = None
    img_size: tuple[PositiveCount, PositiveCount] | None = None
    camera_backend: Literal["auto", "vulkan", "embree"] = "auto"
    # "gpu" trains on one batched env for each rank. The other spellings are ManiSkill3's.
    sim_backend: Literal["cpu", "gpu", "physx_cpu", "physx_cuda", "cuda"] = "cpu"
    render_mode: Literal["rgb_array", "cameras"] = "rgb_array"
    ignore_dones: bool = False
    horizon: PositiveCount | None = None
    time_horizon_factor: Positive = 1.0
    reward_scale: Positive = 1.0
    use_cost: bool = False
    fix_seed: Count | None = None
    unwrapped: bool = False
    extra_wrappers: Cfg | list[Cfg] | None = None
    # Every other key of env_cfg (obs_mode, control_mode, ...). The adapter checks these.
    simulator_options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        sizes = [
            ("n_points", self.n_points, MAX_POINTS),
            ("n_goal_points", self.n_goal_points, MAX_POINTS),
            ("img_size", max(self.img_size or [0]), MAX_PIXELS_A_SIDE),
        ]
        for key, size, limit in sizes:
            if size > limit:
                raise InputError(
                    f"env_cfg.{key} is {getattr(self, key)}, but the limit is {limit:,}. Lower it."
                )
        if self.point_sampling and self.point_sampling.candidates < self.n_points:
            raise InputError(
                f"env_cfg.point_sampling.candidates is {self.point_sampling.candidates}, from which "
                f"n_points={self.n_points} cannot be chosen. Raise it, to about four times n_points."
            )
        if self.fresh_points < 1:
            raise InputError(
                f"env_cfg.point_sampling.first_view is {self.remembered_points}, which leaves none of "
                f"n_points={self.n_points} for the present view. Lower it, or raise n_points."
            )

    @property
    def remembered_points(self) -> int:
        """How many of `n_points` come from the episode's first view."""
        return self.point_sampling.first_view if self.point_sampling else 0

    @property
    def fresh_points(self) -> int:
        return self.n_points - self.remembered_points

    @property
    def camera_points(self) -> int:
        """How many points the cameras give, of which `n_points` are kept."""
        return self.point_sampling.candidates if self.point_sampling else self.n_points

    @property
    def tasks(self) -> list[str]:
        return self.env_name.split(TASK_SEPARATOR)

    @property
    def is_batched(self) -> bool:
        return self.sim_backend in BATCHED_BACKENDS

    @property
    def wrappers(self) -> dict[str, Cfg]:
        """Each wrapper's config, innermost first, by the key that names it."""
        if self.extra_wrappers and isinstance(self.extra_wrappers, Mapping):
            return {"env_cfg.extra_wrappers": self.extra_wrappers}
        listed = enumerate(self.extra_wrappers if isinstance(self.extra_wrappers, (list, tuple)) else ())
        return {f"env_cfg.extra_wrappers.{index}": cfg for index, cfg in listed}

    def recorded_in(self, spec: EnvSpec) -> EnvSpec:
        """With the task's arguments, and the wrappers and camera settings that are set, in its identity."""
        options = self.simulator_options
        changes = {"extra_wrappers": list(self.wrappers.values()), "camera_cfgs": options.get("camera_cfgs")}
        if self.point_sampling and "xyz" in spec.obs:
            changes["point_sampling"] = self.point_sampling.described()
        if self.vary and "camera_backend" in spec.identity:
            changes["vary"] = {key: value for key, value in self.vary if key in self.vary.model_fields_set}
        chosen = as_json({key: value for key, value in changes.items() if value})
        # Beneath wrappers, the inner env has given its arguments already.
        return replace(
            spec, identity={TASK_ARGUMENTS: as_json(task_arguments(options))} | spec.identity | chosen
        )

    def options_as_recorded(self, recorded: Mapping[str, Any] | None) -> dict[str, Any] | None:
        """The simulator's options that build a recording's scene again. None if these already do."""
        if recorded is None:
            return None
        own = self.simulator_options
        changed = {
            key: value
            for key, value in task_arguments(recorded, with_looks=False).items()
            # A file must not reach pyrl's own keys, which choose wrappers among other things.
            if key not in self.own_keys()
            and not (key in own and as_json(own[key]) == value)
            and not _is_elsewhere(key, value, has_own=key in own)
        }
        unset = (task_arguments(own).keys() & _NARROW_THE_CHOICE) - task_arguments(recorded).keys()
        return {k: v for k, v in own.items() if k not in unset} | changed if changed or unset else None

    def refuse_maniskill2_keys(self) -> None:
        for key, unset in {
            "relative_poses": False,
            "critic_state": False,
            "point_sampling": None,
            "vary": None,
        }.items():
            if getattr(self, key):
                raise InputError(
                    f"env_cfg.{key} is for ManiSkill2 tasks, not {self.env_name}. Set it to {unset}."
                )

    def time_limit(self, task_horizon: int | None) -> int | None:
        limit = self.horizon or (None if self.unwrapped else task_horizon)
        return None if limit is None else max(1, int(limit * self.time_horizon_factor))

    def apply_episode_rules(
        self, reward: Any, terminated: Any, truncated: Any, steps: Any, time_limit: int | None
    ) -> tuple[Any, Any, Any]:
        """The first three as training sees them, for one env's numbers and a batch's tensors alike."""
        reward = reward * (-self.reward_scale if self.use_cost else self.reward_scale)
        truncated = truncated if time_limit is None else truncated | (steps >= time_limit)
        return reward, terminated & (not self.ignore_dones), truncated

    @classmethod
    def own_keys(cls) -> set[str]:
        return {entry.name for entry in fields(cls)} - {"simulator_options"}

    @classmethod
    def from_cfg(cls, env_cfg: Cfg, key: str = "env_cfg") -> "EnvSettings":
        check_value(env_cfg, dict, key)
        own = cls.own_keys()
        ours = {name: value for name, value in env_cfg.items() if name in own}
        theirs = {name: value for name, value in env_cfg.items() if name not in own}
        if isinstance(ours.get("env_name"), (list, tuple)):
            ours["env_name"] = _one_name(ours["env_name"], f"{key}.env_name")
        return construct(cls, ours, key, simulator_options=theirs)


def _one_name(tasks: Any, where: str) -> str:
    names = check_value(tasks, Annotated[list[str], MinLen(1), MaxLen(MAX_TASKS)], where)
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{where} lists {repeated[0]} twice. List each task once.")
    return TASK_SEPARATOR.join(names)


def as_json(value: Any) -> Any:
    """As a file or a checkpoint keeps it. JSON has no infinity, so that becomes text."""
    return json.loads(json.dumps(value, default=_plain, skipkeys=True), parse_constant=str)


def _is_elsewhere(key: str, value: Any, has_own: bool) -> bool:
    """A path on the recording's machine. One that begins as "{ASSET_DIR}" does holds on any."""
    if not (key.endswith(_PATH_KEYS) and isinstance(value, str)) or value.startswith("{"):
        return False
    # A task may look for a relative one among its assets.
    return (has_own or value.startswith("/")) and not os.path.exists(value)  # noqa: PTH110


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else repr(value)
