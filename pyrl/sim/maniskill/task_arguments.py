"""Checks the keys of `env_cfg` that go to a ManiSkill task's constructor, in either version."""

import copy
import gzip
import inspect
import json
import os
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pyrl.config.schema import Count, NonNegative, Positive, check_value
from pyrl.errors import InputError, Problems, suggest
from pyrl.sim.settings import EnvSettings

_SCALARS = (bool, int, float, str)
# A task's own arguments that take more, or less, than their default suggests.
_MODEL_IDS = str | Count | list[str | Count]
_STOCK_TYPES: dict[str, Any] = {
    "model_ids": _MODEL_IDS,
    "goal_thresh": Positive,
    "robot_init_qpos_noise": NonNegative | list[NonNegative],
    "robot_uids": Any,
}


def task_parameters(task: type, base_env: type) -> dict[str, inspect.Parameter]:
    """By name, each annotated with the type that its value must have, or `Any`."""
    found: dict[str, inspect.Parameter] = {}
    for base in task.__mro__[: task.__mro__.index(base_env) + 1]:
        if "__init__" in vars(base):
            _, *declared = inspect.signature(vars(base)["__init__"]).parameters.values()
            for each in declared:
                if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                    kind = _type_of(each, is_stock=base.__module__.startswith("mani_skill"))
                    found.setdefault(each.name, each.replace(annotation=kind))
            # Tasks pass the arguments that they do not take on to their base class.
            if all(each.kind is not each.VAR_KEYWORD for each in declared):
                break
    return found


def _type_of(parameter: inspect.Parameter, is_stock: bool) -> Any:
    """ManiSkill seldom annotates, so its defaults tell. A user's default rules nothing out."""
    kind, default = parameter.annotation, parameter.default
    if is_stock and parameter.name in _STOCK_TYPES:
        return _STOCK_TYPES[parameter.name]
    if kind is parameter.empty and is_stock and type(default) in _SCALARS:
        return float if type(default) is int else type(default)
    if kind not in _SCALARS or (kind is int and isinstance(default, float)):
        return Any
    return kind | None if default is None else kind


def check_arguments(
    settings: EnvSettings,
    types: Mapping[str, Any],
    problems: Problems,
    hints: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """A checked copy of the simulator's options. `hints` are for keys that a user may wrongly expect."""
    checked = {}
    for key, value in copy.deepcopy(settings.simulator_options).items():
        with problems.gather():
            if key not in types:
                hint = (hints or {}).get(key) or suggest(key, types.keys() | EnvSettings.own_keys())
                raise InputError(f"env_cfg.{key} is not a known key for {settings.env_name}. {hint}")
            checked[key] = _check_argument(key, value, types[key])
    return checked


def _check_argument(key: str, value: Any, annotation: Any) -> Any:
    plain = os.fspath(value) if isinstance(value, os.PathLike) else value
    plain = plain.tolist() if hasattr(plain, "tolist") else plain
    checked = check_value(plain, annotation, f"env_cfg.{key}")
    if annotation is _MODEL_IDS:
        # PartNet-Mobility's ids are digits, which a command line gives as numbers.
        return [str(each) for each in (checked if isinstance(checked, list) else [checked])]
    # A whole number stays whole, and a path or an array stays what it is.
    return value if plain is not value or (type(value), type(checked)) == (int, float) else checked


@contextmanager
def blaming_input(task: str, options: Mapping[str, Any]) -> Iterator[None]:
    """Around a task's constructor. With none of the user's `options` in play, a bug keeps its traceback."""
    # The modes have been checked against the task's own lists.
    options = {key: value for key, value in options.items() if not key.endswith("_mode")}
    try:
        yield
    except InputError:
        raise
    except (json.JSONDecodeError, gzip.BadGzipFile, UnicodeDecodeError) as error:
        frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
        path = next((names["filename"] for names in frames if "filename" in names), "one of its JSON files")
        raise InputError(f"{task} cannot read {path} ({error}). Fix it, or download it again.") from error
    except (TypeError, ValueError, LookupError, AttributeError, AssertionError, OSError) as error:
        if not options:
            raise
        place = traceback.extract_tb(error.__traceback__)[-1]
        given = ", ".join(f"env_cfg.{key}={value!r:.100}" for key, value in options.items())
        raise InputError(
            f"{task} cannot be built with {given}. It raised {type(error).__name__}: {error!s:.300} "
            f"({place.filename}, line {place.lineno}). Check those values."
        ) from error
