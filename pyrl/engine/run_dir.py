"""A run's folder. pyrl lists every file that it writes there, and deletes or replaces no other."""

import filecmp
import json
import logging
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pyrl.errors import InputError
from pyrl.utils.files import PARTIAL_PREFIX, explain_full_disk, unused_name, write_bytes, write_text

logger = logging.getLogger(__name__)

VERSION = 1
# A line is a file's name. A later line may add, after a tab, a seal of its content, or that it is gone.
_MANIFEST = ".pyrl-files"
_GONE = "gone"
_SEALED_BYTES = 2**20
_EVALUATION = re.compile(r"eval_([0-9]+)")
_NUMBERED = re.compile(r"model_([0-9]+)\.ckpt")


class RunDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.marker = path / "run.json"
        self.config = path / "config.py"
        self.plan = path / "plan.json"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tf_logs"
        self.models = path / "models"
        self.manifest = path / _MANIFEST

    @property
    def teacher(self) -> "RunDir":
        """The run that `teacher_cfg` describes."""
        return RunDir(self.path / "teacher")

    def merged_config(self) -> Path:
        """Of the latest training. It is beside config.py if that file was the training's input."""
        stamp = max((path.name for path in self.path.glob("*-train.log")), default="").partition("-")[0]
        return beside if (beside := self.path / f"{stamp}-config.py").is_file() else self.config

    def checkpoint(self, label: int | str) -> Path:
        return self.models / f"model_{label}.ckpt"

    def replay(self, rank: int, ranks: int) -> Path:
        return self.models / f"replay_{rank}_of_{ranks}.pt"

    def regression(self, test_name: str) -> Path:
        return self.path / f"{test_name}-regression.json"

    def evaluations(self) -> dict[Path, int]:
        """The folders of training's own evaluations, each with its step."""
        matches = [(path, _EVALUATION.fullmatch(path.name)) for path in self.path.glob("eval_*")]
        return {path: int(match[1]) for path, match in matches if match}

    def numbered_checkpoints(self) -> dict[int, Path]:
        """By step, in rising order."""
        matches = [(_NUMBERED.fullmatch(path.name), path) for path in self.models.glob("model_*.ckpt")]
        return dict(sorted((int(match[1]), path) for match, path in matches if match))

    def checkpoints_newest_first(self) -> list[Path]:
        final = self.checkpoint("final")
        return [final] * final.exists() + list(self.numbered_checkpoints().values())[::-1]

    def described(self, key: str) -> int | None:
        """The "version" or the "seed" in run.json."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            return int(json.loads(self.marker.read_text(encoding="utf-8"))[key])
        return None

    def check_version(self) -> None:
        if (version := self.described("version") or 0) > VERSION:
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

    def mark(self, seed: int | None = None) -> None:
        """Training gives its seed. An evaluation leaves an existing run.json as it is."""
        if seed is not None or not os.path.lexists(self.marker):
            content = {"format": "pyrl-run", "version": VERSION, "seed": seed}
            write_text(self.claim(self.marker), json.dumps(content))

    def claim(self, path: Path) -> Path:
        """List a file as ours, before it is written."""
        self._list(path)
        return path

    def foreign(self, paths: Iterable[Path]) -> list[Path]:
        """What stands where one of `paths` or its folder is to go, and was not written by pyrl."""
        listed, paths = self._listed(), list(paths)
        folders = {parent for path in paths for parent in path.parents if self.path in parent.parents}
        return [path for path in sorted(folders) if os.path.lexists(path) and not path.is_dir()] + [
            path for path in paths if os.path.lexists(path) and not (path in listed and path.is_file())
        ]

    def own_files(self, *within: Path) -> list[Path]:
        """Those at or under one of `within` that pyrl wrote, and that nobody is known to have edited."""
        return [
            path
            for path, seal in self._listed().items()
            if any(map(path.is_relative_to, within)) and path.is_file() and (not seal or seal == _seal(path))
        ]

    def write(self, path: Path, text: str | bytes, keep_earlier: bool = False) -> None:
        """Write a small file. One that was edited is set aside, and with `keep_earlier` any that differs."""
        content = text.encode() if isinstance(text, str) else text
        if os.path.lexists(path) and (
            not self.own_files(path) or (keep_earlier and path.read_bytes() != content)
        ):
            self._set_aside(path)
        write_bytes(self.claim(path), content)
        self._list(path, _seal(path))

    @contextmanager
    def staged(self, directory: Path, keep_earlier: bool) -> Iterator[Path]:
        """Give a folder to fill. Only when the block succeeds do its files take over `directory`.

        With `keep_earlier`, our files there move to a numbered folder, unless the new ones are the same.
        """
        stage = directory / f"{PARTIAL_PREFIX}results"
        shutil.rmtree(stage, ignore_errors=True)
        try:
            yield stage
            new = {directory / path.relative_to(stage): path for path in stage.rglob("*") if path.is_file()}
            old = self.own_files(directory)
            if keep_earlier and not all(path in new and filecmp.cmp(path, new[path], False) for path in old):
                self.move_own(old, directory, unused_name(directory))
            else:
                self.remove(old)
            # Whoever finds summary.json finds the rest.
            for path in sorted(new, key=lambda path: path.name == "summary.json"):
                if os.path.lexists(path):
                    self._set_aside(path)
                path.parent.mkdir(exist_ok=True)
                self._list(self.claim(path), _seal(new[path]))
                new[path].replace(path)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
            self._remove_empty_folders([stage])

    def move(self, path: Path, target: Path, seal: str = "") -> None:
        """Rename one of our files."""
        self._list(self.claim(target), seal)
        with explain_full_disk(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)
        self._list(path, _GONE)

    def move_own(self, paths: list[Path], source: Path, target: Path) -> None:
        for path in paths:
            self.move(path, target / path.relative_to(source), _seal(path))
        self._remove_empty_folders(paths)
        logger.info("The earlier results in %s are now in %s.", source, target)

    def remove(self, paths: list[Path]) -> None:
        """Delete some of our files, and the folders that this empties."""
        for path in paths:
            path.unlink()
            self._list(path, _GONE)
        self._remove_empty_folders(paths)

    def remove_partial_files(self) -> None:
        """What a killed training run left half written."""
        for folder in (self.path, self.models, *self.evaluations()):
            for path in list(folder.glob(f"{PARTIAL_PREFIX}*")):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def prune_checkpoints(self, keep: int) -> None:
        own = self.own_files(self.models)
        self.remove([path for path in self.numbered_checkpoints().values() if path in own][:-keep])

    def _set_aside(self, path: Path) -> None:
        target = unused_name(path, path.suffix)
        self.move(path, target, _seal(path)) if self.own_files(path) else path.rename(target)
        logger.warning("%s is written anew. What it held is now in %s.", path, target.name)

    def _remove_empty_folders(self, paths: list[Path]) -> None:
        folders = {folder for path in paths for folder in path.parents if self.path in folder.parents}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):
                folder.rmdir()

    def _list(self, path: Path, seal: str = "") -> None:
        with explain_full_disk(self.path), self.manifest.open("a", encoding="utf-8") as manifest:
            manifest.write(f"{path.relative_to(self.path)}\t{seal}".rstrip("\t") + "\n")

    def _listed(self) -> dict[Path, str]:
        text = self.manifest.read_text(encoding="utf-8", errors="replace") if self.manifest.exists() else ""
        seals = dict(line.partition("\t")[::2] for line in text.splitlines())
        return {
            self.path / name: seal
            for name, seal in seals.items()
            if seal != _GONE and not name.startswith("/") and ".." not in Path(name).parts
        }


def _seal(path: Path) -> str:
    """From the content, since a copied run has other times. Of a large file, the start and the size."""
    with path.open("rb") as file:
        return f"{path.stat().st_size}-{zlib.crc32(file.read(_SEALED_BYTES)):08x}"
