"""The time until a run ends: the rest of cloning, of training, and every evaluation that lies ahead.

A stage that has run is priced at its own pace. One that has not is priced from a simulator step and a
gradient step, and the forecast then calls itself rough.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Literal

import numpy as np

from pyrl.engine.checkpoint import RunProgress
from pyrl.engine.job import Job
from pyrl.engine.metrics import Row
from pyrl.engine.runners import Runner
from pyrl.errors import PyrlError
from pyrl.sim.vec.eval_worker import EvalWorker
from pyrl.sim.vec.worker import Worker, WorkerFailure
from pyrl.utils.background import background
from pyrl.utils.progress import TimeLeft, innermost_bar

Stage = Literal["cloning", "training", "evaluation"]

# A shorter run is not worth the seconds that another simulator takes to start.
_SECONDS_BEFORE_TRIAL = 10.0
_TRIAL_STEPS = 20
_RECENT_ITERATIONS = 20
_USUAL_HORIZON = 200


class Forecast:
    """The trainer tells it what happens. Any thread may ask `time_left`, which costs training nothing."""

    def __init__(self, job: Job, progress: RunProgress) -> None:
        self._job, self._progress, self._totals = job, progress, job.plan.totals
        self.runner: Runner | None = None
        self._stage: tuple[Stage | None, float] = (None, 0.0)
        # Of the latest iterations: their steps, and their seconds without evaluations.
        self._iterations: deque[tuple[int, float]] = deque(maxlen=_RECENT_ITERATIONS)
        self._recorded = 0
        self._evaluation_seconds: float | None = None
        # Of one step in one simulator, of starting a simulator, and of learning from one sample.
        self._simulator_seconds = self._start_seconds = self._sample_seconds = 0.0
        self._episode_length: float = job.spec.horizon or _USUAL_HORIZON

    @contextmanager
    def stage(self, name: Stage) -> Iterator[None]:
        self._stage = name, (started := time.monotonic())
        yield
        self._stage = None, 0.0
        if name == "evaluation":
            self._evaluation_seconds = time.monotonic() - started

    def note_cloning(self, samples: int, seconds: float) -> None:
        self._sample_seconds = seconds / samples

    def note_iteration(self, steps: int, row: Row) -> None:
        if not steps:
            return
        # The first iteration holds one-off work, and those of the warm-up hold no updates.
        if self._recorded == 1 or not self._has_learned(self._progress.step - steps):
            self._iterations.clear()
        self._iterations.append((steps, row["time/iteration"] - row["time/evaluation"]))
        self._recorded += 1
        self._episode_length = row.get("env/lens_mean", self._episode_length)
        if processes := self._totals.num_procs:
            collecting = sum(row[f"time/{part}"] for part in ("physics", "camera", "acting"))
            self._simulator_seconds = collecting * processes / steps

    def under_way(self) -> tuple[int, str]:
        """The steps that have been taken since the last report, and what is being done."""
        steps, activity = self.runner.under_way() if self.runner else (0, "")
        return steps, activity if self._stage[0] == "training" else ""

    def time_left(self) -> TimeLeft | None:
        progress, totals, (stage, started) = self._progress, self._totals, self._stage
        elapsed, bar = time.monotonic() - started, innermost_bar()
        own = bar.seconds_left() if bar and stage in ("cloning", "evaluation") else None
        if stage == "cloning" and own is None:
            return None
        steps = 0 if progress.has_ended(totals.total_steps) else totals.total_steps - progress.step
        if (training := self._training(steps, elapsed if stage == "training" else 0.0)) is None:
            return None
        # The last evaluation ends the run, whether or not it falls on a multiple.
        count = bool(steps) + (stage == "cloning")
        if steps and totals.n_eval:
            count += (totals.total_steps - 1) // totals.n_eval - progress.step // totals.n_eval
        each = self._evaluation_seconds
        if stage == "evaluation":
            each = each if own is None else elapsed + own
            own = max(0.0, (each or self._guess_evaluation()) - elapsed)
        is_rough = training.is_rough or (each is None and self._job.config.evaluation is not None)
        return TimeLeft(
            (own or 0.0) + training.seconds + count * (each or self._guess_evaluation()), is_rough
        )

    @contextmanager
    def trying_a_simulator(self) -> Iterator[None]:
        """While a run learns from demonstrations alone, nothing else says how slow its simulator is."""
        is_over = threading.Event()
        with background(self._try_simulator, is_over):
            try:
                yield
            finally:
                is_over.set()

    def _has_learned(self, step: int) -> bool:
        return step > self._totals.warm_steps or not self._totals.warm_steps

    def _training(self, steps: int, elapsed: float) -> TimeLeft | None:
        """`elapsed` is the time that the iteration under way has had."""
        if not steps:
            return TimeLeft(0.0)
        if timed := list(self._iterations):
            pace = sum(seconds for _, seconds in timed) / sum(count for count, _ in timed)
            is_rough = not self._has_learned(self._progress.step)
            return TimeLeft(steps * pace - min(elapsed, timed[-1][0] * pace), is_rough)
        done, activity = self.under_way() if elapsed else (0, "")
        if self._job.config.runner == "offline":
            return TimeLeft(elapsed * (steps - done) / done) if done else None
        processes = max(1, self._totals.num_procs)
        if done and activity == "collecting":
            self._simulator_seconds = elapsed * processes / done
        collecting, learning = self._simulator_seconds / processes, self._guess_learning()
        if not (collecting or learning):
            return None
        # With nothing to go by, learning is taken to cost what collecting does.
        pace = collecting + (learning or collecting)
        return TimeLeft(steps * pace - min(elapsed, min(steps, self._totals.n_steps) * pace), True)

    def _guess_learning(self) -> float:
        """Seconds for each collected step. The critic is taken to cost what the cloned actor does."""
        config, totals = self._job.config, self._totals
        uses = getattr(config.agent, "num_epoch", totals.batch_size / max(1, totals.n_steps))
        return 2 * self._sample_seconds * config.train.n_updates * uses / self._job.plan.world_size

    def _guess_evaluation(self) -> float:
        if (cfg := self._job.config.evaluation) is None:
            return 0.0
        cores = sum(rank.cores for rank in self._job.plan.ranks)
        processes = min(cores, cfg.num, cores if cfg.num_procs == "auto" else cfg.num_procs)
        return self._start_seconds + cfg.num * self._episode_length * self._simulator_seconds / processes

    def _try_simulator(self, is_over: threading.Event) -> None:
        job, setup = self._job, self._job.config.eval_setup
        is_wanted = job.config.runner != "offline" or job.config.evaluation is not None
        if setup is None or not is_wanted or is_over.wait(_SECONDS_BEFORE_TRIAL):
            return
        left = self.time_left()
        if (
            self._simulator_seconds
            or self._evaluation_seconds
            or (left and left.seconds < _SECONDS_BEFORE_TRIAL)
        ):
            return
        spec, started = job.spec, time.monotonic()
        action = np.zeros(spec.action.shape, spec.action.dtype)
        setup = setup.on_gpus(job.plan.ranks[0].sim_gpus)
        # What is wrong with the simulator is for training to find and to report.
        with suppress(PyrlError, WorkerFailure), closing(Worker(setup, EvalWorker)) as worker:
            worker.send("begin", 0, None, False)
            answer, steps, begun = worker.receive(), 0, time.monotonic()
            while isinstance(answer, dict) and steps < _TRIAL_STEPS and not is_over.is_set():
                worker.send("step", action)
                answer, steps = worker.receive(), steps + 1
            self._start_seconds = begun - started
            self._simulator_seconds = (time.monotonic() - begun) / max(1, steps)
