"""What a scripted expert is, and how a task's expert is found."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from pyrl.config.openmmlab import Registry
from pyrl.errors import InputError
from pyrl.registry import EXPERTS, entries
from pyrl.sim.env import Env
from pyrl.sim.make import backends
from pyrl.spaces import Array, Obs


class Expert(ABC):
    """Register a subclass with `@EXPERTS.register_module(name=TASK)`. One is made after each reset."""

    # The defaults of `record`'s keys.
    noise: ClassVar[float] = 0.0
    hold_steps: ClassVar[int] = 0

    def __init__(self, env: Env) -> None:
        self.env = env
        self.native = env.native

    @abstractmethod
    def act(self, obs: Obs) -> Array:
        """The action for the present state, in the env's controller."""

    def disturb(self, action: Array, noise: float, rng: np.random.Generator) -> Array:
        """The action to execute in place of `action`, so that recordings also show recoveries."""
        spec = self.env.spec
        if spec.num_choices is not None:
            return np.asarray(rng.integers(spec.num_choices)) if rng.random() < noise else action
        return np.clip(action + rng.normal(0, noise * self.noise_scale()), spec.action_low, spec.action_high)

    def noise_scale(self) -> Array:
        """What a noise of 1 means for each entry of the action: half its range, or 1 if it has none."""
        half_range = np.subtract(self.env.spec.action_high, self.env.spec.action_low) / 2
        return np.where(np.isfinite(half_range), half_range, 1.0)


def find_expert(task: str) -> type[Expert]:
    return registered_for(task, EXPERTS, Expert, "scripted expert")


def registered_for(task: str, registry: Registry, base: type, kind: str) -> Any:
    """The class that is registered for a task or, failing that, for the nearest task that it subclasses."""
    known = entries(registry)
    name = task if task in known else _nearest_parent(task, known)
    if name is None:
        raise InputError(
            f"No {kind} is registered for env_cfg.env_name {task!r}; there is one for "
            f"{', '.join(sorted(known))}. Name a file of demonstrations in buffer_filenames, or register "
            f"a {kind} of your own through custom_imports."
        )
    if not (isinstance(found := known[name], type) and issubclass(found, base)):
        raise InputError(f"The {kind} registered for {name} must subclass {base.__module__}.{base.__name__}.")
    return found


def _nearest_parent(task: str, names: Iterable[str]) -> str | None:
    by_class = {_class_of(name): name for name in names}
    return next(
        (by_class[part] for part in getattr(_class_of(task), "__mro__", ()) if part in by_class), None
    )


def _class_of(task: str) -> Any:
    return next(filter(None, (backend.task_class(task) for backend in backends())), None)
