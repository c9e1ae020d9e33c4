"""Where a run's numbers go: metrics.jsonl, TensorBoard and W&B."""

import json
import math
import os
import secrets
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pyrl.config.schema import Cfg
from pyrl.engine.checkpoints import RunProgress
from pyrl.engine.run_folder import RunFolder
from pyrl.engine.settings import LogSettings
from pyrl.errors import InputError
from pyrl.utils.files import explain_full_disk, write_bytes, write_text

Row = dict[str, float]
_WANDB_ID = ".pyrl-wandb-id"


class MetricsLog:
    def __init__(self, folder: RunFolder, settings: LogSettings, progress: RunProgress, cfg: Cfg) -> None:
        self._path = folder.claim(folder.metrics)
        # Rows after the checkpoint that a run resumes from are about to be made again.
        kept = _complete_lines(self._path)[: progress.rows]
        write_bytes(self._path, b"".join(kept))
        progress.rows = len(kept)
        self._tensorboard: Path | None = None
        with ExitStack() as self._cleanup:
            if settings.tensorboard:
                self._open_tensorboard(folder, progress)
            uses_wandb = settings.wandb is not False
            self._wandb = self._open_wandb(folder, settings, progress, cfg) if uses_wandb else None
            self._cleanup = self._cleanup.pop_all()

    def write(self, row: Row, chart: bool = True) -> None:
        line = json.dumps({key: value if math.isfinite(value) else None for key, value in row.items()})
        with explain_full_disk(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(f"{line}\n")
            file.flush()
            # A checkpoint that counts this row must not reach the disk before it.
            os.fsync(file.fileno())
        values = {key: value for key, value in row.items() if key != "step"}
        # Thinning the charts must not cost them an evaluation.
        chart = chart or any(key.startswith("test/") for key in row)
        if chart and self._tensorboard is not None:
            scalars = [{"tag": key, "simple_value": value} for key, value in values.items()]
            self._chart(step=int(row["step"]), summary={"value": scalars})
        if chart and self._wandb is not None:
            # Left uncommitted, a row would show only when the next one comes.
            self._wandb.log(values, step=int(row["step"]), commit=True)

    def close(self) -> None:
        with explain_full_disk(self._path.parent):
            self._cleanup.close()

    def _open_tensorboard(self, folder: RunFolder, progress: RunProgress) -> None:
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._tensorboard = folder.claim(folder.tensorboard / name)
        self._chart(file_version="brain.Event:2")
        # TensorBoard hides the points that an earlier attempt logged from this step on.
        self._chart(step=progress.reported_step + 1 if progress.rows else 0, session_log={"status": "START"})

    def _chart(self, **event: Any) -> None:
        """SummaryWriter writes from a thread, which meets a full disk with a traceback of its own."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        assert self._tensorboard is not None
        with explain_full_disk(self._tensorboard):
            self._tensorboard.parent.mkdir(exist_ok=True)
            with self._tensorboard.open("ab") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), **event).SerializeToString())

    def _open_wandb(self, folder: RunFolder, settings: LogSettings, progress: RunProgress, cfg: Cfg) -> Any:
        import wandb

        # A resumed run goes on under its id. A new one in the same folder must not, since W&B drops
        # every step below the highest that an id has seen.
        id_file = folder.path / _WANDB_ID
        if not (progress.rows and id_file.is_file()):
            write_text(folder.claim(id_file), secrets.token_hex(8))
        options: dict[str, Any] = {
            "project": "pyrl",
            "name": f"{folder.path.parent.name}/{folder.path.name}",
            "id": id_file.read_text(encoding="utf-8").strip(),
            "resume": "allow",
            "dir": folder.path,
            "config": {**cfg, "seed": progress.seed},
            **(settings.wandb if isinstance(settings.wandb, Mapping) else {}),
        }
        try:
            run = wandb.init(**options)
        except (TypeError, ValueError, wandb.Error) as error:
            raise InputError(
                f"W&B could not start: {str(error).rstrip('.')}. log_cfg.wandb holds the arguments of "
                "wandb.init. Mend them, run `wandb login`, or set WANDB_MODE=offline."
            ) from error
        self._cleanup.callback(run.finish)
        return run


def _complete_lines(path: Path) -> list[bytes]:
    """As bytes, since a damaged line is no reason not to resume."""
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    return [line for line in lines if line.endswith(b"\n")]
