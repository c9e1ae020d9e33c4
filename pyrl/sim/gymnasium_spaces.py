"""Translates between Gymnasium's spaces and pyrl's observations and actions, for envs and data sets alike."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial, reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from pyrl.errors import InputError
from pyrl.spaces import CRITIC_STATE, STATE, Array, EnvSpec, Obs, describe_obs, name_columns

# A policy has an output for every combination of several discrete actions.
MAX_COMBINATIONS = 4096
_MAX_IMAGE_CHANNELS = 4
# A smaller matrix of bytes is more likely a board or a cloud's colours than a grey picture.
_SMALLEST_GREY_SIDE = 32
# Envs also write "no bound" as the largest float.
_LARGEST_BOUND = 1e30
# Networks and losses read these by name.
_OWN_ENTRIES = ("depth", "seg", "segs", "visual_state", CRITIC_STATE)
# What the env's own `state` is called once other entries have joined it under that name.
JOINED_STATE = "env_state"
_DISCRETE = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

# The keys and indices that lead to a leaf.
Place = tuple[str | int, ...]


class ObservationConverter:
    """`ObservationConverter(env.observation_space)(obs)` is one observation as a policy takes it."""

    def __init__(self, space: Space[Any]) -> None:
        leaves = dict(_leaves(space))
        if not leaves:
            raise InputError(f"The observation space {space} is empty. A policy needs something to see.")
        images = {
            place for place, leaf in leaves.items() if _is_image(leaf) and _name(place) not in _OWN_ENTRIES
        }
        stackable = len({_as_image(leaves[place].low).shape[1:] for place in images}) == 1
        # Beside its images or its cloud, a visual network reads `state` and nothing else.
        visual = bool(images) or len(getattr(leaves.get(("xyz",)), "shape", None) or ()) == 2
        self._parts: dict[str, list[tuple[Place, Callable[[Any], Array]]]] = defaultdict(list)
        for place, leaf in leaves.items():
            name, convert = _name(place), _vector_maker(place, leaf)
            # The members of a Tuple have no names, and share one vector.
            holder = _name(place[: next((i for i, key in enumerate(place) if isinstance(key, int)), None)])
            if place in images:
                name, convert = "rgb" if stackable else name, _as_image
            elif name == "depth" and _is_picture_shaped(leaf):
                convert = partial(_as_image, dtype=np.float32)
            elif (
                isinstance(leaf, spaces.Box)
                and len(leaf.shape) > 1
                and name == holder
                and name not in ("", STATE)
            ):
                convert = partial(np.asarray, dtype=np.uint8 if leaf.dtype == np.uint8 else np.float32)
            else:
                name = holder if holder in _OWN_ENTRIES or (holder and not visual) else STATE
            self._parts[name].append((place, convert))

    def __call__(self, obs: Any) -> Obs:
        return {
            name: _joined([convert(reduce(getitem, place, obs)) for place, convert in parts])
            for name, parts in self._parts.items()
        }

    def state_names(self, obs: Any) -> dict[str, tuple[int, int]]:
        """The columns that each named entry of the env's observation takes in `state`."""
        parts = self._parts.get(STATE, [])
        named = name_columns({_name(place): convert(reduce(getitem, place, obs)) for place, convert in parts})
        if named.keys() <= {"", STATE}:
            return {}
        return {JOINED_STATE if name == STATE else name: span for name, span in named.items()}


class ActionConverter:
    """Boxes become one vector. Discrete spaces become one choice, counted from 0."""

    def __init__(self, space: Space[Any]) -> None:
        self._space = space
        self._leaves = dict(_leaves(space))
        leaves = list(self._leaves.values())
        self.num_choices: int | None = None
        if leaves and all(isinstance(leaf, _DISCRETE) for leaf in leaves):
            self._low, self._counts = np.concatenate([_first_and_count(leaf) for leaf in leaves], axis=1)
            self.num_choices = math.prod(self._counts.tolist())
            if len(self._counts) > 1 and self.num_choices > MAX_COMBINATIONS:
                raise InputError(
                    f"The action space {space} has {self.num_choices:,} combinations, and the limit is "
                    f"{MAX_COMBINATIONS:,}. Offer fewer, or a Box, with a wrapper in env_cfg.extra_wrappers."
                )
        elif leaves and all(isinstance(leaf, spaces.Box) for leaf in leaves):
            self._low = np.concatenate([leaf.low.ravel() for leaf in leaves]).astype(np.float64)
            self._high = np.concatenate([leaf.high.ravel() for leaf in leaves]).astype(np.float64)
        else:
            raise InputError(
                f"The action space is {space}, but its parts must be all Box, or all Discrete, MultiDiscrete "
                "or MultiBinary. Convert it with a wrapper in env_cfg.extra_wrappers."
            )
        ends = np.cumsum([math.prod(leaf.shape) for leaf in leaves]).tolist()
        self._spans = dict(zip(self._leaves, map(slice, [0, *ends], ends), strict=True))

    def describe(self, obs: Obs, horizon: int | None, identity: dict[str, Any]) -> EnvSpec:
        """The spec of an env with these actions, which gave the observation `obs`."""
        if self.num_choices is not None:
            return EnvSpec(describe_obs(obs), (), (), self.num_choices, horizon, identity)
        low = np.where(self._low <= -_LARGEST_BOUND, -np.inf, self._low)
        high = np.where(self._high >= _LARGEST_BOUND, np.inf, self._high)
        return EnvSpec(describe_obs(obs), tuple(low.tolist()), tuple(high.tolist()), None, horizon, identity)

    def to_native(self, action: Array) -> Any:
        """A policy's action as a member of the env's space."""
        if self.num_choices is None:
            # Even a clipped float32 can lie just outside a bound that is float64.
            numbers = np.minimum(np.maximum(np.ravel(action), self._low), self._high)
        else:
            numbers = self._low + np.unravel_index(int(action), self._counts)
        return self._assemble(self._space, (), numbers)

    def from_native(self, action: Any) -> Array:
        """The other way. Raises a ValueError for a discrete action that the space does not hold."""
        numbers = np.concatenate([np.ravel(reduce(getitem, place, action)) for place in self._leaves])
        if self.num_choices is None:
            return numbers.astype(np.float32)
        offsets = numbers - self._low
        if ((offsets < 0) | (offsets >= self._counts) | (offsets % 1 != 0)).any():
            raise ValueError(f"the action {action} is outside {self._space}")
        return np.asarray(np.ravel_multi_index(tuple(offsets.astype(np.int64)), self._counts), np.int64)

    def _assemble(self, space: Any, place: Place, numbers: Array) -> Any:
        span = self._spans.get(place)
        if span is None:
            if isinstance(space, spaces.Dict):
                return {
                    key: self._assemble(part, (*place, key), numbers) for key, part in space.spaces.items()
                }
            return tuple(self._assemble(part, (*place, i), numbers) for i, part in enumerate(space.spaces))
        if isinstance(space, spaces.Discrete):
            return int(numbers[span.start])
        own = numbers[span] if space.dtype.kind == "f" else np.rint(numbers[span])
        return own.astype(space.dtype).reshape(space.shape)


def _leaves(space: Space[Any], place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Keys are sorted, since a space that was saved and loaded may hold them in another order."""
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces, key=str):
            yield from _leaves(space[key], (*place, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from _leaves(part, (*place, index))
    else:
        yield place, space


def _name(place: Place) -> str:
    return "/".join(map(str, place))


def _is_picture_shaped(leaf: Any) -> bool:
    if not isinstance(leaf, spaces.Box):
        return False
    shape = leaf.shape
    if len(shape) == 2:
        return min(shape) >= _SMALLEST_GREY_SIDE
    return len(shape) == 3 or (len(shape) == 4 and shape[3] <= _MAX_IMAGE_CHANNELS)


def _is_image(leaf: Any) -> bool:
    return _is_picture_shaped(leaf) and leaf.dtype == np.uint8


def _as_image(value: Any, dtype: Any = np.uint8) -> Array:
    """Channels first; the frames of a stack become further channels."""
    image = np.asarray(value, dtype)
    if image.ndim > 2 and image.shape[-1] <= _MAX_IMAGE_CHANNELS:
        image = np.moveaxis(image, -1, -3)
    return image.reshape(-1, *image.shape[-2:])


def _vector_maker(place: Place, leaf: Any) -> Callable[[Any], Array]:
    if isinstance(leaf, spaces.Box):
        return lambda value: np.asarray(value, np.float32).ravel()
    if isinstance(leaf, _DISCRETE):
        return lambda value: np.asarray(spaces.flatten(leaf, value), np.float32)
    raise InputError(
        f"The observation{f' entry {_name(place)!r}' if place else ''} is a {type(leaf).__name__}, which is "
        "not a fixed set of numbers. Drop or convert it with a wrapper in env_cfg.extra_wrappers, such as "
        "FilterObservation."
    )


def _joined(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _first_and_count(leaf: Any) -> Array:
    """(2, numbers in the leaf): the lowest value of each, and how many values it takes."""
    counts = leaf.n if isinstance(leaf, spaces.Discrete) else getattr(leaf, "nvec", 2)
    rows = [np.broadcast_to(row, leaf.shape).ravel() for row in (getattr(leaf, "start", 0), counts)]
    return np.array(rows, np.int64)
