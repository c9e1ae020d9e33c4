"""Records PickCube in `pd_joint_pos` with ManiSkill2's own env and recorder: `python -m ... FOLDER NUM`.

The motion resembles that of the official set: smooth joint paths between waypoints, with a turned wrist.
It runs in a process of its own, because the recorder imports the soft-body tasks.
"""

import sys

import numpy as np
from gymnasium.envs.registration import EnvSpec

from pyrl.sim.maniskill2.patches import make_without_vulkan
from pyrl.sim.maniskill2.simulator import registration, sapien

OPTIONS = {"obs_mode": "none", "control_mode": "pd_joint_pos"}
OPEN, CLOSED = 1.0, -1.0


def planned_actions(task):
    kinematics = task.agent.controllers["pd_ee_delta_pose"].controllers["arm"]
    cube = task.obj.pose
    heading = (2 * np.arctan2(cube.q[3], cube.q[0]) + np.pi / 4) % (np.pi / 2) - np.pi / 4
    down = [0, np.cos(heading / 2), np.sin(heading / 2), 0]
    target = kinematics.qpos
    for place, grip, steps in (
        (cube.p + [0, 0, 0.05], OPEN, 20),
        (cube.p, OPEN, 12),
        (cube.p, CLOSED, 6),
        (task.goal_pos, CLOSED, 30),
        (task.goal_pos, CLOSED, 8),
    ):
        start, reachable = (
            target,
            kinematics.compute_ik(task.agent.robot.pose.inv() * sapien.Pose(place, down)),
        )
        target = start if reachable is None else reachable
        for share in (1 - np.cos(np.linspace(0, np.pi, steps + 1)[1:])) / 2:
            yield np.append(start + share * (target - start), grip).astype(np.float32)


def record(folder, num):
    from mani_skill2.utils.wrappers.record import RecordEpisode

    task = make_without_vulkan(registration.REGISTERED_ENVS["PickCube-v0"].cls, OPTIONS)
    task.spec = EnvSpec("PickCube-v0", max_episode_steps=200, kwargs=OPTIONS)
    env = RecordEpisode(task, folder, trajectory_name="trajectory", save_video=False)
    for seed in range(num):
        env.reset(seed=seed)
        for action in planned_actions(task):
            env.step(action)
    env.close()


if __name__ == "__main__":
    record(sys.argv[1], int(sys.argv[2]))
