"""Checks a config against a `Section`, or against the signature of the constructor that receives it."""

import inspect
import logging
import numbers
import re
import types
import typing
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Annotated, Any, ClassVar, Literal, TypeVar, Union, get_args, get_origin

import pydantic
from annotated_types import Ge, Gt, Interval, Predicate
from pydantic import BeforeValidator, Field

from pyrl.errors import InputError, Problems, suggest

T = TypeVar("T")
S = TypeVar("S", bound="Section")

logger = logging.getLogger(__name__)

# Keys may bear the names of pydantic's deprecated methods.
warnings.filterwarnings("ignore", 'Field name "(construct|copy|dict|json|schema|validate)" in .* shadows')

# The full key of the section that is being parsed or constructed, and what the user wrote in it.
_current: ContextVar[tuple[str, Any]] = ContextVar("section", default=("", None))


class Section(pydantic.BaseModel):
    """The keys of one part of a config. A subclass adds keys, or declares one again with another default.

    Two tables explain keys of ManiSkill2-Learn that the section does not take: `IGNORED_KEYS` are dropped
    with a line in the log, and `REFUSED_KEYS` are errors unless None. Any constructor may have them too.
    A `pydantic.model_validator(mode="after")` may `raise invalid(...)` and call `no_effect(...)`.
    """

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", defer_build=True, arbitrary_types_allowed=True, protected_namespaces=()
    )

    IGNORED_KEYS: ClassVar[Mapping[str, str]] = {}
    REFUSED_KEYS: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def parse(cls: type[S], cfg: Any, key: str) -> S:
        """Raises one InputError with all problems. `key` is relative to the current section, if any."""
        with within(key, cfg):
            try:
                return cls.model_validate(cfg)
            except pydantic.ValidationError as error:
                # Only a subclass's own validators get here, by raising a ValueError.
                first = error.errors()[0]
                raise invalid(".".join(map(str, first["loc"])), f"is refused: {_reason(first)}.") from None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, cfg: Any) -> dict[str, Any]:
        return check_arguments(cls, cfg, "")

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _keep_checked_value(cls, value: Any, _: Any) -> Any:
        """`_check_keys` has had pydantic convert each value already."""
        return value


def key_path(key: str) -> str:
    """The full dotted name of `key`, which belongs to the current section."""
    return ".".join(part for part in (_current.get()[0], key) if part)


def within(key: str, cfg: Any) -> AbstractContextManager[None]:
    """Make `cfg`, found under `key` of the current section, the current section."""
    return _at(key_path(key), cfg)


@contextmanager
def _at(where: str, cfg: Any) -> Iterator[None]:
    before = _current.set((where, cfg))
    try:
        yield
    finally:
        _current.reset(before)


def invalid(key: str, explanation: str) -> InputError:
    """An error about `key` of the current section."""
    return InputError(f"{key_path(key)} {explanation}")


def no_effect(*keys: str, because: str, cfg: Mapping[str, Any] | None = None) -> None:
    """Name in the log those of the dotted `keys` that the user has set, or turned on.

    They are keys of `cfg`, or else of the current section.
    """
    for key in keys:
        value = _current.get()[1] if cfg is None else cfg
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        if value is not None and value is not False:
            logger.info("%s has no effect: %s.", key_path(key), because)


def construct(factory: Callable[..., T], cfg: Any, key: str, **supplied: Any) -> T:
    """Call `factory` with the checked section `cfg`, plus arguments that pyrl itself supplies.

    `key` is relative to the current section, so nested calls report full paths such as
    `agent_cfg.actor_cfg.head_cfg.init_log_std`.
    """
    arguments = check_arguments(factory, cfg, key, supplied.keys())
    with within(key, cfg):
        return factory(**arguments, **supplied)


def check_arguments(
    factory: Callable[..., Any], cfg: Any, key: str, supplied: Collection[str] = ()
) -> dict[str, Any]:
    """Check keys, types and ranges against the parameters of `factory`, without calling it."""
    check_value(cfg, dict, key_path(key))
    parameters, takes_any_key = config_parameters(factory)
    parameters = {name: entry for name, entry in parameters.items() if name not in supplied}
    ignored: Mapping[str, str] = getattr(factory, "IGNORED_KEYS", {})
    refused: Mapping[str, str] = getattr(factory, "REFUSED_KEYS", {})
    in_section = _is_section(factory)
    problems = Problems()
    arguments = {}
    with within(key, cfg):
        for name, value in cfg.items():
            where = key_path(str(name))
            if name in ignored:
                logger.info("%s has no effect: %s.", where, ignored[name])
            elif name in refused:
                if value is not None:
                    problems.add(f"{where} is not supported: {refused[name]}.")
            elif name in parameters:
                with problems.gather():
                    arguments[name] = _validate(value, parameters[name].annotation, where, in_section)
            elif takes_any_key and name not in supplied:
                arguments[name] = value
            else:
                problems.add(f"{where} is not a known key{_of_users(factory)}. {suggest(name, parameters)}")
        for name, parameter in parameters.items():
            if parameter.default is parameter.empty and name not in cfg:
                problems.add(f"{key_path(name)} is missing. Add it to the config.")
    problems.raise_if_any()
    return arguments


def _of_users(factory: Any) -> str:
    """Names a class that is not pyrl's own. A nested `Config` goes by the class that holds it."""
    if getattr(factory, "__module__", "pyrl").partition(".")[0] in ("pyrl", "torch"):
        return ""
    return f" of {factory.__qualname__.removesuffix('.Config').rpartition('.')[2]}"


def check_methods(found: type, base: type, names: Iterable[str]) -> None:
    """A method with other parameters than the one that it overrides would fail only once it is called."""
    for name in names:
        wanted, own = (inspect.getattr_static(each, name) for each in (base, found))
        if isinstance(wanted, classmethod) and inspect.isfunction(own):
            raise InputError(f"{found.__name__}.{name} must be a @classmethod.")
        if type(own) is type(wanted):
            arguments = list(inspect.signature(getattr(wanted, "__func__", wanted)).parameters)
            try:
                inspect.signature(getattr(own, "__func__", own)).bind(*arguments)
            except TypeError:
                raise InputError(
                    f"{found.__name__}.{name} must take the arguments ({', '.join(arguments)})."
                ) from None


def check_restores(found: type, save: str, load: str) -> None:
    """A class that saves state of its own, but inherits the loading, would lose it at every resume."""
    saver = next(each for each in found.__mro__ if save in vars(each))
    loader = next(each for each in found.__mro__ if load in vars(each))
    if saver is not loader and issubclass(saver, loader):
        raise InputError(f"{saver.__name__} has {save} but no {load}, so a resume would lose that. Add it.")


def config_parameters(factory: Any) -> tuple[dict[str, inspect.Parameter], bool]:
    """The named parameters of `factory` with evaluated annotations, and whether it takes any key."""
    if _is_section(factory):
        fields = {
            name: inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=inspect.Parameter.empty if field.is_required() else field.default,
                annotation=field.rebuild_annotation(),
            )
            for name, field in factory.model_fields.items()
        }
        return fields, factory.model_config["extra"] == "allow"
    try:
        function = factory.__init__ if inspect.isclass(factory) else factory
        hints = typing.get_type_hints(function, include_extras=True)
    except (NameError, AttributeError, SyntaxError, TypeError):
        # A user's class may annotate with names that exist only for a type checker, or with prose.
        hints = {}
    declared = inspect.signature(factory).parameters.values()
    named = {
        parameter.name: parameter.replace(annotation=hints.get(parameter.name, Any))
        for parameter in declared
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    return named, any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared)


def check_value(value: Any, annotation: Any, where: str) -> Any:
    """Return `value` as the annotated type (2e4 becomes 20000), or raise an InputError."""
    return _validate(value, annotation, where, in_section=False)


def _validate(value: Any, annotation: Any, where: str, in_section: bool) -> Any:
    try:
        adapter = _adapter(annotation, in_section, repr(annotation))
    except TypeError:
        # A user's annotation need not be hashable.
        adapter = _adapter.__wrapped__(annotation, in_section, "")
    try:
        return adapter.validate_python(value, context=where)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raised = first["type"] in ("value_error", "assertion_error")
        fault = f"which is refused: {_reason(first)}" if raised else f"but must be {_describe(annotation)}"
        raise InputError(f"{where} is {value!r:.200}, {fault}.") from None


@lru_cache(maxsize=1024)
def _adapter(annotation: Any, in_section: bool, spelling: str) -> "pydantic.TypeAdapter[Any]":
    """`spelling` keeps `int | float` and `float | int` apart, which are equal but convert differently."""
    return pydantic.TypeAdapter(
        _config_type(annotation, in_section), config={"arbitrary_types_allowed": True}
    )


def _config_type(annotation: Any, in_section: bool) -> Any:
    """The type that pydantic is to check. Left alone, it would take True or "3" for a number.

    A constructor's annotations may not have been written for a config: they leave other types, and what
    is inside a dict, unchecked.
    """
    origin, arguments = get_origin(annotation), get_args(annotation)
    convert = partial(_config_type, in_section=in_section)
    if origin is Annotated:
        return Annotated[(convert(arguments[0]), *arguments[1:])]
    if origin in (Union, types.UnionType):
        # bool goes last, so that 1 stays a number in `bool | float`.
        members = tuple(map(convert, sorted(arguments, key=lambda kind: kind is bool)))
        union: Any = Union[members]  # noqa: UP007
        several = sum(member is not type(None) for member in get_args(union)) > 1
        return Annotated[union, Field(union_mode="left_to_right")] if several else union
    if origin is Literal:
        return Annotated[Any, Predicate(lambda v: any(type(v) is type(c) and v == c for c in arguments))]
    if origin in (list, tuple, Sequence) and arguments:
        items = tuple(item if item is Ellipsis else convert(item) for item in arguments)
        return Annotated[types.GenericAlias(tuple if origin is tuple else list, items), _only(list, tuple)]
    if origin in (dict, Mapping) and in_section and arguments and arguments[1] is not Any:
        return types.GenericAlias(dict, tuple(map(convert, arguments)))
    if origin in (dict, Mapping) or annotation is dict:
        return Annotated[Any, Predicate(lambda value: isinstance(value, Mapping))]
    if _is_section(annotation):
        parse = BeforeValidator(partial(_parse_nested, annotation))
        return Annotated[Any, Predicate(lambda value: isinstance(value, annotation)), parse]
    if inspect.isclass(annotation) and annotation in _SCALARS:
        return _SCALARS[annotation][0]
    return annotation if in_section else Any


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type(Section)) and issubclass(kind, Section)


def _parse_nested(section: type[Section], value: Any, info: pydantic.ValidationInfo) -> Any:
    with _at(str(info.context), value):
        return section.parse(value, "") if isinstance(value, Mapping) else value


# A reader goes before one of pydantic's types. It gives None for what it refuses, which the type then does.
def _only(*kinds: type) -> BeforeValidator:
    return BeforeValidator(lambda value: value if isinstance(value, kinds) else None)


def _read_number(value: Any) -> Any:
    # Some YAML writers quote 3e-4, since YAML 1.1 has no such number.
    if isinstance(value, str) and re.fullmatch(r"[+-]?[0-9]{1,20}(\.[0-9]{0,20})?[eE][+-]?[0-9]{1,3}", value):
        return float(value)
    if isinstance(value, int):
        return None if isinstance(value, bool) or abs(value) >= 2**63 else value
    return value if isinstance(value, numbers.Real) else None


def _read_size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    size = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]{1,18})?)\s*(?:([KMGT])(I?))?B\s*", value, re.ASCII | re.I)
    if size is None:
        return None
    power = "KMGT".index(size[2].upper()) + 1 if size[2] else 0
    return int(float(size[1]) * (1024 if size[3] else 1000) ** power)


_SCALARS: dict[type, tuple[Any, str]] = {
    int: (Annotated[int, BeforeValidator(_read_number)], "a whole number"),
    float: (Annotated[pydantic.FiniteFloat, BeforeValidator(_read_number)], "a finite number"),
    bool: (Annotated[bool, _only(int)], "True or False"),
    str: (pydantic.StrictStr, "text"),
    type(None): (type(None), "None"),
}
_LIMITS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_LIMITS |= {"min_length": "of length at least", "max_length": "of length at most", "pattern": "matching"}
_SIZE = BeforeValidator(_read_size)

Cfg = Mapping[str, Any]
Count = Annotated[int, Ge(0)]
PositiveCount = Annotated[int, Ge(1)]
CountOrAll = Annotated[int, Ge(-1)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Fraction = Annotated[float, Interval(ge=0, le=1)]
# A size such as "2GB" or "512 MiB"; a bare number counts bytes.
Bytes = Annotated[PositiveCount, _SIZE]


def _describe(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        if _SIZE in arguments:
            return "a size such as '2GB' or '512MiB'"
        rules = [rule for entry in arguments[1:] for rule in getattr(entry, "metadata", [entry])]
        limits = [(words, getattr(rule, name, None)) for rule in rules for name, words in _LIMITS.items()]
        bounds = " and ".join(f"{words} {limit}" for words, limit in limits if limit is not None)
        return _describe(arguments[0]) + (bounds and f", {bounds}")
    if origin in (Union, types.UnionType, Literal):
        return " or ".join(map(repr if origin is Literal else _describe, arguments))
    if origin is tuple and arguments and arguments[-1] is not Ellipsis:
        return f"a list of {len(arguments)} items ({'; '.join(dict.fromkeys(map(_describe, arguments)))})"
    if origin in (list, tuple, Sequence) and arguments:
        return f"a list (each {_describe(arguments[0])})"
    if origin in (dict, Mapping) and arguments and arguments[1] is not Any:
        return f"a dict (each value {_describe(arguments[1])})"
    if origin in (dict, Mapping) or annotation is dict or _is_section(annotation):
        return "a dict"
    if inspect.isclass(annotation) and annotation is not Any:
        return _SCALARS[annotation][1] if annotation in _SCALARS else f"a {annotation.__name__}"
    return "a value"


def _reason(error: Mapping[str, Any]) -> str:
    return str(error.get("ctx", {}).get("error", error["msg"])).rstrip(".")


def parse_bytes(value: str | float, where: str) -> int:
    return check_value(value, Bytes, where)


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
