"""The hook interface, through which loggers, early stopping and curricula follow a training run."""

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pyrl.config.schema import Cfg, check_arguments, check_methods, check_restores, check_value
from pyrl.engine.metrics import Row
from pyrl.errors import InputError, Problems, RunError
from pyrl.registry import HOOKS, look_up
from pyrl.sim.vec.episodes import EpisodeStats
from pyrl.spaces import EnvSpec

if TYPE_CHECKING:
    from pyrl.agents.base import Algorithm
    from pyrl.sim.demo_starts import DemoStarts

EVENTS = (
    "before_run",
    "after_episodes",
    "after_iteration",
    "after_evaluation",
    "after_checkpoint",
    "after_run",
)
METHODS = (*EVENTS, "state_dict", "load_state_dict", "close")

# A hook's class, and the arguments of its constructor.
HookConfig = tuple[type["Hook"], dict[str, Any]]


@dataclass
class RunInfo:
    """What `before_run` receives."""

    work_dir: Path
    config: Cfg
    plan: dict[str, Any]
    spec: EnvSpec
    seed: int
    total_steps: int
    # The step of the last `after_iteration`, and how many there have been. A new run has had none.
    step: int
    iterations: int
    rank: int
    # None for a hook object that stays in the caller's process while several ranks train.
    algorithm: "Algorithm | None"
    # A curriculum sets this, to start episodes from the states of demonstrations.
    episode_starts: "DemoStarts | None" = None


@dataclass(frozen=True)
class RunResult:
    """What `pyrl.run` returns. A dry run has only a plan."""

    plan: dict[str, Any]
    work_dir: Path | None = None
    step: int = 0
    # The content of the last evaluation's summary.json.
    evaluation: dict[str, Any] | None = None


class Hook:
    """Override any of the methods. Steps and metrics cover all ranks."""

    # Otherwise only rank 0 has the hook.
    every_rank: ClassVar[bool] = False

    def before_run(self, run: RunInfo) -> None:
        """The work dir exists by now. In a resumed run, `load_state_dict` has been called."""

    def after_episodes(self, step: int, episodes: EpisodeStats, metrics: Row) -> None:
        """The episodes that ended in an iteration, before its evaluation. It may add to `metrics`."""

    def after_iteration(self, step: int, metrics: Row) -> bool | None:
        """What is added to `metrics` is logged. Returning False ends the run as a finished one."""

    def after_evaluation(self, step: int, summary: dict[str, Any], folder: Path) -> None:
        pass

    def after_checkpoint(self, step: int, path: Path) -> None:
        pass

    def after_run(self, result: RunResult) -> None:
        """Only for a run that has finished."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain data to keep in checkpoints."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass

    def close(self) -> None:
        """Called however the run ends."""


class HookList:
    """Calls hooks in their order. Each is named after its class, with a number if there are several."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        seen: Counter[str] = Counter()
        self._named: dict[str, Hook] = {}
        for hook in hooks:
            seen[name := type(hook).__name__] += 1
            self._named[name if seen[name] == 1 else f"{name} {seen[name]}"] = hook

    def __iter__(self) -> Iterator[Hook]:
        return iter(self._named.values())

    def call(self, event: str, *arguments: Any) -> None:
        for hook in self:
            getattr(hook, event)(*arguments)

    def call_with_metrics(self, event: str, *arguments: Any, metrics: Row) -> bool:
        """Returns whether the run is to go on."""
        goes_on = True
        for name, hook in self._named.items():
            # A copy, so that a hook may keep it, or take entries out of it.
            given: dict[str, Any] = dict(metrics)
            answer = getattr(hook, event)(*arguments, given)
            goes_on &= answer is None or bool(answer)
            for key, value in given.items():
                if value is not metrics.get(key, given):
                    metrics[str(key)] = _as_number(value, f"{name}.{event} set metrics[{key!r}]")
        return goes_on

    def state_dict(self) -> dict[str, Any]:
        return {name: state for name, hook in self._named.items() if (state := hook.state_dict())}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for name, hook in self._named.items():
            if states.get(name):
                hook.load_state_dict(states[name])


def parse_hooks(sections: Any, key: str) -> list[HookConfig]:
    problems, hooks = Problems(), []
    for index, section in enumerate(check_value(sections, list[dict], key)):
        with problems.gather():
            found: Any
            found, options = look_up(HOOKS, section, f"{key}.{index}")
            check_hook_class(found, f"{key}.{index}.type")
            hooks.append((found, check_arguments(found, options, f"{key}.{index}")))
    problems.raise_if_any()
    return hooks


def check_hook_class(found: Any, where: str) -> None:
    name = getattr(found, "__name__", found)
    if not (isinstance(found, type) and issubclass(found, Hook)):
        raise InputError(f"{where} names {name}, which must derive from pyrl.Hook.")
    for method, _ in inspect.getmembers(found, inspect.isfunction):
        if method.startswith(("before_", "after_")) and method not in EVENTS:
            raise InputError(f"{name}.{method} would never be called. The events are {', '.join(EVENTS)}.")
    check_methods(found, Hook, METHODS)
    check_restores(found, "state_dict", "load_state_dict")


def _as_number(value: Any, what: str) -> float:
    try:
        if not isinstance(value, (str, bytes)):
            return value if type(value) is int else float(value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise RunError(f"{what} to {value!r:.80}, but only a single number can be logged.")
