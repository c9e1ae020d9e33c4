"""What the arm controllers of both versions have in common."""

import numpy as np

from pyrl.spaces import Array

POSE_MODES = ("pd_ee_delta_pose", "pd_ee_delta_pos", "pd_ee_target_delta_pose", "pd_ee_target_delta_pos")
# The most that the end-effector controllers move and turn their target in a step.
STEP_METRES = 0.1
STEP_RADIANS = 0.1


def shortened(vector: Array, limit: float, norm: float = 2) -> Array:
    """Scaled, not clipped, so that the direction stays."""
    return vector / max(1.0, float(np.linalg.norm(vector, norm)) / limit)
