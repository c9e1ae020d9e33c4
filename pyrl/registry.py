"""The registries behind `type=` in a config."""

import importlib
import re
from collections.abc import Callable, Mapping
from typing import Any

from pyrl.config.openmmlab import Registry
from pyrl.config.schema import check_value, config_parameters, construct, key_path
from pyrl.errors import InputError, suggest


class _Registry(Registry):
    """A user's class takes precedence over pyrl's own of the same name, which may be the newer of the two."""

    def _register_module(self, module: Any, module_name: Any = None, force: bool = False) -> None:
        names = module_name or module.__name__
        for name in [names] if isinstance(names, str) else names:
            holder = self.module_dict.get(name)
            if holder is None or _is_ours(holder) or not _is_ours(module):
                replaces_ours = holder is not None and _is_ours(holder) and not _is_ours(module)
                super()._register_module(module, name, force or replaces_ours)


def _is_ours(factory: Any) -> bool:
    return str(getattr(factory, "__module__", "")).startswith("pyrl.")


# An explicit scope keeps mmengine from inspecting the call stack.
AGENTS = _Registry("agent", scope="pyrl")
NETWORKS = _Registry("network", scope="pyrl")
BUFFERS = _Registry("buffer", scope="pyrl")
BACKENDS = _Registry("back end", scope="pyrl")
HOOKS = _Registry("hook", scope="pyrl")
WRAPPERS = _Registry("wrapper", scope="pyrl")
EXPERTS = _Registry("expert", scope="pyrl")
PLANNERS = _Registry("planner", scope="pyrl")

# Imported on first use, so that a simulator process never loads torch for a registry it does not use.
_BUILT_INS = {
    "agent": "pyrl.agents.build",
    "network": "pyrl.networks.builtin",
    "buffer": "pyrl.data.replay_buffer",
    "back end": "pyrl.sim.builtin",
    "expert": "pyrl.sim.experts.builtin",
    "planner": "pyrl.sim.experts.planned_tasks",
    "wrapper": "pyrl.sim.wrappers.builtin",
}
_REFERENCE_ONLY = re.compile("Sparse")
_NOT_PROVIDED = "pyrl does not provide it: use PointNet or TransformerEncoder for point clouds."


def entries(registry: Registry) -> Mapping[str, Callable[..., Any]]:
    """Everything registered, pyrl's own included."""
    if registry.name in _BUILT_INS:
        importlib.import_module(_BUILT_INS[registry.name])
    # Registry.get and Registry.build log through a logger that imports torch and queries CUDA.
    return dict(registry.module_dict)


def look_up(registry: Registry, cfg: Any, key: str) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The class that the section's `type` names, and the section's other keys."""
    where = key_path(key)
    options = dict(check_value(cfg, dict, where))
    known = entries(registry)
    if "type" not in options:
        raise InputError(f"{where}.type is missing. Choose from: {', '.join(sorted(known))}.")
    name = options.pop("type")
    if not isinstance(name, str) or name not in known:
        advice = (
            _NOT_PROVIDED
            if registry is NETWORKS and _REFERENCE_ONLY.search(str(name))
            else suggest(name, known)
        )
        raise InputError(
            f"{where}.type is {name!r}, which is not a registered {registry.name}. "
            f"{advice} Your own classes are found through custom_imports."
        )
    return known[name], options


def build(registry: Registry, cfg: Any, key: str, **offered: Any) -> Any:
    """Build the section `cfg`. Of `offered`, the class gets the arguments that its signature names."""
    factory, options = look_up(registry, cfg, key)
    parameters, _ = config_parameters(factory)
    supplied = {name: value for name, value in offered.items() if name in parameters}
    return construct(factory, options, key, **supplied)
