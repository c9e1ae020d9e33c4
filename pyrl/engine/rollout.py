"""`rollout_cfg`: how a rank's training simulators are run."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from pyrl.config.schema import Count, Positive, PositiveCount, invalid, key_path, parse_bytes
from pyrl.registry import ROLLOUTS
from pyrl.sim.demo_starts import DemoStarts
from pyrl.sim.settings import EnvSettings
from pyrl.sim.vec.episodes import Reduction
from pyrl.sim.vec.worker import WorkerSetup

if TYPE_CHECKING:
    import torch

    from pyrl.sim.vec.base import Simulators

logger = logging.getLogger(__name__)


@ROLLOUTS.register_module()
@dataclass(frozen=True)
class Rollout:
    num_procs: PositiveCount | Literal["auto"] = 20
    envs_per_proc: PositiveCount = 1
    # In place of those two, with env_cfg.sim_backend="gpu".
    num_envs: Annotated[int, Field(ge=1, le=10**6)] = 1024
    reset_each_iteration: bool | Literal["auto"] = "auto"
    # False leaves the statistics of ep_stats_cfg out of the log.
    with_info: bool = True
    multi_thread: bool = False
    timeout: Positive = WorkerSetup.timeout
    max_memory: str | Positive | None = None
    max_restarts: Count = WorkerSetup.max_restarts
    max_procs_per_gpu: PositiveCount = WorkerSetup.max_procs_per_gpu

    def __post_init__(self) -> None:
        if self.multi_thread:
            raise invalid("multi_thread", "is not supported: simulators are processes. Use envs_per_proc.")
        self._memory_limit()

    def supervise(self, setup: WorkerSetup) -> WorkerSetup:
        """The limits here hold for every simulator, in evaluation and conversion too."""
        return replace(
            setup,
            timeout=self.timeout,
            max_memory=self._memory_limit(),
            max_restarts=self.max_restarts,
            max_procs_per_gpu=self.max_procs_per_gpu,
        )

    def resets_each_iteration(self, steps_per_env: float, horizon: int | None) -> bool:
        if self.reset_each_iteration == "auto":
            # Otherwise the later part of an episode would never be seen.
            return horizon is not None and steps_per_env >= horizon
        return self.reset_each_iteration

    def open(
        self,
        setup: WorkerSetup,
        num_procs: int,
        watched: Mapping[str, Reduction],
        starts: DemoStarts | None = None,
    ) -> "Simulators":
        # Commands that only need the limits above should not wait for torch.
        from pyrl.sim.vec.subproc import ProcessPool

        return ProcessPool(
            setup, num_procs, self.envs_per_proc, watched if self.with_info or starts else {}, starts
        )

    def open_batched(
        self, setup: WorkerSetup, num_envs: int, watched: Mapping[str, Reduction], device: "torch.device"
    ) -> "Simulators":
        from pyrl.sim.make import make_batched_env
        from pyrl.sim.vec.torch_env import BatchedSimulators

        settings = EnvSettings.from_cfg(setup.env_cfg)
        env = make_batched_env(settings, num_envs, device)
        if env.num_envs != num_envs:
            logger.warning(
                "Without a GPU, %s has %d instance(s) in a rank, not the %s of rollout_cfg.num_envs. To use "
                "every core, set env_cfg.sim_backend='cpu' and rollout_cfg.num_procs='auto'.",
                *(settings.env_name, env.num_envs, f"{num_envs:,}"),
            )
        return BatchedSimulators(env, settings, watched if self.with_info else {})

    def _memory_limit(self) -> int | None:
        return None if self.max_memory is None else parse_bytes(self.max_memory, key_path("max_memory"))
