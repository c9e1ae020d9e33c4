"""Where a run's metrics go: metrics.jsonl, TensorBoard, W&B and the console."""

import json
import logging
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyrl.config.schema import Cfg
from pyrl.engine.hooks.base import Hook, RunInfo, RunResult
from pyrl.engine.metrics import Row
from pyrl.engine.plan import reaches_multiple
from pyrl.engine.run_dir import RunDir
from pyrl.errors import InputError
from pyrl.utils.background import background
from pyrl.utils.files import explain_full_disk, write_bytes, write_text
from pyrl.utils.progress import Bar, console, innermost_bar, progress_bar

if TYPE_CHECKING:
    from pyrl.engine.config import RunConfig

logger = logging.getLogger(__name__)

_WANDB_ID = ".pyrl-wandb-id"
_SECONDS_OF_SILENCE = 30.0

# The steps of the iteration so far, and what is being done.
UnderWay = Callable[[], tuple[int, str]]


def build_loggers(config: "RunConfig", under_way: UnderWay = lambda: (0, "")) -> list[Hook]:
    loggers: list[Hook] = [JsonLogger()]
    if config.log.tensorboard:
        loggers.append(TensorBoardLogger(config.train.n_log))
    if config.log.wandb is not False:
        loggers.append(WandbLogger(config.train.n_log, {} if config.log.wandb is True else config.log.wandb))
    return [*loggers, ConsoleLogger(config, under_way)]


class JsonLogger(Hook):
    def __init__(self) -> None:
        # Lines that were lost from the file, as when it was deleted between two attempts.
        self._lost = 0

    def before_run(self, run: RunInfo) -> None:
        folder = RunDir(run.work_dir)
        self._path = folder.claim(folder.metrics)
        # As bytes, since a damaged line is no reason not to resume.
        lines = self._path.read_bytes().splitlines(keepends=True) if self._path.exists() else []
        # Those after the checkpoint that a run resumes from are about to be made again.
        kept = [line for line in lines if line.endswith(b"\n")][: run.iterations - self._lost]
        write_bytes(self._path, b"".join(kept))
        self._lost = run.iterations - len(kept)

    def after_iteration(self, step: int, metrics: Row) -> None:
        line = json.dumps({key: value if math.isfinite(value) else None for key, value in metrics.items()})
        with explain_full_disk(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(f"{line}\n")

    def after_checkpoint(self, step: int, path: Path) -> None:
        # The checkpoint counts the lines so far, so they should survive a power cut with it.
        with explain_full_disk(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())

    def state_dict(self) -> dict[str, Any]:
        return {"lost": self._lost}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._lost = state["lost"]


class _PeriodicLogger(Hook):
    """Writes every `period` steps, and also after cloning and at the end."""

    def __init__(self, period: int | None) -> None:
        self._period = period

    def before_run(self, run: RunInfo) -> None:
        self._step, self._total_steps = run.step, run.total_steps

    def _is_due(self, step: int) -> bool:
        before, self._step = self._step, step
        return (
            not self._period
            or step in (before, self._total_steps)
            or reaches_multiple(before, step, self._period)
        )


class _ChartLogger(_PeriodicLogger):
    def after_iteration(self, step: int, metrics: Row) -> None:
        # Thinning the charts must not cost them an evaluation.
        if self._is_due(step) or any(key.startswith("test/") for key in metrics):
            self._chart(step, {key: value for key, value in metrics.items() if key != "step"})

    def _chart(self, step: int, values: Row) -> None:
        raise NotImplementedError


class TensorBoardLogger(_ChartLogger):
    def before_run(self, run: RunInfo) -> None:
        super().before_run(run)
        folder = RunDir(run.work_dir)
        self._path = folder.claim(folder.tensorboard / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}")
        self._write(file_version="brain.Event:2")
        # TensorBoard hides the points that an earlier attempt logged from this step on.
        self._write(step=run.step + 1 if run.iterations else 0, session_log={"status": "START"})

    def _chart(self, step: int, values: Row) -> None:
        self._write(
            step=step, summary={"value": [{"tag": key, "simple_value": values[key]} for key in values]}
        )

    def _write(self, **event: Any) -> None:
        """SummaryWriter writes from a thread, which meets a full disk with a traceback of its own."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with explain_full_disk(self._path):
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), **event).SerializeToString())


class WandbLogger(_ChartLogger):
    def __init__(self, period: int | None, options: Cfg) -> None:
        super().__init__(period)
        self._options = options
        self._run: Any = None

    def before_run(self, run: RunInfo) -> None:
        import wandb

        super().before_run(run)
        # A resumed run goes on under its id. A new one in the same folder must not, since W&B drops
        # every step below the highest that an id has seen.
        self._folder, id_file = run.work_dir, run.work_dir / _WANDB_ID
        if not (run.iterations and id_file.is_file()):
            write_text(RunDir(run.work_dir).claim(id_file), secrets.token_hex(8))
        options: dict[str, Any] = {
            "project": "pyrl",
            "name": f"{run.work_dir.parent.name}/{run.work_dir.name}",
            "id": id_file.read_text(encoding="utf-8").strip(),
            "resume": "allow",
            "dir": run.work_dir,
            "config": {**run.config, "seed": run.seed},
            **self._options,
        }
        try:
            self._run = wandb.init(**options)
        except (TypeError, ValueError, wandb.Error) as error:
            raise InputError(
                f"W&B could not start: {str(error).rstrip('.')}. log_cfg.wandb holds the arguments of "
                "wandb.init. Correct them, run `wandb login`, or set WANDB_MODE=offline."
            ) from error

    def _chart(self, step: int, values: Row) -> None:
        # Left uncommitted, a row would show only when the next one comes.
        self._run.log(values, step=step, commit=True)

    def close(self) -> None:
        if self._run is not None:
            with explain_full_disk(self._folder):
                self._run.finish()


class ConsoleLogger(_PeriodicLogger):
    """A progress bar on a terminal, and a line for each iteration anywhere else."""

    def __init__(self, config: "RunConfig", under_way: UnderWay = lambda: (0, "")) -> None:
        super().__init__(config.train.print_steps)
        self._under_way = under_way
        self._info_modes = config.train.info_modes
        self._labels = {"env/rewards_mean": "reward", **config.algorithm.console_metrics}
        stats = config.train.ep_stats_cfg if config.rollout and config.rollout.with_info else None
        self._awaited_info = list(stats.info_keys_mode) if stats else []
        self._bar: Bar | None = None
        self._cleanup = ExitStack()

    def before_run(self, run: RunInfo) -> None:
        super().before_run(run)
        # Cloning has a bar of its own, and would spoil this one's estimate.
        if not (run.algorithm and run.algorithm.is_pretraining):
            self._open_bar()

    def after_iteration(self, step: int, metrics: Row) -> None:
        bar, steps = self._bar or self._open_bar(), step - self._step
        self._name_absent_info(metrics)
        if steps:
            note = self._note(metrics)
            bar.advance(steps, note)
            # On a terminal the bar says all this, and the line goes to the log file alone.
            level = logging.INFO if self._is_due(step) and not console().is_terminal else logging.DEBUG
            logger.log(level, "Step %s/%s  %s  %s", f"{step:,}", f"{self._total_steps:,}", bar.eta(), note)

    def after_run(self, result: RunResult) -> None:
        self._cleanup.close()

    def close(self) -> None:
        self._cleanup.close()

    def _open_bar(self) -> Bar:
        bar = progress_bar("Training", self._total_steps, done=self._step, lines=False)
        self._bar = self._cleanup.enter_context(bar)
        self._bar.under_way = self._under_way
        if not (console().is_terminal or self._period):
            closed = threading.Event()
            self._cleanup.enter_context(background(self._break_silence, self._bar, closed))
            self._cleanup.callback(closed.set)
        return self._bar

    def _break_silence(self, bar: Bar, closed: threading.Event) -> None:
        """An iteration may take many minutes, in which a log file should still move."""
        step = self._step
        while not closed.wait(_SECONDS_OF_SILENCE):
            if step == self._step and innermost_bar() is bar:
                logger.info("%s", bar.line().removesuffix(f"  {bar.note}"))
            step = self._step

    def _note(self, row: Row) -> str:
        parts = [f"{row['steps_per_second']:,.0f} steps/s"]
        for key, (shown, _, detail) in self._info_modes.items():
            if shown and f"env/{key}_mean" in row:
                extremes = f" ({row[f'env/{key}_min']:.2f} to {row[f'env/{key}_max']:.2f})"
                parts.append(f"{key} {row[f'env/{key}_mean']:.2f}{extremes if detail == 'all' else ''}")
        parts += [f"{label} {row[key]:.4g}" for key, label in self._labels.items() if key in row]
        return "  ".join(parts)

    def _name_absent_info(self, row: Row) -> None:
        """Only episodes can show which keys the env's `info` has."""
        if "env/lens_mean" not in row:
            return
        for key in self._awaited_info:
            if f"env/{key}_mean" not in row:
                logger.warning(
                    "train_cfg.ep_stats_cfg.info_keys_mode.%s has no effect so far: the info of the first "
                    "episodes has no such key. Check its spelling.",
                    key,
                )
        self._awaited_info = []
