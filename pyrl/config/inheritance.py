"""Merges a config file with its `_base_` files through mmengine.

mmengine has no check for cycles or size, fails on a byte order mark and names temporary files in its
errors. So each file is checked here and copied in a clean form, and mmengine merges the copies.
"""

import ast
import codecs
import json
import re
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config

from pyrl.config import data_files
from pyrl.config.limits import MAX_FILE_BYTES, MAX_FILES
from pyrl.errors import InputError, suggest

BASE_KEY = "_base_"
_SUFFIXES = (".py", *data_files.SUFFIXES)
_FILE_VARIABLE = re.compile(r"\{\{\s*(fileDirname|fileBasename|fileBasenameNoExtension|fileExtname)\s*\}\}")
_MARKED_VARIABLE = re.compile(r"__pyrl_(file[A-Za-z]+)__")
_BASE_VALUE = re.compile(r"\b_base_\.(\w+)")
_YAML_ANCHOR = re.compile(r"^([\w-]+)\s*:\s*&", re.MULTILINE)


@dataclass(frozen=True)
class MergedFiles:
    names: dict[str, Any]
    paths: list[Path]
    # Top-level names that some file reads, to build its sections from.
    helpers: set[str]
    # Top-level names of YAML and JSON files, which have no variables to leave lying about.
    data_names: set[str]


def shipped_folder() -> Path:
    package = Path(__file__).resolve().parent.parent
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def find_config(name: str, beside: Path, named_by: str = "") -> Path:
    """`name` as a path from the folder `beside`, or else as a shipped config such as "ppo_dapg"."""
    shipped = shipped_folder()
    try:
        for candidate in (beside / Path(name).expanduser(), shipped / name, shipped / f"{name}.py"):
            if candidate.is_file():
                return candidate.resolve()
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"The config {name!r:.200}{named_by} cannot be opened: {error}.") from error
    names = [str(path.relative_to(shipped).with_suffix("")) for path in shipped.rglob("*.py")]
    recipes = [recipe for recipe in names if not recipe.startswith(BASE_KEY)]
    raise InputError(
        f"The config {name!r}{named_by} is neither a file nor a shipped config. {suggest(name, recipes)}"
    )


def merge_files(path: Path) -> MergedFiles:
    with tempfile.TemporaryDirectory(prefix="pyrl-config-") as folder:
        copies = _Copies(Path(folder))
        copy = copies.add(path, ())
        try:
            merged = Config.fromfile(str(copy), import_custom_modules=False, lazy_import=False)
        except (Exception, SystemExit) as error:
            raise InputError(copies.explain(error, path)) from error
    return MergedFiles(dict(merged.items()), copies.paths, copies.helpers, copies.data_names)


class _Copies:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._originals: dict[str, Path] = {}
        self.helpers: set[str] = set()
        self.data_names: set[str] = set()

    @property
    def paths(self) -> list[Path]:
        return list(self._originals.values())

    def add(self, path: Path, children: tuple[Path, ...]) -> Path:
        if path in children:
            chain = " -> ".join(str(link) for link in (*children, path))
            raise InputError(f"{BASE_KEY} goes round in a cycle: {chain}. Remove one of these links.")
        if len(self._originals) >= MAX_FILES:
            raise InputError(f"{children[0]} inherits from more than {MAX_FILES} files. Merge some of them.")
        is_python = path.suffix.lower() == ".py"
        copy = self._folder / f"config_{len(self._originals)}{'.py' if is_python else '.json'}"
        self._originals[str(copy)] = path
        text = _read(path)
        self.helpers.update(_BASE_VALUE.findall(text))
        rewrite = self._rewrite_python if is_python else self._rewrite_data
        copy.write_text(rewrite(text, (*children, path)), encoding="utf-8")
        return copy

    def explain(self, error: BaseException, root: Path) -> str:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in self._originals]
        place = f"{self._originals[frames[-1].filename]}, line {frames[-1].lineno}" if frames else root
        return f"{place}: {type(error).__name__}: {error}. Mend the config."

    def _rewrite_data(self, text: str, chain: tuple[Path, ...]) -> str:
        path = chain[-1]
        # Filled in after parsing, since a folder's name may hold what YAML takes for syntax.
        marked = json.dumps(data_files.parse_data_config(_FILE_VARIABLE.sub(r"__pyrl_\1__", text), path))
        content = json.loads(_MARKED_VARIABLE.sub(lambda match: _file_variable(match[1], path), marked))
        self.helpers.update(_YAML_ANCHOR.findall(text))
        self.data_names.update(content)
        if BASE_KEY in content:
            content[BASE_KEY] = self._add_bases(content[BASE_KEY], chain)
        return json.dumps(content)

    def _rewrite_python(self, text: str, chain: tuple[Path, ...]) -> str:
        path = chain[-1]
        text = _FILE_VARIABLE.sub(lambda match: _file_variable(match[1], path), text)
        try:
            tree = ast.parse(text, str(path))
        except SyntaxError as error:
            raise InputError(f"{path}, line {error.lineno}: {error.msg}. Mend the config.") from error
        except (ValueError, RecursionError, MemoryError) as error:
            raise InputError(f"{path} is not Python, or is nested too deeply ({error}).") from error
        names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
        self.helpers.update(node.id for node in names if isinstance(node.ctx, ast.Load))
        for statement in tree.body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value) if name == BASE_KEY:
                    try:
                        bases = ast.literal_eval(value)
                    except (ValueError, TypeError):
                        bases = None
                    return _replace_node(text, value, repr(self._add_bases(bases, chain)))
        return text

    def _add_bases(self, bases: Any, chain: tuple[Path, ...]) -> list[str]:
        path = chain[-1]
        names = [bases] if isinstance(bases, str) else bases
        if not isinstance(names, (list, tuple)) or not all(isinstance(name, str) for name in names):
            raise InputError(f"{path}: {BASE_KEY} must be a path in quotes, or a list of them.")
        found = [find_config(name, path.parent, f", the {BASE_KEY} of {path},") for name in names]
        return [self.add(base, chain).name for base in found]


def _replace_node(text: str, node: ast.expr, replacement: str) -> str:
    """Every line keeps its number, for error messages. Column offsets count UTF-8 bytes."""
    lines = text.encode().split(b"\n")
    first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
    padded = f"({replacement}{chr(10) * (last - first)})".encode()
    lines[first : last + 1] = [lines[first][: node.col_offset] + padded + lines[last][node.end_col_offset :]]
    return b"\n".join(lines).decode()


def _read(path: Path) -> str:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path} is not a config: its name must end in one of {', '.join(_SUFFIXES)}.")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes. Move data out of the config.")
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error
    return re.sub(r"\r\n?", "\n", text)


def _file_variable(name: str, path: Path) -> str:
    """Escaped for a string of Python or JSON, so that a file's name never becomes code."""
    variables = {
        "fileDirname": str(path.parent),
        "fileBasename": path.name,
        "fileBasenameNoExtension": path.stem,
        "fileExtname": path.suffix,
    }
    unsafe = r"""['"\\{}\x00-\x1f\ud800-\udfff]"""
    return re.sub(unsafe, lambda match: f"\\u{ord(match[0]):04x}", variables.get(name, name))
