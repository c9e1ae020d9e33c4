"""Motion-planned demonstrations, like ManiSkill2's official ones. A task's planner only lists its poses.

mplib joins each pose to the last by a screw motion that starts and ends at rest. It avoids no obstacle.
"""

import importlib.util
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pyrl.errors import InputError
from pyrl.registry import PLANNERS
from pyrl.sim.env import Env
from pyrl.sim.experts.base import registered_for
from pyrl.sim.experts.panda import CLOSED, OPEN
from pyrl.sim.maniskill2.backend import ManiSkill2Backend
from pyrl.spaces import Array

CONTROL_MODE = "pd_joint_pos"

# In rad/s and rad/s². With this, episodes are as long as the official ones.
_JOINT_LIMIT = 0.65
# mplib walks a path in steps of the joints, and its error at the end grows with their size. Short paths
# are those that have to be exact.
_JOINT_STEP_RADIANS, _FINE_JOINT_STEP_RADIANS, _SHORT_PATH_METRES = 0.02, 0.005, 0.15
# mplib drops a turn below 0.32°, but keeps the shift of several millimetres that it would have caused.
_SMALLEST_TURN_RADIANS = np.radians(0.35)
_SHORTEST_MOVE_METRES = 2e-4
_LARGEST_SAG_METRES = 0.005
_GRIP_STEPS = 10


class Waypoint(NamedTuple):
    """Move the hand to `hand`, a sapien.Pose in the world, then wait. With None, the hand stays."""

    hand: Any
    grip: float
    wait: int = 0


class PlanningError(Exception):
    """No screw motion reaches a waypoint within the joint limits."""


class Planner(ABC):
    """Register a subclass with `@PLANNERS.register_module(name=TASK)`. One is made after each reset."""

    def __init__(self, env: Env) -> None:
        self.native = env.native
        robots = type(self.native.agent).__mro__ if isinstance(env.backend, ManiSkill2Backend) else ()
        if "Panda" not in (robot.__name__ for robot in robots):
            raise InputError(
                f"The motion planner needs a ManiSkill2 task with the Panda's gripper, which "
                f"{env.settings.env_name} does not have with this env_cfg. Name a file in buffer_filenames."
            )
        self._robot = robot = self.native.agent.robot
        links, joints = robot.get_links(), robot.get_active_joints()
        self._mplib = _mplib_planner(
            self.native.agent.urdf_path,
            self.native.tcp.name,
            *(tuple(part.name for part in parts) for parts in (links, joints)),
        )

    @abstractmethod
    def waypoints(self) -> Iterator[Waypoint]:
        """Each waypoint is reached before the next is asked for, so poses can be measured on the way."""

    def pose(self, x: float = 0.0, y: float = 0.0, z: float = 0.0, yaw: float = 0.0) -> Any:
        """A sapien.Pose. To the left of another it acts in the world, and to the right in its frame."""
        return type(self._robot.pose)([x, y, z], [np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)])

    def pick(self, pose: Any, axes: str = "xy", lean: float = 0.0) -> Iterator[Waypoint]:
        """Grasp at `pose` from above, closing along whichever of its `axes` needs the least turn.

        `lean`, in radians, tips the fingers towards the pose's x axis, which keeps the wrist behind it.
        """
        frame, hand = (each.to_transformation_matrix() for each in (pose, self.native.tcp.pose))
        approach = np.sin(lean) * frame[:3, 0] - [0, 0, np.cos(lean)]
        approach /= np.linalg.norm(approach)
        choices = [sign * frame[:3, "xyz".index(axis)] for axis in axes for sign in (1, -1)]
        closing = max(choices, key=lambda direction: direction @ hand[:3, 1])
        closing = closing - (closing @ approach) * approach
        grasp = self.native.agent.build_grasp_pose(approach, closing / np.linalg.norm(closing), pose.p)
        yield Waypoint(grasp * self.pose(z=-0.05), OPEN)
        yield Waypoint(grasp, OPEN)
        yield Waypoint(None, CLOSED, _GRIP_STEPS)

    def carry(self, held: Any, goal: Any, wait: int = 0) -> Waypoint:
        """Bring the actor `held` to the pose `goal`, however it lies in the hand by now."""
        return Waypoint(goal * held.pose.inv() * self.native.tcp.pose, CLOSED, wait)

    def release(self) -> Waypoint:
        return Waypoint(None, OPEN, _GRIP_STEPS)

    def actions(self) -> Iterator[Array]:
        """Actions of `CONTROL_MODE`. Each must be executed before the next is asked for."""
        # Paths begin at the last targets: the measured joints lag behind, and sag under a load.
        targets = self._robot.get_qpos()[self._mplib.move_group_joint_indices].astype(np.float64)
        sag = np.zeros(3)
        for waypoint in self.waypoints():
            if not isinstance(waypoint, Waypoint):
                raise InputError(
                    f"{type(self).__name__}.waypoints gave {waypoint!r:.100}, but must give a Waypoint. "
                    "Use `yield from` for pick, and `yield` for the others."
                )
            if waypoint.hand is not None:
                path = self._path(targets, self.pose(*sag) * waypoint.hand)
                yield from (np.append(joints, waypoint.grip) for joints in path)
                targets = path[-1] if len(path) else targets
            yield from [np.append(targets, waypoint.grip)] * waypoint.wait
            if waypoint.wait:
                # The controller holds up the arm but not its load, and a peg sags by its whole clearance.
                wanted = self._robot.pose * self.pose(*self._hand_at(targets).p)
                sag = np.clip(wanted.p - self.native.tcp.pose.p, -_LARGEST_SAG_METRES, _LARGEST_SAG_METRES)

    def _hand_at(self, joints: Array) -> Any:
        """In the frame of the robot's base."""
        self._mplib.pinocchio_model.compute_forward_kinematics(self._mplib.pad_move_group_qpos(joints))
        return self._mplib.pinocchio_model.get_link_pose(self._mplib.move_group_link_id)

    def _path(self, start: Array, hand: Any) -> Array:
        import mplib

        now, goal = self._hand_at(start), self._robot.pose.inv() * hand
        cosine = abs(now.q @ goal.q) / np.linalg.norm(goal.q.astype(np.float64))
        turns = 2 * np.arccos(min(1.0, cosine)) >= _SMALLEST_TURN_RADIANS
        distance = np.linalg.norm(goal.p - now.p)
        if not turns and distance < _SHORTEST_MOVE_METRES:
            return np.empty((0, len(start)))
        size = _FINE_JOINT_STEP_RADIANS if distance < _SHORT_PATH_METRES else _JOINT_STEP_RADIANS
        # It gives up where the last step happens to be very short, so other sizes are tried.
        for step in (size, 1.13 * size, 1.31 * size):
            plan = self._mplib.plan_screw(
                mplib.Pose(goal.p, goal.q if turns else now.q),
                start,
                qpos_step=step,
                time_step=self.native.control_timestep,
                wrt_world=False,
            )
            if plan["status"] == "Success":
                return plan["position"]
        raise PlanningError(plan["status"])


def find_planner(task: str) -> type[Planner]:
    planner = registered_for(task, PLANNERS, Planner, "motion planner")
    if importlib.util.find_spec("mplib") is None:
        raise InputError(
            "The motion planner needs mplib, which is not installed. Run `make setup` and use .venv, or "
            "install pyrl with its planner extra."
        )
    return planner


@cache
def _mplib_planner(urdf: str, hand: str, links: tuple[str, ...], joints: tuple[str, ...]) -> Any:
    import mplib
    from mani_skill2 import format_path

    urdf = format_path(urdf)
    limits = np.full(sum("finger" not in name for name in joints), _JOINT_LIMIT)
    # mplib may write beside the URDF, so it is shown a folder of links.
    with tempfile.TemporaryDirectory(prefix="pyrl-planner-") as folder:
        for entry in Path(urdf).absolute().parent.iterdir():
            Path(folder, entry.name).symlink_to(entry)
        linked = Path(folder, Path(urdf).name)
        return mplib.Planner(
            linked,
            hand,
            srdf=srdf if (srdf := linked.with_suffix(".srdf")).exists() else None,
            user_link_names=links,
            user_joint_names=joints,
            joint_vel_limits=limits,
            joint_acc_limits=limits,
        )
