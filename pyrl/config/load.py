"""From a path, a shipped name or a dict, plus overrides, to a config of plain dicts.

Files are written as for mmengine. Its own loader is not used: it has no check for cycles or size, fails on
a byte order mark, and cannot inherit from a shipped name.
"""

import ast
import difflib
import inspect
import itertools
import json
import logging
import numbers
import os
import re
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from pyrl.config.imports import CustomImports
from pyrl.config.openmmlab import ConfigDict
from pyrl.config.overrides import MAX_NESTING, apply_override, merge, parse_overrides
from pyrl.config.schema import construct
from pyrl.errors import InputError, Problems, suggest

logger = logging.getLogger(__name__)

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]

TEACHER = "teacher_cfg"
# Keys of env_cfg that a teacher takes from its student, and not from its own `_base_`.
SHARED_WITH_TEACHER = ("env_name", "control_mode", "relative_poses")
SECTIONS = (
    *("agent_cfg", "env_cfg", "train_cfg", "rollout_cfg", "replay_cfg", "eval_cfg", "scale_cfg", "log_cfg"),
    *("expert_replay_cfg", "recent_traj_replay_cfg", TEACHER),
    *("custom_imports", "custom_hooks", "resume_from", "seed", "log_level", "work_dir"),
)
MAX_FILE_BYTES = 1_000_000
MAX_FILES = 64
MAX_VALUES = 100_000

_SUFFIXES = (".py", ".yaml", ".yml", ".json")
_FILE_VARIABLE = re.compile(r"\{\{\s*(fileDirname|fileBasename|fileBasenameNoExtension|fileExtname)\s*\}\}")
_ENV_VARIABLE = re.compile(r"""\{\{['"]?\s*\$(\w+)\s*:\s*(\S*?)\s*['"]?\}\}""")
_BASE_VALUE = re.compile(r"\{\{\s*_base_\.([\w.]+)\s*\}\}")


def load_config(config: ConfigSource, overrides: Overrides = ()) -> dict[str, Any]:
    """Merge and override. Only top-level names are checked here, and nothing is imported yet."""
    return load_config_and_files(config, overrides)[0]


def load_config_and_files(config: ConfigSource, overrides: Overrides) -> tuple[dict[str, Any], list[Path]]:
    """Also returns the files that were read, bases included."""
    changes = list(overrides.items()) if isinstance(overrides, Mapping) else parse_overrides(overrides)
    reader, here = _Reader(), (Path.cwd() / "The config",)
    if isinstance(config, (str, os.PathLike)):
        path = find_config(os.fspath(config), Path.cwd())
        names, where = reader.sections(path), str(path)
    else:
        names, where = reader.with_teacher(dict(config.items()), here), "The config"
    cfg = merge({}, _to_plain(names, where))
    for key, value in changes:
        if key == f"{TEACHER}._base_":
            key, value = TEACHER, {"_base_": value}
        apply_override(cfg, key, reader.with_teacher({key: value}, here)[key])
    cfg = _to_plain(cfg, where)
    problems = Problems()
    for name in cfg:
        if name not in SECTIONS:
            problems.add(f"{name!r:.200} is not a section of a config. {suggest(name, SECTIONS)}")
    problems.raise_if_any()
    if cfg.get("custom_imports") is not None:
        folders = [*(file.parent for file in reader.files), Path.cwd()]
        cfg["custom_imports"] = asdict(custom_imports(cfg).found_in(folders))
    return cfg, reader.files


def custom_imports(cfg: Mapping[str, Any]) -> CustomImports:
    return construct(CustomImports, cfg.get("custom_imports") or {}, "custom_imports")


def required_section(cfg: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(cfg.get(name), dict):
        found = f"is {cfg[name]!r:.200}" if name in cfg else "is missing"
        raise InputError(f"{name} {found}, but must be a dict. Add it, or inherit it through _base_.")
    return cfg[name]


def shipped_folder(name: str = "configs") -> Path:
    package = Path(__file__).resolve().parent.parent
    return package / name if (package / name).is_dir() else package.parent / name


def shipped_names() -> list[str]:
    """Of the configs that can be run, with those in no folder first."""
    names = [path.relative_to(shipped_folder()).with_suffix("") for path in shipped_folder().rglob("*.py")]
    return [str(name) for name in sorted(names, key=lambda n: (n.parent, n)) if name.parts[0] != "_base_"]


def find_config(name: str, beside: Path, named_by: str = "") -> Path:
    """`name` as a path from the folder `beside`, or else as a shipped config such as "ppo_dapg"."""
    shipped = shipped_folder()
    try:
        for candidate in (beside / Path(name).expanduser(), shipped / name, shipped / f"{name}.py"):
            if candidate.is_file():
                return candidate.resolve()
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"The config {name!r:.200}{named_by} cannot be opened: {error}.") from error
    configs = shipped_names()
    raise InputError(
        f"The config {name!r}{named_by} is neither a file nor a shipped config. {suggest(name, configs)}"
    )


def config_name(config: ConfigSource) -> str:
    """Shipped configs keep their folder, as in bc/pickcube_state, since several share a file name."""
    if not isinstance(config, (str, os.PathLike)):
        return "config"
    path, shipped = find_config(os.fspath(config), Path.cwd()), shipped_folder().resolve()
    return (
        str(path.relative_to(shipped).with_suffix("")) if path.is_relative_to(shipped) else Path(config).stem
    )


class _Reader:
    """Reads a file and its bases."""

    def __init__(self) -> None:
        self.files: list[Path] = []
        # Top-level names that some file uses, to build its sections from.
        self._variables: set[str] = set()
        # Top-level names of YAML and JSON files, which have no variables to leave lying about.
        self._data_names: set[str] = set()

    def sections(self, path: Path) -> dict[str, Any]:
        """Drops the files' variables, and keeps what looks like a misspelt section."""
        kept = {}
        for name, value in self._read(path, ()).items():
            if name.startswith("_"):
                continue
            if difflib.get_close_matches(name, SECTIONS, cutoff=0.85):
                kept[name] = value
            elif name in self._variables:
                continue
            elif name in self._data_names or isinstance(value, dict):
                kept[name] = value
            else:
                logger.warning("The config sets %s, which has no effect: it is in no section.", name)
        return kept

    def with_teacher(self, names: dict[str, Any], chain: tuple[Path, ...]) -> dict[str, Any]:
        """`teacher_cfg` is a whole config, so it may have a `_base_`. With one, it replaces any before it."""
        own = names.get(TEACHER)
        if not (isinstance(own, Mapping) and "_base_" in own):
            return names
        base = {
            key: value for key, value in self._read_bases(own["_base_"], chain).items() if key in SECTIONS
        }
        if isinstance(env_cfg := base.get("env_cfg"), Mapping):
            base["env_cfg"] = {key: value for key, value in env_cfg.items() if key not in SHARED_WITH_TEACHER}
        changes = {key: value for key, value in own.items() if key not in ("_base_", "_delete_")}
        return names | {TEACHER: merge(base, changes) | {"_delete_": True}}

    def _read(self, path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
        chain = (*children, path)
        if path in children:
            raise InputError(
                f"_base_ forms a cycle: {' -> '.join(map(str, chain))}. Remove one of these links."
            )
        if len(self.files) >= MAX_FILES:
            raise InputError(f"{chain[0]} inherits from more than {MAX_FILES} files. Merge some of them.")
        self.files.append(path)
        text = _read_text(path)
        read = self._run_python if path.suffix.lower() == ".py" else self._parse_data
        with _naming_the_line(path):
            base, own = read(text, chain)
            own = self.with_teacher(own, chain)
            return {**base, **{name: merge(base.get(name), value) for name, value in own.items()}}

    def _read_bases(self, bases: Any, chain: tuple[Path, ...]) -> dict[str, Any]:
        path = chain[-1]
        names = [bases] if isinstance(bases, str) else bases
        if not isinstance(names, (list, tuple)) or not all(isinstance(name, str) for name in names):
            raise InputError(f"{path}: _base_ must be a path in quotes, or a list of them.")
        merged: dict[str, Any] = {}
        for name in names:
            base = self._read(find_config(name, path.parent, f", the _base_ of {path},"), chain)
            if twice := ", ".join(sorted(merged.keys() & base.keys())):
                raise InputError(f"{path}: two of its bases set {twice}. Let one inherit from the other.")
            merged |= base
        return merged

    def _run_python(self, text: str, chain: tuple[Path, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The names that the file inherits, and those that it sets."""
        self._variables.update(re.findall(r"\b_base_\.(\w+)", text))
        text = _BASE_VALUE.sub(lambda match: '_base_["{}"]'.format(match[1].replace(".", '"]["')), text)
        tree = ast.parse(_fill_in_variables(text, chain[-1]), str(chain[-1]))
        names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
        self._variables.update(node.id for node in names if isinstance(node.ctx, ast.Load))
        bases: Any = []
        for statement in reversed(list(tree.body)):
            match statement:
                case ast.Assign(targets=[ast.Name(id="_base_")], value=value):
                    tree.body.remove(statement)
                    try:
                        bases = ast.literal_eval(value)
                    except (ValueError, TypeError):
                        bases = None
        # While the file runs, `_base_` holds what it inherits, as in `_base_.agent_cfg.gamma`.
        base = ConfigDict(self._read_bases(bases, chain))
        namespace: dict[str, Any] = {"_base_": base}
        exec(compile(tree, str(chain[-1]), "exec"), namespace)
        return base, {
            name: value
            for name, value in namespace.items()
            if name != "_base_" and name[:2] != "__" and not (callable(value) or inspect.ismodule(value))
        }

    def _parse_data(self, text: str, chain: tuple[Path, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
        path = chain[-1]
        # The variables are masked while parsing, since YAML would take their braces for a mapping.
        masked = _FILE_VARIABLE.sub(r"__pyrl_\1__", text)
        if path.suffix.lower() == ".json":
            content = json.loads(masked, object_pairs_hook=_unique_keys)
        else:
            content = yaml.load(masked, _YamlLoader)
        if not isinstance(content, dict):
            raise InputError(f"{path} must hold a mapping of sections, such as agent_cfg and env_cfg.")
        unmasked = re.sub(r"__pyrl_(file[A-Za-z]+)__", r"{{\1}}", json.dumps(_to_plain(content, str(path))))
        own = json.loads(_fill_in_variables(unmasked, path))
        self._variables.update(re.findall(r"(?<![^\r\n])([\w-]+)\s*:\s*&", text))
        self._data_names.update(own)
        return self._read_bases(own.pop("_base_", []), chain), own


def _read_text(path: Path) -> str:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path} is not a config: its name must end in one of {', '.join(_SUFFIXES)}.")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes. Move data out of the config.")
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error


@contextmanager
def _naming_the_line(path: Path) -> Iterator[None]:
    """Whatever a parser or the file's own code raises is a mistake in the file."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        line, cause = lines[-1] if lines else None, f"{type(error).__name__}: {error}"
        if not lines and isinstance(error, RecursionError):
            cause = f"it is nested more than {MAX_NESTING} levels deep"
        elif not lines and isinstance(error, (SyntaxError, json.JSONDecodeError)):
            line, cause = error.lineno, error.msg
        elif not lines and isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            line, cause = error.problem_mark.line + 1, str(error.problem)
        raise InputError(f"{path}{f', line {line}' if line else ''}: {cause}. Fix the config.") from error


def _fill_in_variables(text: str, path: Path) -> str:
    """`{{ fileDirname }}` and its like, and `{{$NAME:default}}` from the environment."""
    parts = dict(
        fileDirname=str(path.parent),
        fileBasename=path.name,
        fileBasenameNoExtension=path.stem,
        fileExtname=path.suffix,
    )

    def path_part(match: re.Match[str]) -> str:
        # Escaped for a string of Python or JSON, so that a file's name never becomes code.
        return re.sub(r"""['"\\{}\x00-\x1f\ud800-\udfff]""", lambda c: f"\\u{ord(c[0]):04x}", parts[match[1]])

    def from_environment(match: re.Match[str]) -> str:
        if value := os.environ.get(match[1], match[2]):
            return value
        raise InputError(f"{path} needs the environment variable {match[1]}. Set it, or give a default.")

    return _ENV_VARIABLE.sub(from_environment, _FILE_VARIABLE.sub(path_part, text))


class _YamlLoader(yaml.SafeLoader):
    """Refuses what PyYAML would silently misread."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        _unique_keys((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        super().flatten_mapping(node)
        # Merges of merges would otherwise double in length at every level.
        latest = {key.value if isinstance(key, yaml.ScalarNode) else key: (key, v) for key, v in node.value}
        node.value = list(latest.values())

    def construct_scalar(self, node: Any) -> Any:
        text = super().construct_scalar(node)
        is_octal = node.tag.endswith(":int") and re.match("[+-]?0[0-9]", text)
        if is_octal or (node.tag.endswith((":int", ":float")) and ":" in text):
            problem = (
                f"YAML would read {text} in base {8 if is_octal else 60}; quote it, or write it as a decimal"
            )
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return text

    def construct_tuple(self, node: yaml.SequenceNode) -> list[Any]:
        return self.construct_sequence(node)


# To PyYAML, 3e-4 and None are text. Here they mean what they do in a Python config or an override.
_FLOAT = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][+-]?[0-9]+$|[+-]\.[0-9]+$")
_YamlLoader.add_implicit_resolver("tag:yaml.org,2002:float", _FLOAT, None)
_YamlLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("None$"), None)
_YamlLoader.add_constructor("tag:yaml.org,2002:python/tuple", _YamlLoader.construct_tuple)


def _unique_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is given twice")
        mapping[key] = value
    return mapping


def _to_plain(value: Any, where: str) -> Any:
    """A copy made of dicts, lists, tuples, numbers and text, which can be saved and sent anywhere."""
    # Counted while copying, since a small YAML file can repeat one anchor billions of times.
    counter = itertools.count(1)

    def copy(item: Any, path: str, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise InputError(f"{where} is nested more than {MAX_NESTING} levels deep. Flatten it.")
        if next(counter) > MAX_VALUES:
            raise InputError(f"{where} holds more than {MAX_VALUES:,} values. Move data out of the config.")
        if isinstance(item, (np.ndarray, np.generic)):
            item = item.tolist()
        if isinstance(item, Mapping):
            if odd := [key for key in item if not isinstance(key, (str, int)) or isinstance(key, bool)]:
                raise InputError(f"{where}: the key {f'{path}.{odd[0]}'[1:]:.200} is not text. Quote it.")
            return {key: copy(entry, f"{path}.{key}", depth + 1) for key, entry in item.items()}
        if isinstance(item, (list, tuple, range)):
            entries = [copy(entry, f"{path}.{index}", depth + 1) for index, entry in enumerate(item)]
            return tuple(entries) if isinstance(item, tuple) else entries
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if item is None or isinstance(item, (str, numbers.Real)):
            return item
        raise InputError(
            f"{where}: {path[1:]} is a {type(item).__name__}, but a config holds only numbers, text, lists "
            "and dicts. Quote text; register a class through custom_imports and give its name."
        )

    return copy(value, "", 0)
