"""The part of a back end that is the same for both versions of ManiSkill."""

import importlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import numpy as np

from pyrl.sim.backend import Backend
from pyrl.sim.env import Env
from pyrl.spaces import Array

# A target beyond one step's reach gets a further step, as in ManiSkill's replay tool.
_STEPS_A_TARGET = 2
# Another controller lags behind the recorded one, so it gets these steps to arrive.
_SETTLING_STEPS = 10


class ManiSkillBackend(Backend):
    priority = -1
    records_raw_demos = can_retrace = True

    # The simulator's package, and the one of ours that adapts it.
    package: ClassVar[str]
    adapter: ClassVar[str]

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def owns(self, env_name: str) -> bool:
        return self.task_class(env_name) is not None

    def may_own(self, env_name: str) -> bool:
        return self.is_installed

    def task_names(self) -> Iterable[str]:
        return self._module("task").task_names() if self.is_installed else ()

    def task_class(self, env_name: str) -> type | None:
        # Whoever has registered a task has imported ManiSkill, so there is no need to import it here.
        tasks = getattr(sys.modules.get(f"{self.package}.utils.registration"), "REGISTERED_ENVS", {})
        return tasks[env_name].cls if env_name in tasks else None

    def task_code(self, env_name: str) -> list[Any]:
        # Researchers edit the stock tasks too, in a clone. Those count whether or not they are loaded.
        stock, task = f"{self.package}.envs", self.task_class(env_name)
        return [stock] if task is None or task.__module__.startswith(stock) else [stock, task]

    def convert_actions(
        self, env: Env, control_mode: str, actions: Array, states: Array | None
    ) -> Iterator[Array]:
        """Every position controller ends by handing joint targets to the simulator. So the targets are read
        from the recording's controller, and the env's own is driven through the same targets.
        """
        targets = self._module("control").joint_targets(env.native, control_mode, actions, states)

        def converted() -> Iterator[Array]:
            yield from self.track_joint_targets(env.native, targets)
            for action in self.track_joint_targets(env.native, np.repeat(targets[-1:], _SETTLING_STEPS, 0)):
                if env.info.get("success", True):
                    break
                yield action

        return converted()

    def track_joint_targets(self, native: Any, targets: Array) -> Iterator[Array]:
        """A target is the arm's joint positions, then the gripper's action if there is one."""
        arm = self._module("control").ArmControl(native)
        joints = len(native.agent.controller.controllers["arm"].joints)
        for target in targets:
            for _ in range(_STEPS_A_TARGET):
                action, within_reach = arm.toward_joints(target[:joints])
                yield np.append(action, target[joints:])
                if within_reach:
                    break

    def _module(self, name: str) -> Any:
        """One of the adapter's modules, which import the simulator."""
        return importlib.import_module(f"{self.adapter}.{name}")
