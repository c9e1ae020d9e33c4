"""Exports any set that pyrl reads to LeRobot or RLDS."""

import json
import logging
import os
import shutil
from contextlib import closing, suppress
from pathlib import Path

from pyrl.data.data_sets.data_set import AGAIN
from pyrl.data.data_sets.exporter import Exporter
from pyrl.data.data_sets.lerobot_writer import LeRobotExporter
from pyrl.data.data_sets.rlds_writer import RldsExporter
from pyrl.data.data_sets.selection import Selected
from pyrl.demos.cache import digest
from pyrl.demos.importing import recipe
from pyrl.demos.parts import Room, Tally, parts_folder
from pyrl.errors import InputError
from pyrl.utils.files import PARTIAL_PREFIX, check_writable, stamp, unused_name, write_text
from pyrl.utils.pool import in_processes
from pyrl.utils.progress import progress_bar

logger = logging.getLogger(__name__)

EXPORTERS: dict[str, type[Exporter]] = {"lerobot": LeRobotExporter, "rlds": RldsExporter}
# ManiSkill's control rate, for sources that record none.
DEFAULT_FPS = 20.0
_RECEIPT = "pyrl/receipt.json"


def export_data_set(
    selected: Selected,
    output: Path,
    kind: str,
    *,
    fps: float | None = None,
    num_procs: int = 1,
    force: bool = False,
) -> Tally:
    """The folder gets its name once it is whole. Until then, a second attempt carries on from the first."""
    check_writable(output)
    output = output.resolve()
    made_from = digest(repr((recipe(selected), kind, fps)))
    _check_output(output, selected.path.resolve(), made_from, force)
    if kind == "lerobot" and not (fps or selected.source.fps):
        logger.info("%s records no rate, so %g Hz is written. --fps sets it.", selected.path, DEFAULT_FPS)
    exporter = EXPORTERS[kind](selected, output.name, fps or selected.source.fps or DEFAULT_FPS)
    selected.source.check(selected.count)
    with parts_folder(output, made_from) as parts:
        exporter.place(parts)
        if done := len(list(parts.glob("[0-9]*.json"))):
            logger.info("Carrying on with %s: %d episodes are done.", output, done)
        reports, room = [], Room(output, parts, selected.count, done)
        results = in_processes(exporter.export_episode, range(selected.count), num_procs)
        with closing(results), progress_bar("Exporting", selected.count) as bar:
            for report in results:
                reports += [report] if report["steps"] else []
                room.after(report.get("bytes", 0))
                bar.advance()
        if not reports:
            raise InputError(f"{selected.path} holds no episode with a step. {AGAIN}")
        for leftover in list(exporter.folder.rglob(f"{PARTIAL_PREFIX}*")):
            leftover.unlink()
        exporter.finish(reports)
        exporter.write_about(reports)
        receipt = {"recipe": made_from, "files": _fingerprint(exporter.folder)}
        write_text(exporter.folder / _RECEIPT, json.dumps(receipt))
        _clear(output, parts)
        exporter.folder.replace(output)
    return Tally(len(reports), selected.count - len(reports), sum(report["steps"] for report in reports))


def _check_output(output: Path, source: Path, made_from: str, force: bool) -> None:
    if source.is_relative_to(output) or (source.is_dir() and output.is_relative_to(source)):
        raise InputError(f"Writing {output} would change the input {source}. Choose a folder apart from it.")
    if not output.exists() or _is_empty(output):
        return
    if not output.is_dir():
        raise InputError(f"{output} is a file, where a folder is to be written. Choose another name.")
    if not (output / _RECEIPT).exists():
        raise InputError(f"{output} is not empty, and is no export of pyrl's. Choose a new or empty folder.")
    if not force and (earlier := _origin_of(output)) != made_from:
        why = "was made from other inputs or settings" if earlier else "was edited"
        raise InputError(f"{output} exists, and {why}. Choose another name, or add --force to replace it.")


def _clear(output: Path, parts: Path) -> None:
    """Only an untouched export is deleted. Anything else may hold the user's own files."""
    if not output.exists() or _is_empty(output):
        return
    if _origin_of(output):
        shutil.rmtree(parts / "replaced", ignore_errors=True)
        output.rename(parts / "replaced")
    else:
        kept = output.rename(unused_name(output))
        logger.warning("%s held files that pyrl did not write. They are now in %s.", output, kept.name)


def _is_empty(folder: Path) -> bool:
    return folder.is_dir() and not os.listdir(folder)  # noqa: PTH208


def _origin_of(folder: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        receipt = json.loads((folder / _RECEIPT).read_bytes())
        if receipt["files"] == _fingerprint(folder):
            return str(receipt["recipe"])
    return None


def _fingerprint(folder: Path) -> str:
    files = (path for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir())
    return digest(repr([(str(p.relative_to(folder)), stamp(p)) for p in files if p != folder / _RECEIPT]))
