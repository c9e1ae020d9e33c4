"""ppo_dapg's steps a second on a GPU, under each camera and at several simulator counts."""

import logging
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from benchmarks.harness import Options, Row, interleave, ratios
from benchmarks.paused import paused_run, pyrl_command
from pyrl.config.load import load_config
from pyrl.errors import InputError
from pyrl.launch.simulators import worker_setup
from pyrl.sim.env import Env
from pyrl.sim.vec.setup import WorkerSetup
from pyrl.sim.vec.worker import started_workers
from pyrl.sim.vulkan.measured import keep_speeds

logger = logging.getLogger(__name__)

SHIPPED_PROCESSES = 3
# The config's 8,000 steps an update, on 16 cores.
STEPS_A_PROCESS = 512
_DRY_STEPS_A_PROCESS = 16


def run(options: Options) -> Iterable[Row]:
    cores = len(os.sched_getaffinity(0))
    # One core is left to choose actions.
    counts = [1] if options.dry else sorted({SHIPPED_PROCESSES, max(1, cores // 2), max(1, cores - 1)})
    best: dict[str, float] = {}
    for camera in ("embree", "vulkan"):
        try:
            setup = worker_setup(load_config("ppo_dapg", [f"env_cfg.camera_backend={camera}"]))
        except InputError as error:
            logger.warning("%s is left out: %s", camera, error)
            continue
        for processes in counts:
            row, speed = _row(setup, camera, processes, cores, options)
            best[camera] = max(speed, best.get(camera, 0))
            yield row
    if len(best) == 2 and options.device == "cuda":
        keep_speeds(best)


def _row(setup: WorkerSetup, camera: str, processes: int, cores: int, options: Options) -> tuple[Row, float]:
    share = _DRY_STEPS_A_PROCESS if options.dry else STEPS_A_PROCESS
    changes = {
        "env_cfg.camera_backend": camera,
        "rollout_cfg.num_procs": processes,
        "rollout_cfg.envs_per_proc": 2,
        "train_cfg.n_steps": share * processes,
        "replay_cfg.capacity": -1,
        # No update may be cut short. The other two only shorten the start, which is not timed.
        "agent_cfg.max_kl": 1e9,
        "agent_cfg.critic_warmup_epoch": 0,
        "agent_cfg.demo_replay_cfg.record.num": 1 if options.dry else 30,
        **({"agent_cfg.batch_size": share} if options.dry else {}),
    }
    command = pyrl_command("ppo_dapg", changes, f"--device={options.device}")
    with ExitStack() as stack:
        alone = stack.enter_context(_simulators_alone(setup, processes, share))
        training = stack.enter_context(paused_run(command, share * processes, cores))
        times = interleave({"training": training.seconds_per_step, "alone": alone}, options.rounds)
    rates = {name: f"{1 / statistics.median(seconds):,.0f}" for name, seconds in times.items()}
    row = Row(
        f"ppo_dapg with {processes} simulator processes and {camera.title()}: training / simulators alone",
        ratios(times["alone"], times["training"]),
        at_least=0.85,
        detail=f"{rates['training']} and {rates['alone']} steps a second",
    )
    return row, 1 / statistics.median(times["training"])


class FreeRunner:
    """In a simulator process: steps and observes as an untrained policy would, and waits for nobody."""

    def __init__(self, envs: list[Env]) -> None:
        self._env, self._rng = envs[0], np.random.default_rng(os.getpid())
        self._env.reset(0)

    def run(self, steps: int) -> None:
        for action in self._rng.normal(0, np.exp(-1), (steps, *self._env.spec.action.shape)).clip(-1, 1):
            if self._env.step(action.astype(np.float32)).truncated:
                self._env.reset(int(self._rng.integers(2**30)))


@contextmanager
def _simulators_alone(setup: WorkerSetup, processes: int, steps: int) -> Iterator[Callable[[], float]]:
    with started_workers(setup, FreeRunner, processes) as workers:

        def measure(steps: int = steps) -> float:
            started = time.perf_counter()
            for worker in workers:
                worker.send("run", steps)
            for worker in workers:
                worker.receive()
            return (time.perf_counter() - started) / (steps * processes)

        measure(2)
        yield measure
