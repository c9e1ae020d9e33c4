"""A run's folder. pyrl lists every file that it writes there, and deletes no other."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pyrl.errors import InputError
from pyrl.files import PARTIAL_PREFIX, explain_full_disk, write_text

VERSION = 1
_MANIFEST = ".pyrl-files"
_NUMBERED = re.compile(r"model_([0-9]+)\.ckpt")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.marker = path / "run.json"
        self.config = path / "config.py"
        self.plan = path / "plan.json"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tf_logs"
        self.models = path / "models"

    def checkpoint(self, label: int | str) -> Path:
        return self.models / f"model_{label}.ckpt"

    def numbered_checkpoints(self) -> dict[int, Path]:
        """By step, in rising order."""
        matches = [(_NUMBERED.fullmatch(path.name), path) for path in self.models.glob("model_*.ckpt")]
        return dict(sorted((int(match[1]), path) for match, path in matches if match))

    def checkpoints_newest_first(self) -> list[Path]:
        final = self.checkpoint("final")
        return [final] * final.exists() + list(self.numbered_checkpoints().values())[::-1]

    def check_version(self) -> None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            version = json.loads(self.marker.read_text(encoding="utf-8"))["version"]
            if version > VERSION:
                raise InputError(f"{self.path} was written by a newer pyrl (format {version}). Upgrade pyrl.")

    @contextmanager
    def locked(self, purpose: str = "train") -> Iterator[None]:
        """The kernel drops the lock when this process ends, so a killed run leaves none behind."""
        lock = FileLock(self.path / f".pyrl-{purpose}.lock", timeout=0)
        try:
            with explain_full_disk(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                lock.acquire()
        except Timeout:
            raise InputError(
                f"Another run is using {self.path}. Wait for it, or give another --work-dir."
            ) from None
        except OSError as error:
            raise InputError(
                f"{self.path} cannot be a work dir: {error.strerror}. Give another --work-dir."
            ) from error
        try:
            yield
        finally:
            lock.release()

    def mark(self) -> None:
        if not self.marker.exists():
            write_text(self.claim(self.marker), json.dumps({"format": "pyrl-run", "version": VERSION}))

    def claim(self, *paths: Path) -> Path:
        """List files as ours, before they are written. Returns the first."""
        with explain_full_disk(self.path), (self.path / _MANIFEST).open("a", encoding="utf-8") as manifest:
            manifest.writelines(f"{path.relative_to(self.path)}\n" for path in paths)
        return paths[0]

    def own_files(self) -> set[Path]:
        manifest = self.path / _MANIFEST
        names = (
            manifest.read_text(encoding="utf-8", errors="replace").splitlines() if manifest.exists() else []
        )
        paths = {
            self.path / name for name in names if not name.startswith("/") and ".." not in Path(name).parts
        }
        return {path for path in paths if path.is_file()}

    def foreign(self, paths: list[Path]) -> list[Path]:
        """Those of `paths` that exist, but that pyrl did not write."""
        own = self.own_files()
        return [path for path in paths if path.exists() and path not in own]

    def remove_own(self, within: Path) -> None:
        """Delete our files at or under `within`, and the folders that this empties."""
        doomed = [path for path in self.own_files() if path.is_relative_to(within)]
        for path in doomed:
            path.unlink()
        emptied = {folder for path in doomed for folder in path.parents if self.path in folder.parents}
        for folder in sorted(emptied, reverse=True):
            with suppress(OSError):
                folder.rmdir()
        if within == self.path:
            (self.path / _MANIFEST).unlink(missing_ok=True)

    def remove_partial_files(self) -> None:
        """What a killed training run left half written."""
        for pattern in ("", "models/", "eval_*/", "eval_*/videos/"):
            for path in self.path.glob(f"{pattern}{PARTIAL_PREFIX}*"):
                path.unlink()

    def prune_checkpoints(self, keep: int) -> None:
        own = self.own_files()
        for path in [path for path in self.numbered_checkpoints().values() if path in own][:-keep]:
            path.unlink()
