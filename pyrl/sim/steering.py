"""Steers an arm through recorded joint targets, in either version of ManiSkill."""

from collections.abc import Callable, Iterator

import numpy as np

from pyrl.spaces import Array

# A target beyond one step's reach gets a further step, as in ManiSkill's replay tool.
_STEPS_A_TARGET = 2


def steer_through(
    targets: Array, toward_joints: Callable[[Array], tuple[Array, bool]], joints: int
) -> Iterator[Array]:
    """A target is the arm's `joints` positions, then the gripper's action if there is one.

    `toward_joints` also says whether one step will reach.
    """
    for target in targets:
        for _ in range(_STEPS_A_TARGET):
            action, within_reach = toward_joints(target[:joints])
            yield np.append(action, target[joints:])
            if within_reach:
                break
