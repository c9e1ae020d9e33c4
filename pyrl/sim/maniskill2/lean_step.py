"""A ManiSkill2 step with less Python: the same calls into PhysX, and the same numbers.

Each shortcut stands in for one of ManiSkill2's own methods, and only where that is the one that would run. A
task, robot or controller that overrides it keeps its own.
"""

import math
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from pyrl.sim.maniskill2.simulator import agents, base_controller, controllers, panda, sapien, sapien_env
from pyrl.spaces import Array

_BaseEnv = sapien_env.BaseEnv
# ManiSkill2 gives a shorter vector no direction.
_NEGLIGIBLE = 1e-6


class LeanStep(_BaseEnv):  # type: ignore[misc, valid-type]
    def reconfigure(self) -> None:
        super().reconfigure()
        # None of these holds its owner: a cycle would keep the physics scene alive after its env drops it.
        agent = self.agent
        if _runs(getattr(agent, "check_grasp", None), panda.Panda.check_grasp):
            agent.check_grasp = partial(_check_grasp, agent.scene, agent.finger1_link, agent.finger2_link)
        for combined in agent.controllers.values():
            for controller in getattr(combined, "controllers", {}).values():
                _shorten_scaling(controller)

    def get_obs(self) -> Any:
        if self._obs_mode != "state" or not _runs(super().get_obs, _BaseEnv.get_obs):
            return super().get_obs()
        state = self._get_obs_state_dict()
        parts = list(_leaves(state))
        if parts and all(type(part) is np.ndarray and part.ndim == 1 and len(part) for part in parts):
            return np.concatenate(parts)
        return sapien_env.flatten_state_dict(state)

    def step_action(self, action: Any) -> None:
        agent = self.agent
        if isinstance(action, dict) or action is None or not self._has_plain_substeps():
            super().step_action(action)
            return
        agent.set_action(action)
        self._before_control_step()
        passive_force, set_force = agent.robot.compute_passive_force, agent.robot.set_qf
        step, count = self._scene.step, self._sim_steps_per_control
        for _ in range(count):
            set_force(passive_force(True, True, False))
            step()

    def _has_plain_substeps(self) -> bool:
        """Whether all that happens between sub-steps is that gravity and Coriolis forces are balanced."""
        controller = self.agent.controller
        return (
            _runs(self._after_simulation_step, _BaseEnv._after_simulation_step)
            and _runs(self.agent.before_simulation_step, agents.BaseAgent.before_simulation_step)
            and _runs(
                controller.before_simulation_step, base_controller.DictController.before_simulation_step
            )
            and controller.balance_passive_force
            and all(map(_idles_between_substeps, controller.controllers.values()))
        )


def _runs(method: Any, function: Any) -> bool:
    """Whether `method` is ManiSkill2's `function`, which a user may have replaced in its class too."""
    is_stock = getattr(function, "__globals__", {}).get("__name__", "").startswith("mani_skill2.")
    return is_stock and getattr(method, "__func__", None) is function


def _idles_between_substeps(controller: Any) -> bool:
    method = controller.before_simulation_step
    if _runs(method, controllers.PDJointPosController.before_simulation_step):
        # It also counts sub-steps, but reads the count only to interpolate.
        return not controller.config.interpolate
    return _runs(method, base_controller.BaseController.before_simulation_step) or _runs(
        method, controllers.PassiveController.before_simulation_step
    )


def _leaves(state: dict[str, Any]) -> Iterator[Any]:
    for value in state.values():
        if isinstance(value, dict):
            yield from _leaves(value)
        else:
            yield value


def _check_grasp(
    scene: Any, left: Any, right: Any, actor: Any, min_impulse: float = 1e-6, max_angle: float = 85
) -> bool:
    """Whether `actor` pushes both fingers open, within `max_angle` degrees."""
    if not isinstance(actor, sapien.ActorBase):
        raise TypeError(f"check_grasp takes an actor or a link, not {type(actor).__name__}.")
    touching = []
    for contact in scene.get_contacts():
        first, second = contact.actor0, contact.actor1
        if first is actor or second is actor:
            # An impulse acts on the first of the two.
            touching.append((second, -1, contact) if first is actor else (first, 1, contact))
    for finger, side in ((left, 1), (right, -1)):
        x = y = z = 0.0
        for other, sign, contact in touching:
            for point in contact.points if other is finger else ():
                dx, dy, dz = point.impulse.tolist()
                x, y, z = x + sign * dx, y + sign * dy, z + sign * dz
        size = math.hypot(x, y, z)
        if size < min_impulse:
            return False
        a, b, c = finger.pose.to_transformation_matrix()[:3, 1].tolist()
        cosine = side * (a * x + b * y + c * z) / size if size >= _NEGLIGIBLE else 0.0
        if not math.degrees(math.acos(min(max(cosine, -1), 1))) <= max_angle:
            return False
    return True


def _shorten_scaling(controller: Any) -> None:
    """`np.clip`, `np.hstack` and `np.linalg.norm` cost several times their work on so few numbers."""
    method = controller._clip_and_scale_action
    if _runs(method, base_controller.BaseController._clip_and_scale_action):
        controller._clip_and_scale_action = partial(_scale, weakref.proxy(controller))
    elif _runs(method, controllers.PDEEPoseController._clip_and_scale_action):
        controller._clip_and_scale_action = partial(_scale_pose, weakref.proxy(controller))


def _scale(controller: Any, action: Array, part: slice = slice(None)) -> Array:
    low, high = controller._action_space.low[part], controller._action_space.high[part]
    return 0.5 * (high + low) + 0.5 * (high - low) * np.minimum(np.maximum(action[part], -1), 1)


def _scale_pose(controller: Any, action: Array) -> Array:
    """The turn is clipped by its length."""
    turn = action[3:]
    length = np.sqrt(turn.dot(turn))
    turn = (turn / length if length > 1 else turn) * controller.config.rot_bound
    return np.concatenate([_scale(controller, action, slice(3)), turn])
