"""Steers along a route by feedback, so that each action is a label that a policy without memory can learn.

Speed, tolerances and noise all shrink with the clearance, which is what slows it down near contact.
"""

from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from pyrl.sim.poses import invert
from pyrl.sim.retracing.route import METRES_A_RADIAN, Stretch, angle, moved, offset
from pyrl.sim.retracing.scene import Scene
from pyrl.spaces import Array

# The arm covers about 40% of the way to its target in a step, so aiming beyond it saves time.
_GAIN = 1.5
# Each is a polynomial in the clearance, in metres: how far ahead it aims, how far off the path it still
# advances, and how near a keyframe it turns to the next.
_STRIDE = Polynomial([0.007, 0.3, 11])
_LANE = Polynomial([0.0015, 0.03, 5])
_REACHED = Polynomial([0.002, 0.1, 3])
# An open hand has this much play around what it reaches for.
_FINGER_PLAY_METRES = 0.02
_MOST_REACHED_METRES = 0.03
_GRIP_TOLERANCE_METRES = 0.006
# Noise is full from this far off, and never fades out while the hand is empty.
_FULL_NOISE_METRES = 0.1
_LEAST_NOISE = 0.15
_STILL_FINGERS_METRES_A_SECOND = 0.03
_MOST_GRIP_STEPS = 8
_DROPPED_METRES = 0.05
# It gives up after so many steps without a millimetre of progress.
_PATIENCE_STEPS = 25
_STEPS_A_RETRY = 7
_TOUCHING_METRES = 0.001
# The deviations of a misjudged landmark's position and heading. They are about those of a visual policy.
_MISJUDGED_METRES, _MISJUDGED_RADIANS = 0.004, 0.09
# The mistake is noticed at a random clearance of up to this.
_NOTICED_METRES = 0.012


class Command(NamedTuple):
    action: Array
    # From 0 to 1: how much of the noise there is room for.
    room: float
    # What to execute in place of `action`, while the landmark is misjudged.
    mistaken: Array | None = None


class Mistake(NamedTuple):
    """An offset of the landmark, which the hand believes in until its clearance falls to `noticed_at`.

    Noise on the actions fades near contact, so it never shows a held object that arrives askew.
    """

    offset: Array
    noticed_at: float

    @classmethod
    def random(cls, rng: np.random.Generator) -> "Mistake":
        # Things stand on a table, so their tilt is not in doubt.
        deviations = [*[_MISJUDGED_METRES] * 3, 0, 0, _MISJUDGED_RADIANS * METRES_A_RADIAN]
        return cls(rng.normal(0, deviations), rng.uniform(_TOUCHING_METRES, _NOTICED_METRES))


def retrace(scene: Scene, route: Sequence[Stretch], mistake: Mistake | None = None) -> Iterator[Command]:
    """Each command must be executed before the next is asked for. They end only when it is stuck."""
    for number, stretch in enumerate(route):
        # A recording may begin with the open hand around its object.
        if number or stretch.held is not None:
            yield from _change_grip(scene, stretch.grip)
        arrived = yield from _Follower(scene, stretch, mistake).follow(stays_at_end=number == len(route) - 1)
        if not arrived:
            return


def _change_grip(scene: Scene, grip: float) -> Iterator[Command]:
    for _ in range(_MOST_GRIP_STEPS):
        yield Command(np.append(scene.toward(scene.hand, _GAIN), grip), 0.0)
        if scene.finger_speed < _STILL_FINGERS_METRES_A_SECOND:
            return


class _Follower:
    """One stretch. While an object is held, that is steered and not the hand, however it has slipped."""

    def __init__(self, scene: Scene, stretch: Stretch, mistake: Mistake | None) -> None:
        self._scene, self._stretch = scene, stretch
        meets_a_solid = stretch.size is not None and stretch.landmark_stays
        self._mistake = mistake if stretch.held is not None and meets_a_solid else None
        self._held = None if stretch.held is None else scene.landmarks[stretch.held]
        self._twin = np.eye(4)
        if (held := self._held) is not None:
            # A cube that was grasped a quarter turn further round is as good as the recorded one.
            recorded = scene.hand @ stretch.in_hand
            self._twin = min(held.symmetries(), key=lambda turn: angle(held.pose() @ turn, recorded))
        self._start = self._steered()
        self._placement = min(
            stretch.placements(scene),
            key=lambda turn: angle(stretch.carried_over(scene, self._start, turn)[-1], self._start),
        )

    def follow(self, stays_at_end: bool) -> Generator[Command, None, bool]:
        """Returns whether it has reached the last keyframe."""
        scene, stretch = self._scene, self._stretch
        keyframes = stretch.carried_over(scene, self._start, self._placement)
        key, nearest, waited = 1, np.inf, 0
        while waited < _PATIENCE_STEPS and not self._has_dropped():
            now, clearance = self._steered(), min(scene.clearance(stretch.held), 1.0)
            clearance += _FINGER_PLAY_METRES * (self._held is None)
            believed = keyframes if self._mistake is None else self._misjudged(keyframes, self._mistake)
            distance, is_last = float(np.linalg.norm(offset(now, believed[key]))), key == len(keyframes) - 1
            if self._mistake and min(clearance, distance if is_last else 1) < self._mistake.noticed_at:
                self._mistake, nearest = None, np.inf
                continue
            if not is_last and distance < min(_REACHED(clearance), _MOST_REACHED_METRES):
                key, nearest, waited = key + 1, np.inf, 0
                continue
            if is_last and not (stays_at_end or self._mistake) and distance < _GRIP_TOLERANCE_METRES:
                return True
            nearest, waited = (distance, 0) if distance < nearest - 1e-3 else (nearest, waited + 1)
            room = _LEAST_NOISE + distance / _FULL_NOISE_METRES
            if self._held is not None:
                room = min(room, (clearance / _FULL_NOISE_METRES) ** 1.5)
            # Friction holds what is pressed against an edge, so it backs off before it lines up again.
            is_jammed = waited % _STEPS_A_RETRY >= _STEPS_A_RETRY - 2 and clearance < _TOUCHING_METRES
            aim = _aim(now, keyframes[key - 1], keyframes[key], clearance, backs_off=is_jammed)
            command = Command(self._action(now, aim), min(1.0, room))
            if self._mistake:
                aim = _aim(now, believed[key - 1], believed[key], clearance, backs_off=False)
                command = command._replace(mistaken=self._action(now, aim))
            yield command
            if stretch.landmark_stays:
                # Noise may have nudged it.
                keyframes = stretch.carried_over(scene, self._start, self._placement)
        return False

    def _misjudged(self, keyframes: Array, mistake: Mistake) -> Array:
        """Each keyframe is off by as much as it goes with the landmark."""
        pose = self._scene.landmarks[str(self._stretch.landmark)].pose()
        errors = np.array([moved(pose, share * mistake.offset) for share in self._stretch.blend])
        return errors @ invert(pose) @ keyframes

    def _steered(self) -> Array:
        return self._scene.hand if self._held is None else self._held.pose() @ self._twin

    def _has_dropped(self) -> bool:
        in_hand = invert(self._scene.hand) @ self._steered()
        return bool(np.linalg.norm((in_hand - self._stretch.in_hand)[:3, 3]) > _DROPPED_METRES)

    def _action(self, now: Array, aim: Array) -> Array:
        hand = aim @ invert(now) @ self._scene.hand
        return np.append(self._scene.toward(hand, _GAIN, self._stretch.held), self._stretch.grip)


def _aim(now: Array, behind: Array, ahead: Array, clearance: float, backs_off: bool) -> Array:
    """A pose further along the line between two keyframes. Off the line, it goes back there first."""
    line, here = offset(behind, ahead), offset(now, ahead)
    length = max(float(np.linalg.norm(line)), 1e-9)
    left = max(0.0, here @ line / length)
    astray = np.linalg.norm(here - left * line / length)
    stride = _STRIDE(clearance) * (-0.5 if backs_off else max(0.4, 1 - astray / _LANE(clearance)))
    return moved(ahead, line * np.clip((left - stride) / length, 0, 1))
