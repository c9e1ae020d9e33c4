"""What the reader of each data set format gives, and the checks that all readers share."""

import importlib
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, TypeVar

import numpy as np
import pydantic

from pyrl.config.schema import format_bytes
from pyrl.data.formats.contents import Layout
from pyrl.data.formats.hdf5 import LFS_POINTER, LFS_REMEDY, MAX_ROW_BYTES, MAX_ROWS
from pyrl.data.formats.sidecar import MAX_JSON_BYTES, parse_json
from pyrl.errors import InputError, suggest
from pyrl.spaces import Array, ArraySpec, EnvSpec

AGAIN = "Download or write the data set again."
# Of one record, chunk, row group or array, which is held in memory whole.
MAX_BLOCK_BYTES = 2**31 - 1
MAX_AXES = 5
# An episode is read in pieces of about this size, since an hour of play with images fits no memory.
_PIECE_BYTES = 8 * 2**20
_LARGEST_POINTER = 1024
_ALIASES = {"float": "float32", "double": "float64", "int": "int64", "boolean": "bool", "bool_": "bool"}
_NOT_NUMBERS = {
    "string",
    "str",
    "text",
    "language",
    "object",
    "bytes",
    "binary",
    "list",
    "audio",
    "image",
    "video",
}

Columns = dict[str, Array]
# The name of a type or a codec, however it is capitalised or padded.
Word = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, to_lower=True)]
Name = Annotated[str, pydantic.StringConstraints(strip_whitespace=True)]
M = TypeVar("M", bound="Metadata")


@dataclass(frozen=True)
class Selection:
    """Which part of a data set is read, and under which names."""

    split: str | None = None
    keys_map: Mapping[str, str] = field(default_factory=dict)
    # By their new names. None is all that the set observes.
    obs_keys: tuple[str, ...] | None = None
    # The first so many episodes; -1 is all.
    num: int = -1
    # Where a D4RL table that marks no time limits is cut.
    episode_steps: int | None = None
    # RLDS: the step marked `is_last` has a real action and reward.
    keep_last_step: bool = False


@dataclass(frozen=True)
class OpenEpisode:
    steps: int
    # Consecutive steps of each entry that was asked for. They are read as they are taken.
    pieces: Iterable[Columns]
    # One row of each observed entry, where the set keeps the observation after the last step.
    final: Columns = field(default_factory=dict)
    # Each text under the step from which it holds.
    instructions: Mapping[int, str] = field(default_factory=dict)
    # Where the set judges whole episodes, and not steps.
    success: bool | None = None
    seed: int | None = None
    reset_options: Mapping[str, Any] = field(default_factory=dict)
    states: Array | None = None


class DataSet(ABC):
    """A reader's constructor looks at metadata alone. Readers are pickled, to be sent to worker processes."""

    layout: Layout
    # Every array with a row for each step, under the set's own name for it.
    entries: dict[str, ArraySpec]
    # Those that are the observation, unless the user chooses.
    observed: list[str]
    # The entries that give "actions", which are joined, "rewards", "dones", "truncated" and "success".
    roles: dict[str, list[str]]
    count: int
    has_final_obs = False
    fps: float | None = None
    split: str | None = None
    splits: Sequence[str] = ()
    # The env, where the set records it.
    spec: EnvSpec | None = None
    identity: Mapping[str, Any] = {}
    # For an entry that may be the action: its columns that command a change, and not a target.
    delta_actions: Mapping[str, tuple[int, ...]] = {}

    def __init__(self, path: Path) -> None:
        self.path = path
        # What the user should know, each as the rest of a sentence that begins with the set's path.
        self.notes: list[str] = []

    @abstractmethod
    def open(self, index: int, names: Collection[str]) -> OpenEpisode:
        """Reads no entry but `names`, as far as the format allows."""

    @abstractmethod
    def files(self, names: Collection[str], count: int) -> Iterable[Path]:
        """All that these entries of the first `count` episodes are read from, with the metadata."""

    def check(self, count: int) -> None:  # noqa: B027
        """Refuse, before the long work, what the headers of the first `count` episodes show to be wrong."""

    def is_absent(self, name: str) -> bool:
        """Whether the metadata lists an entry of which there is no file at all."""
        return False

    def spans(self, steps: int, names: Collection[str]) -> Iterator[tuple[int, int]]:
        """Where the pieces of an episode begin and end."""
        size = max(1, _PIECE_BYTES // max(1, sum(self.entries[name].nbytes for name in names)))
        return ((start, min(start + size, steps)) for start in range(0, steps, size))

    def choose_split(self, wanted: str | None, splits: Iterable[str], *defaults: str) -> str:
        self.splits = splits = list(splits)
        chosen = wanted or next((name for name in defaults if name in splits), None)
        if chosen is None and len(splits) != 1:
            raise InputError(
                f"{self.path} has the splits {', '.join(splits) or '(none)':.200}. Choose one with --split, "
                "or with `split` beside buffer_filenames."
            )
        if chosen is not None and chosen not in splits:
            raise no_such_split(self.path, chosen, splits)
        self.split = chosen or splits[0]
        return self.split


class Metadata(pydantic.BaseModel):
    """A part of a set's JSON. Numbers may be written as text, and null means that a key is absent."""

    model_config = pydantic.ConfigDict(defer_build=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value

    @classmethod
    def parse(cls: type[M], document: Any, where: object) -> M:
        try:
            return cls.model_validate(document)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            fault = (
                "is missing" if first["type"] == "missing" else f"is {first['input']!r:.60}: {first['msg']}"
            )
            raise InputError(f"{where}: {key:.200} {fault}. Restore the original file.") from None


def no_such_split(path: Path, wanted: str, splits: Collection[str]) -> InputError:
    return InputError(f"{path} has no split {wanted!r}. {suggest(wanted, splits)}")


def require_file(path: Path, remedy: str = AGAIN) -> tuple[int, int]:
    """Its size and date."""
    try:
        status = path.stat()
        if not path.is_file():
            raise InputError(f"{path} is not a regular file. {AGAIN}")
        if status.st_size < _LARGEST_POINTER and path.read_bytes().startswith(LFS_POINTER):
            raise InputError(f"{path} {LFS_REMEDY}")
    except FileNotFoundError:
        raise InputError(f"{path} is missing. {remedy}") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check it and its permissions.") from None
    return status.st_size, status.st_mtime_ns


def read_document(path: Path) -> dict[str, Any]:
    return parse_json(_json_bytes(path), str(path))


def read_lines(path: Path, kind: type[M]) -> list[M]:
    """A file with a JSON object on each line."""
    content = _json_bytes(path)
    with blaming(path):
        # Not splitlines, which also breaks at characters that JSON allows within a string.
        lines = re.split("\r\n?|\n", content.decode(json.detect_encoding(content)))
    places = ((f"{path}, line {number}", line) for number, line in enumerate(lines, 1) if line.strip())
    return [kind.parse(parse_json(line, where), where) for where, line in places]


def _json_bytes(path: Path) -> bytes:
    if require_file(path)[0] > MAX_JSON_BYTES:
        raise InputError(f"{path} is larger than {format_bytes(MAX_JSON_BYTES)}. Split the set.")
    with blaming(path):
        return path.read_bytes()


@contextmanager
def blaming(where: object) -> Iterator[None]:
    """Libraries report a damaged file with nearly any kind of exception."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise InputError(f"{where} is damaged: {cause:.300}. {AGAIN}") from error


def inside(root: Path, relative: str, source: Path) -> Path:
    """A path that the metadata in `source` gives."""
    if relative.startswith("/") or ".." in PurePosixPath(relative).parts or "\0" in relative:
        raise InputError(f"{source} names {relative!r:.200}, which is outside the data set. Correct it.")
    return root / relative


def vetted(where: object, name: str, shape: Sequence[int], dtype: Any, rows: int = 1) -> ArraySpec:
    """One step of an entry as a header declares it, if that is within the limits."""
    if (
        len(shape) > MAX_AXES
        or min(shape, default=1) < 1
        or math.prod(shape) * np.dtype(dtype).itemsize > MAX_ROW_BYTES
        or not 0 <= rows <= MAX_ROWS
    ):
        raise InputError(
            f"{where}: {name} declares an absurd size, {rows:,} x {tuple(shape)!s:.100}. The limits are "
            f"{MAX_ROWS:,} rows, {MAX_AXES} axes and {format_bytes(MAX_ROW_BYTES)} a row. {AGAIN}"
        )
    return ArraySpec(tuple(shape), np.dtype(dtype).name)


def number_type(dtype: str, name: str, where: Path) -> str | None:
    """NumPy's name for it, or None for what holds no numbers. One that is unknown must not pass as that."""
    dtype = _ALIASES.get(dtype, dtype)
    if re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)", dtype):
        return dtype
    if dtype not in _NOT_NUMBERS:
        raise InputError(
            f"{where}: {name:.200} has the unknown dtype {dtype!r:.40}. Correct it, or remove that entry "
            "from the file."
        )
    return None


def vet_block(where: object, what: str, size: int) -> None:
    if size > MAX_BLOCK_BYTES:
        raise InputError(
            f"{where} declares {what} of {size:,} bytes, and the limit is {format_bytes(MAX_BLOCK_BYTES)}. "
            f"{AGAIN}"
        )


def library(module: str, extra: str, path: Path) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{path} needs {module} ({error}). Install pyrl with its {extra} extra.") from error


def first_of(entries: Collection[str], **candidates: Sequence[str]) -> dict[str, list[str]]:
    """For each role, the first of its usual names that the set has."""
    found = {role: [name for name in names if name in entries][:1] for role, names in candidates.items()}
    return {role: names for role, names in found.items() if names}


def apart_from(observed: Collection[str], name: str) -> str:
    """What to call a role's entry where the observation has one of that name, such as its last `actions`."""
    return f"/{name}" if name in observed else name


def changes(texts: Iterable[str]) -> dict[int, str]:
    """A text for each step, as `OpenEpisode.instructions`."""
    found, last = {}, ""
    for step, text in enumerate(texts):
        if text != last:
            found[step] = last = text
    return found
