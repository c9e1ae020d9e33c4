"""An observation wrapper that restates PegInsertionSide's poses relative to one another."""

from typing import Any

import gymnasium as gym
import numpy as np

from pyrl.errors import InputError
from pyrl.registry import WRAPPERS
from pyrl.sim.poses import invert, pose_to_matrix
from pyrl.spaces import Array

_STATE_SIZE = 50
_HAND, _PEG, _HALF_LENGTH, _HOLE = slice(25, 32), slice(32, 39), 39, slice(42, 49)
# Metres, or radians for directions, at which the two squashed copies of each offset begin to level off.
_SCALES = (0.04, 0.004)


@WRAPPERS.register_module()
class PegOffsets(gym.ObservationWrapper[Any, Any, Any]):
    """Adds nothing that the state does not determine.

    The hole leaves 3 mm of play in a scene 70 cm wide, and a network finds so small a difference
    between two world poses only from a great deal of data.
    """

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        if env.observation_space.shape != (_STATE_SIZE,):
            raise InputError(
                f"PegOffsets needs the {_STATE_SIZE} numbers of PegInsertionSide-v0's state. "
                "Set env_cfg.obs_mode to 'state', or take it out of env_cfg.extra_wrappers."
            )
        size = len(self.observation(np.ones(_STATE_SIZE, np.float32)))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float32)

    def observation(self, observation: Array) -> Array:
        offsets = peg_offsets(observation)
        squashed = [np.tanh(offsets / scale) for scale in _SCALES]
        return np.concatenate([observation, offsets, *squashed], dtype=np.float32)


def peg_offsets(state: Array) -> Array:
    """Seven vectors. Those in the hand's frame are in the frame of the end-effector controllers' actions."""
    hand, peg, hole = (pose_to_matrix(state[part]) for part in (_HAND, _PEG, _HOLE))
    peg_in_hand, hole_in_hand, peg_in_hole = invert(hand) @ peg, invert(hand) @ hole, invert(hole) @ peg
    head, entrance = np.array([state[_HALF_LENGTH], 0, 0, 1]), np.array([-state[_HALF_LENGTH], 0, 0, 1])
    turn = hole_in_hand[:3, :3] @ peg_in_hand[:3, :3].T
    return np.concatenate(
        [
            peg_in_hand[:3, 3],
            peg_in_hand[:3, 0],
            # The vertical, as the hand sees it.
            hand[2, :3],
            (hole_in_hand @ entrance - peg_in_hand @ head)[:3],
            # The axis times the sine of the turn that would line the peg up with the hole.
            (turn - turn.T)[[2, 0, 1], [1, 2, 0]] / 2,
            (peg_in_hole @ head - entrance)[:3],
            peg_in_hole[:3, 3],
        ]
    )
