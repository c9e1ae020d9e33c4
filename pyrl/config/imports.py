"""`custom_imports`: the user's modules, imported in every process of a run."""

import importlib
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pyrl.errors import InputError


@dataclass(frozen=True)
class CustomImports:
    imports: str | Sequence[str] = ()
    allow_failed_imports: bool = False
    # Folders added to the import path.
    paths: Sequence[str] = ()

    @property
    def modules(self) -> list[str]:
        return [self.imports] if isinstance(self.imports, str) else list(self.imports)

    def found_in(self, folders: Sequence[Path]) -> "CustomImports":
        """Add those of `folders` that hold one of the modules, so a saved config finds them again."""
        tops = [module.partition(".")[0] for module in self.modules]
        holding = [
            f for f in folders if any((f / top).is_dir() or (f / f"{top}.py").is_file() for top in tops)
        ]
        paths = [str(Path(path).expanduser().resolve()) for path in [*self.paths, *map(str, holding)]]
        return replace(self, paths=list(dict.fromkeys(paths)))

    def apply(self) -> None:
        sys.path[:0] = [path for path in self.paths if path not in sys.path]
        importlib.invalidate_caches()
        for module in self.modules:
            try:
                importlib.import_module(module)
            except Exception as error:
                if not (self.allow_failed_imports and isinstance(error, ImportError)):
                    raise InputError(_explain(module, error)) from error


def _explain(module: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
        return (
            f"custom_imports names {module!r}, which was not found. Put it beside the config, "
            "install it, or list its folder in custom_imports.paths."
        )
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
    cause = f"{type(error).__name__}: {error}{place}"
    return f"custom_imports: importing {module!r} raised {cause}. Fix that module."
