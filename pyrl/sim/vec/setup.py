"""From `env_cfg` and `rollout_cfg` to a description of a run's simulators, and from that to a vector env."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, model_validator

from pyrl.config.imports import CustomImports
from pyrl.config.schema import Bytes, Cfg, Count, Positive, PositiveCount, Section, invalid
from pyrl.errors import InputError
from pyrl.sim.backend import Backend, Gpu
from pyrl.sim.make import find_backend, import_user_modules
from pyrl.sim.settings import EnvSettings
from pyrl.sim.vec.episodes import InfoKeys
from pyrl.spaces import EnvSpec

if TYPE_CHECKING:
    import torch

    from pyrl.sim.demo_starts import DemoStarts
    from pyrl.sim.vec.base import VecEnv

logger = logging.getLogger(__name__)


class RolloutConfig(Section):
    type: Literal["Rollout"] = "Rollout"
    num_procs: PositiveCount | Literal["auto"] = 20
    envs_per_proc: PositiveCount = 1
    # In place of those two, with env_cfg.sim_backend="gpu".
    num_envs: Annotated[int, Field(ge=1, le=10**6)] = 1024
    reset_each_iteration: bool | Literal["auto"] = "auto"
    # False leaves the statistics of ep_stats_cfg out of the log.
    with_info: bool = True
    multi_thread: bool = False
    # The remaining limits hold for every simulator process, in evaluation and conversion too.
    timeout: Positive = 120.0
    max_memory: Bytes | None = None
    max_restarts: Count = 5
    # Each Vulkan renderer takes memory and fences, and the driver has been seen to run out at 64 envs.
    max_procs_per_gpu: PositiveCount = 16

    @model_validator(mode="after")
    def _refuse_threads(self) -> "RolloutConfig":
        if self.multi_thread:
            raise invalid("multi_thread", "is not supported: simulators are processes. Use envs_per_proc.")
        return self

    def resets_each_iteration(self, steps_per_env: float, horizon: int | None) -> bool:
        if self.reset_each_iteration == "auto":
            # Otherwise the later part of an episode would never be seen.
            return horizon is not None and steps_per_env >= horizon
        return self.reset_each_iteration


@dataclass(frozen=True)
class WorkerSetup:
    """All that is needed to start a run's simulators, in any of its processes."""

    env_cfg: Cfg
    imports: CustomImports = field(default_factory=CustomImports)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    # The GPUs to render on, as CUDA_VISIBLE_DEVICES names them. Workers take them in turn.
    gpus: tuple[str, ...] = ()
    # The most ranks that have simulators on any one GPU.
    ranks_per_gpu: int = 1

    @classmethod
    def resolve(
        cls,
        env_cfg: Cfg,
        rollout: RolloutConfig | None,
        imports: CustomImports,
        gpus: Sequence[Gpu],
        ranks_per_gpu: int = 1,
    ) -> "WorkerSetup":
        """Import the user's modules, check `env_cfg`, and let its back end make its choices for the run."""
        import_user_modules(imports)
        settings = EnvSettings.from_cfg(env_cfg)
        env_cfg = {
            **_for_the_env(env_cfg),
            "env_name": settings.env_name,
            **find_backend(settings.env_name).resolve(settings, gpus),
        }
        tokens = tuple(gpu.token for gpu in gpus)
        return cls(env_cfg, imports, rollout or RolloutConfig(), tokens, ranks_per_gpu)

    def for_evaluation(self, changes: Cfg, gpus: Sequence[Gpu]) -> "WorkerSetup":
        """With `eval_cfg.env_cfg` laid over the keys. Choices are made again only if it reopens them."""
        env_cfg = {**self.env_cfg, **changes}
        settings = EnvSettings.from_cfg(env_cfg, "eval_cfg.env_cfg")
        env_cfg["env_name"], backend = settings.env_name, find_backend(settings.env_name)
        if "camera_backend" in changes or type(backend) is not type(self.backend):
            env_cfg |= backend.resolve(settings, gpus)
        return replace(self, env_cfg=_for_the_env(env_cfg))

    def on_gpus(self, gpus: tuple[str, ...]) -> "WorkerSetup":
        return replace(self, gpus=gpus)

    @cached_property
    def settings(self) -> EnvSettings:
        return EnvSettings.from_cfg(self.env_cfg)

    @property
    def backend(self) -> Backend:
        return find_backend(self.settings.env_name)

    def max_procs(self, records_video: bool = False) -> int | None:
        """How many of one rank's processes fit on its GPUs. None if they open no renderer there."""
        if not (self.gpus and self.backend.renders_on_gpu(self.settings, self.gpus[0], records_video)):
            return None
        return len(self.gpus) * max(1, self.rollout.max_procs_per_gpu // self.ranks_per_gpu)

    def capped(self, count: int, records_video: bool = False) -> int:
        """For work whose result is the same with any number of processes."""
        fitting = min(count, self.max_procs(records_video) or count)
        if fitting < count:
            logger.info(
                "%d simulator processes run in place of %d, since they render with Vulkan on %d GPU(s) "
                "(rollout_cfg.max_procs_per_gpu).",
                *(fitting, count, len(self.gpus)),
            )
        return fitting


def _for_the_env(env_cfg: Cfg) -> dict[str, Any]:
    """`stack_frame` is the policy's concern, and must not outdate cached demonstrations."""
    return {key: value for key, value in env_cfg.items() if key != "stack_frame"}


def open_vec_env(
    setup: WorkerSetup,
    size: int,
    device: "torch.device",
    info_keys: InfoKeys,
    starts: "DemoStarts | None" = None,
    spec: EnvSpec | None = None,
) -> "VecEnv":
    """One rank's envs: `size` simulator processes, or a batched env of `size` instances on `device`.

    `spec` is that of the single env, which a batched one must agree with.
    """
    # Commands that only start workers should not wait for torch.
    from pyrl.sim.vec.base import VecEnv
    from pyrl.sim.vec.subproc import SubprocVecEnv

    # The curriculum reads successes from the statistics.
    info_keys = info_keys if setup.rollout.with_info or starts else {}
    if not setup.settings.is_batched:
        return SubprocVecEnv(setup, size, info_keys, starts)
    vec_env = setup.backend.make_vec_env(setup.settings, size, device, info_keys)
    maker = f"{type(setup.backend).__name__}.make_vec_env"
    if not isinstance(vec_env, VecEnv):
        raise InputError(f"{maker} gave a {type(vec_env).__name__}. Wrap it in a pyrl.TorchVecEnv.")
    if spec and (own := (vec_env.spec.obs, vec_env.spec.action)) != (spec.obs, spec.action):
        vec_env.close()
        raise InputError(
            f"The batched env from {maker} has observations and actions {own}, but the single one, which "
            f"evaluation uses, has {(spec.obs, spec.action)}. Make them agree."
        )
    return vec_env
