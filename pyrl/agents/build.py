"""From `agent_cfg` to an algorithm."""

from contextlib import AbstractContextManager
from typing import Any

from pyrl.agents import (  # noqa: F401
    act,
    bc,
    chunked_bc,
    dagger,
    diffusion_policy,
    gail,
    iql,
    ppo,
    residual,
    sac,
    td3,
    td3_bc,
)
from pyrl.agents.base import Algorithm, Context, make_policy
from pyrl.config.placeholders import mentions_placeholder, resolve_placeholders
from pyrl.config.schema import Cfg, PositiveCount, Section, check_methods, check_restores, check_value, within
from pyrl.errors import InputError
from pyrl.policies.actor import ActorPolicy
from pyrl.policies.base import Policy
from pyrl.registry import AGENTS, look_up
from pyrl.spaces import EnvSpec

_RUNNERS = ("on_policy", "off_policy", "offline")
_OVERRIDDEN = ("__init__", "build_policy", "demo_request", "update", "explore", "observe", "load_extra_state")


def find_algorithm(agent_cfg: Cfg | None) -> type[Algorithm]:
    if agent_cfg is None:
        raise InputError("agent_cfg is missing. Add it, or inherit a config that has it.")
    found: Any = look_up(AGENTS, agent_cfg, "agent_cfg")[0]
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        fault = "must derive from pyrl.Algorithm"
    elif getattr(found, "runner", None) not in _RUNNERS:
        fault = f"must set `runner` to one of {', '.join(map(repr, _RUNNERS))}"
    elif found.update is Algorithm.update:
        fault = "must define `update(data, demos, progress)`"
    elif not issubclass(found.Config, Algorithm.Config):
        fault = "has a Config that must derive from pyrl.Algorithm.Config"
    else:
        check_methods(found, Algorithm, _OVERRIDDEN)
        check_restores(found, "extra_state", "load_extra_state")
        return found
    raise InputError(f"agent_cfg.type names {getattr(found, '__name__', found)}, which {fault}.")


def parse_agent_cfg(algorithm: type[Algorithm], agent_cfg: Cfg, spec: EnvSpec | None) -> tuple[Any, Any]:
    """The algorithm's `Config`, and the batch size as written, which may be a list with one for each GPU.

    Without a `spec`, as when the env has failed, all but the placeholders are still checked.
    """
    keys = {key: value for key, value in agent_cfg.items() if key not in ("type", "demo_replay_cfg")}
    if spec is not None:
        later = getattr(algorithm.Config, "RESOLVED_LATER", ())
        keys |= resolve_placeholders({k: v for k, v in keys.items() if k not in later}, spec, "agent_cfg")
    else:
        # A placeholder that stands for a whole value, and not within a dict, is a number.
        keys = {k: 1 if isinstance(v, str) and mentions_placeholder(v) else v for k, v in keys.items()}
    sizes = None
    if isinstance(keys.get("batch_size"), (list, tuple)):
        sizes = check_value(keys["batch_size"], list[PositiveCount], "agent_cfg.batch_size")
        keys["batch_size"] = max(sizes, default=1)
    cfg = algorithm.Config.parse(keys, "agent_cfg")
    return cfg, cfg.batch_size if sizes is None else sizes


def build_algorithm(algorithm: type[Algorithm], cfg: Any, context: Context) -> Algorithm:
    with _within_agent_cfg(cfg):
        built = algorithm(cfg, context)
        if not hasattr(built, "policy"):
            raise InputError(f"{algorithm.__name__}.__init__ must call super().__init__(cfg, context).")
        if built.has_plain_actor and type(built.policy) is not ActorPolicy:
            raise InputError(
                f"{algorithm.__name__} replaces its policy. Return it from `build_policy` instead."
            )
        built.start()
    return built


def build_policy(algorithm: type[Algorithm], cfg: Any, spec: EnvSpec) -> Policy:
    """The policy alone, with no critic and no optimizer."""
    with _within_agent_cfg(cfg):
        return make_policy(algorithm, cfg, spec)


def _within_agent_cfg(cfg: Section) -> AbstractContextManager[None]:
    return within("agent_cfg", cfg.model_dump(exclude_unset=True))
