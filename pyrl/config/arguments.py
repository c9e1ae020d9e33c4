"""Turns a config section into the arguments of a constructor, refusing keys that it does not take."""

import inspect
import logging
import typing
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, TypeVar

from pyrl.config.values import check_value
from pyrl.errors import InputError, Problems, suggest

T = TypeVar("T")

logger = logging.getLogger(__name__)

_section: ContextVar[str] = ContextVar("section", default="")
_written: ContextVar[Mapping[str, Any]] = ContextVar("written", default=MappingProxyType({}))


def key_path(key: str) -> str:
    """The full dotted name of `key`, for a constructor that is being called from a config."""
    return ".".join(part for part in (_section.get(), key) if part)


def construct(factory: Callable[..., T], cfg: Any, key: str, **supplied: Any) -> T:
    """Call `factory` with the checked section `cfg`, plus arguments that pyrl itself supplies.

    `key` is the section's name within the section being constructed, if any, so nested calls
    report full paths such as `agent_cfg.actor_cfg.head_cfg.init_log_std`.
    """
    arguments = check_arguments(factory, cfg, key, supplied.keys())
    section, written = _section.set(key_path(key)), _written.set(cfg)
    try:
        return factory(**arguments, **supplied)
    finally:
        _section.reset(section)
        _written.reset(written)


def check_arguments(
    factory: Callable[..., Any], cfg: Any, key: str, supplied: Collection[str] = ()
) -> dict[str, Any]:
    """Check keys, types and ranges against the signature of `factory`, without calling it.

    A class may list keys of ManiSkill2-Learn that it does not take: `IGNORED_KEYS` are dropped with
    a line in the log, and `REFUSED_KEYS` are errors unless None. Both map a key to the explanation.
    """
    where = key_path(key)
    check_value(cfg, dict, where)
    parameters, takes_any_key = config_parameters(factory)
    parameters = {name: entry for name, entry in parameters.items() if name not in supplied}
    ignored: Mapping[str, str] = getattr(factory, "IGNORED_KEYS", {})
    refused: Mapping[str, str] = getattr(factory, "REFUSED_KEYS", {})
    problems = Problems()
    arguments = {}
    for name, value in cfg.items():
        if name in ignored:
            logger.info("%s.%s has no effect: %s.", where, name, ignored[name])
        elif name in refused:
            if value is not None:
                problems.add(f"{where}.{name} is not supported: {refused[name]}.")
        elif name in parameters:
            with problems.gather():
                arguments[name] = check_value(value, parameters[name].annotation, f"{where}.{name}")
        elif takes_any_key and name not in supplied:
            arguments[name] = value
        else:
            problems.add(f"{where}.{name} is not a known key. {suggest(name, parameters)}")
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in cfg:
            problems.add(f"{where}.{name} is missing. Add it to the config.")
    problems.raise_if_any()
    return arguments


def config_parameters(factory: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """The named parameters of `factory` with evaluated annotations, and whether it takes any key."""
    try:
        function = factory.__init__ if inspect.isclass(factory) else factory  # type: ignore[misc]
        hints = typing.get_type_hints(function, include_extras=True)
    except (NameError, TypeError):
        # A user's class may annotate with names that exist only for a type checker.
        hints = {}
    declared = inspect.signature(factory).parameters.values()
    named = {
        parameter.name: parameter.replace(annotation=hints.get(parameter.name, Any))
        for parameter in declared
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    return named, any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared)


def invalid(key: str, explanation: str) -> InputError:
    """An error about `key` of the section that is being constructed."""
    return InputError(f"{key_path(key)} {explanation}")


def no_effect(*keys: str, because: str, cfg: Mapping[str, Any] | None = None) -> None:
    """Name in the log those of the dotted `keys` that the user has set, or turned on.

    They are keys of `cfg`, or else of the section that is being constructed.
    """
    for key in keys:
        value: Any = _written.get() if cfg is None else cfg
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        if value is not None and value is not False:
            logger.info("%s has no effect: %s.", key_path(key), because)
