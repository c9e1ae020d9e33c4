"""`pyrl sweep` from top to bottom: check every setting, make the demonstrations, run, and report."""

import json
import logging
import os
import shlex
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import psutil

from pyrl.config.load import load_config
from pyrl.config.schema import Cfg
from pyrl.config.text import config_source, differences, read_saved_config
from pyrl.engine.run_dir import RunDir
from pyrl.errors import InputError, Problems, PyrlError, RunError
from pyrl.launch.cores import cpu_shares
from pyrl.launch.options import RunOptions
from pyrl.report.runs import read_history
from pyrl.report.study import ReportOptions, Study
from pyrl.report.table import as_text
from pyrl.study import slots
from pyrl.study.board import Board, Entry
from pyrl.study.grid import Setting, Trial, make_trials, parse_grid
from pyrl.study.packing import Packing, Resources, pack
from pyrl.study.slots import Checked, Outcome, Slot, Task
from pyrl.utils.files import check_writable, short_path, unused_name
from pyrl.utils.progress import progress_bar

logger = logging.getLogger(__name__)

T = TypeVar("T")

REPORT_FILES = ("report.html", "table.md", "table.csv", "table.tex", "curves.pdf", "curves.svg")
_VERSION = 1
_SECONDS_TO_SAVE = 30.0


@dataclass(frozen=True)
class SweepOptions:
    config: str
    work_dir: Path
    grid: Sequence[str] = ()
    seeds: Sequence[int] = (0,)
    cfg_options: Sequence[str] = ()
    resources: Resources = field(default_factory=Resources)
    # A run that cannot continue exactly starts again, if it has trained for less than this.
    redo_minutes: float = 10.0
    debug: bool = False


class Sweep:
    """The constructor refuses what can be seen at once, and `check` the rest. Neither writes anything."""

    def __init__(self, options: SweepOptions, cleanup: ExitStack) -> None:
        self.options, self._cleanup = options, cleanup
        self.folder = RunDir(options.work_dir.absolute())
        self._record = self.folder.path / "sweep.json"
        self.grid = parse_grid(options.grid)
        # So that a mistake in the config itself is not blamed on the grid.
        self._source = config_source(load_config(options.config, options.cfg_options))
        self._earlier_source = self._source
        self.trials = make_trials(options.config, options.cfg_options, self.grid, options.seeds)
        self.packing = self._pack_as_before()
        for trial in self.trials:
            self._require_own(trial)
        if self._earlier_source != self._source and any(self.folder.path.glob("*/metrics.jsonl")):
            raise InputError(
                f"{self.folder.path} holds a sweep of another config. Give the same config and --cfg-options "
                "to continue that sweep, or another --work-dir."
            )
        self.checked: dict[Setting, Checked] = {}
        self._slots: list[Slot] = []
        self._is_locked = False

    def run_dir(self, trial: Trial) -> RunDir:
        return RunDir(self.folder.path / trial.name)

    def is_done(self, trial: Trial) -> bool:
        return self.run_dir(trial).checkpoint("final").is_file()

    def check(self) -> None:
        """Each setting is checked as --dry-run checks a run. What all have in common is said once."""
        pending = [trial for trial in self.trials if not self.is_done(trial)]
        firsts = list({trial.setting: trial for trial in reversed(pending)}.values())[::-1]
        errors: dict[str, list[Setting]] = {}
        with progress_bar("Checking", len(firsts)) as bar:
            for trial, outcome in self._work(
                firsts, lambda trial, slot: self._task(slots.check, trial, slot)
            ):
                bar.advance()
                if outcome.error is None:
                    self.checked[trial.setting] = outcome.result
                else:
                    errors.setdefault(str(outcome.error), []).append(trial.setting)
        self._refuse(errors, len(firsts))
        self._require_effect()
        messages = (message for checked in self.checked.values() for message in checked.messages)
        for text in dict.fromkeys(text for level, text in messages if level >= logging.WARNING):
            logger.warning("%s", text)
        largest = max((checked.memory for checked in self.checked.values()), default=1)
        fitting = max(1, int(psutil.virtual_memory().available // largest))
        if self.options.resources.jobs is None and fitting < self.packing.jobs:
            logger.info("Memory leaves room for only %d run(s) at once. --jobs overrides that.", fitting)
            self.packing = replace(self.packing, jobs=fitting)

    def plan(self) -> dict[str, Any]:
        runs = [
            {
                "name": trial.name,
                "work_dir": str(self.run_dir(trial).path),
                "seed": trial.seed,
                "cfg_options": list(trial.setting.overrides),
                "state": "done" if self.is_done(trial) else "begun" if self._has_begun(trial) else "new",
                "plan": self.checked[trial.setting].plan if trial.setting in self.checked else None,
            }
            for trial in self.trials
        ]
        packing = self.packing
        return {
            "jobs": packing.jobs,
            "cores_per_run": packing.cores_per_run,
            "gpus": packing.gpu_sets,
            "runs": runs,
        }

    def lock(self) -> None:
        if self._is_locked:
            return
        self._is_locked = True
        try:
            self._cleanup.enter_context(self.folder.locked("sweep"))
        except InputError as error:
            raise InputError(str(error).replace("Another run", "Another sweep")) from None

    def run(self) -> None:
        """A run that fails does not stop the others."""
        self.lock()
        record = {
            "format": "pyrl-sweep",
            "version": _VERSION,
            "grid": sorted(self.grid),
            "config": self._source,
        }
        self.folder.write(self._record, json.dumps(record | {"cores_per_run": self.packing.cores_per_run}))
        self._make_demos()
        entries = {t: Entry(self.run_dir(t), "done" if self.is_done(t) else "waiting") for t in self.trials}
        pending = [trial for trial, entry in entries.items() if entry.state == "waiting"]
        board, failures = Board(list(entries.values()), self.packing.jobs), {}
        for trial, entry in entries.items():
            if trial in pending:
                self._redo_if_inexact(trial)
            entry.read_score()

        def begin(trial: Trial, slot: int) -> Task:
            board.change(entries[trial], "running")
            return replace(self._task(slots.train, trial, slot), log=self._log(trial.name))

        def follow(trial: Trial, slot: Slot) -> None:
            entries[trial].status = slot.status
            entries[trial].read_score()

        with board.shown():
            for trial, outcome in self._work(pending, begin, follow):
                board.change(entries[trial], "done" if outcome.error is None else "failed")
                if outcome.error is not None:
                    failures[trial.name] = str(outcome.error).partition("\n")[0]
        self._report()
        if failures:
            lines = [f"  - {name}: {cause:.300}" for name, cause in failures.items()]
            logs = short_path(self.folder.path / "logs")
            first = f"{len(failures)} of {len(entries)} runs failed. Their output is in {logs}."
            raise RunError("\n".join([f"{first} The same command tries them again.", *lines]))

    def _work(
        self,
        items: Sequence[T],
        task_of: Callable[[T, int], Task],
        follow: Callable[[T, Slot], None] = lambda *_: None,
    ) -> Iterator[tuple[T, Outcome]]:
        """Give each free slot the next item. On any way out, the tasks under way get to save."""
        waiting, busy = deque(items), dict[Slot, T]()
        try:
            while waiting or busy:
                for index in range(self.packing.jobs):
                    if waiting and (slot := self._slot(index)) not in busy:
                        busy[slot] = waiting.popleft()
                        slot.start(task_of(busy[slot], index))
                ready = wait([slot.channel for slot in busy])
                for slot in [slot for slot in busy if slot.channel in ready]:
                    if (outcome := slot.receive()) is None:
                        follow(busy[slot], slot)
                    else:
                        yield busy.pop(slot), outcome
        finally:
            stopping, deadline = [slot for slot in busy if slot.stop()], time.monotonic() + _SECONDS_TO_SAVE
            while stopping and (ready := wait([s.channel for s in stopping], deadline - time.monotonic())):
                stopping = [slot for slot in stopping if slot.channel not in ready or not slot.receive()]

    def _slot(self, index: int) -> Slot:
        if index == len(self._slots) or not self._slots[index].is_alive:
            self._slots[index : index + 1] = [Slot()]
            self._cleanup.callback(self._slots[index].close)
        return self._slots[index]

    def _task(self, work: Callable[[Cfg, RunOptions], Any], trial: Trial, slot: int) -> Task:
        is_training = work is slots.train
        options = RunOptions(
            work_dir=self.run_dir(trial).path,
            auto_resume=is_training and self._has_begun(trial),
            seed=trial.seed,
            gpu_ids=self.packing.gpus(slot),
            device=self.options.resources.device,
            debug=self.options.debug,
        )
        # The config as it was checked, even if its file is edited meanwhile.
        return Task(work, trial.setting.cfg, options, self.packing.cpus(slot))

    def _make_demos(self) -> None:
        """With all the cores, and before any run, which would otherwise wait for the one that records."""
        lacking = {
            t.setting: t
            for t in self.trials
            if t.setting in self.checked and self.checked[t.setting].lacks_demos
        }
        made: list[Any] = []
        for setting, trial in lacking.items():
            agent = setting.cfg["agent_cfg"]
            source = [agent["type"], agent.get("demo_replay_cfg")]
            source += [setting.cfg.get(name) for name in ("env_cfg", "replay_cfg", "expert_replay_cfg")]
            if source in made:
                continue
            made.append(source)
            task = replace(
                self._task(slots.make_demos, trial, 0), cpus=cpu_shares([0])[0], log=self._log("demos")
            )
            with progress_bar("Demonstrations", 100) as bar:

                def follow(_: Task, slot: Slot) -> None:
                    if status := slot.status:
                        bar.advance(100 * status.done // max(1, status.total) - bar.done, status.description)

                [(_, outcome)] = self._work([task], lambda task, _: task, follow)
            # Its runs will meet the same error, and be listed with it, while the other settings go on.
            if outcome.error is not None:
                logger.warning("The demonstrations of %s could not be made. %s", trial.name, outcome.error)

    def _redo_if_inexact(self, trial: Trial) -> None:
        """So that a sweep that was interrupted ends with the same numbers as one that was not."""
        folder = self.run_dir(trial)
        if self.checked[trial.setting].resumes_exactly or not _has_checkpoints(folder):
            return
        seconds = read_history(folder.metrics, ()).seconds if folder.metrics.is_file() else 0
        if seconds >= 60 * self.options.redo_minutes:
            logger.info(
                "%s continues, but not exactly as an unbroken run would. See --redo-minutes.", trial.name
            )
            return
        with folder.locked():
            earlier = folder.own_files(
                folder.metrics,
                folder.tensorboard,
                folder.models,
                *folder.evaluations(),
                *(path.parent for path in folder.path.glob("*/summary.json")),
            )
            folder.move_own(earlier, folder.path, unused_name(folder.path / "attempt"))

    def _report(self) -> None:
        if not any(self.run_dir(trial).metrics.is_file() for trial in self.trials):
            return
        study, written = Study([(None, self.folder.path)], ReportOptions()), []
        for name in REPORT_FILES:
            # With no score there is only the page.
            with suppress(InputError):
                self.folder.write(self.folder.path / name, study.render(Path(name).suffix))
                written.append(name)
        here = short_path(self.folder.path)
        print(f"\n{as_text(study.table())}\n\nFiles in {here}:\n  {'  '.join(written)}\nNext:")
        for command in (["eval", here], ["report", here, "--test", "-o", "table.tex"]):
            print(f"  {shlex.join(['pyrl', *command])}")

    def _pack_as_before(self) -> Packing:
        """Sizes such as num_procs="auto" follow a run's cores, so those must stay the same within a study."""
        asked, folder = self.options.resources, self.folder
        check_writable(self._record)
        if folder.marker.exists() or folder.metrics.exists():
            raise InputError(f"{folder.path} is a run's own folder. Give another --work-dir.")
        if not os.path.lexists(self._record):
            return pack(len(self.trials), asked)
        try:
            record = json.loads(self._record.read_bytes())
            keys, cores, version = (
                list(map(str, record["grid"])),
                int(record["cores_per_run"]),
                record["version"],
            )
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(
                f"{self._record} is not that of a pyrl sweep. Give another --work-dir."
            ) from None
        self._earlier_source = record.get("config", self._source)
        if version != _VERSION:
            raise InputError(f"{folder.path} was written by a newer pyrl (format {version}). Upgrade pyrl.")
        if keys != sorted(self.grid):
            raise InputError(
                f"{folder.path} holds a sweep over {', '.join(keys) or 'seeds alone'}. Give the same keys to "
                "continue it, or another --work-dir."
            )
        return pack(len(self.trials), replace(asked, cores_per_run=asked.cores_per_run or cores))

    def _require_own(self, trial: Trial) -> None:
        folder = self.run_dir(trial)
        if not folder.config.exists() and not self._has_begun(trial):
            return
        remedy = "Give the same config and --cfg-options to continue that sweep, or another --work-dir."
        try:
            stored = read_saved_config(folder.merged_config())
        except (OSError, ValueError):
            raise InputError(f"{folder.path} holds a run whose config cannot be read. {remedy}") from None
        if config_source(stored) != config_source(trial.setting.cfg):
            for key, (old, new) in differences(stored, trial.setting.cfg).items():
                if repr(old).strip("'") != repr(new).strip("'"):
                    raise InputError(
                        f"{folder.path} was run with {key}={old!r:.100}, not {new!r:.100}. {remedy}"
                    )
        if folder.described("seed") not in (None, trial.seed):
            raise InputError(f"{folder.path} was run with another seed than {trial.seed}. {remedy}")

    def _require_effect(self) -> None:
        """A key that no setting reads would only train the same thing several times."""
        for key, values in self.grid.items():
            reasons = [
                next((text for _, text in checked.messages if text.startswith(f"{key} has no effect")), None)
                for checked in self.checked.values()
            ]
            if values[1:] and len(reasons) == len({trial.setting for trial in self.trials}) and all(reasons):
                raise InputError(f"--grid: {reasons[0]} Take it out of the grid.")

    def _refuse(self, errors: dict[str, list[Setting]], count: int) -> None:
        problems = Problems()
        for message, settings in list(errors.items())[:5]:
            more = f" and {len(settings) - 1} more" if settings[1:] else ""
            problems.add(message if len(settings) == count else f"With {settings[0].name}{more}: {message}")
        problems.raise_if_any()

    def _has_begun(self, trial: Trial) -> bool:
        folder = self.run_dir(trial)
        return _has_checkpoints(folder) or _has_checkpoints(folder.teacher)

    def _log(self, name: str) -> Path:
        path = self.folder.path / "logs" / f"{name}.txt"
        try:
            path.parent.mkdir(exist_ok=True)
        except OSError as error:
            raise PyrlError(
                f"{path.parent} cannot be made: {error.strerror}. Move what is in its way."
            ) from None
        return self.folder.claim(unused_name(path, ".txt") if self.folder.foreign([path]) else path)


def _has_checkpoints(folder: RunDir) -> bool:
    return any(folder.models.glob("model_*.ckpt"))
