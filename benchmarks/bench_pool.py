"""The simulator pool and the rollout storage alone, on an env that takes no time."""

from collections.abc import Iterable
from contextlib import closing

import gymnasium as gym
import numpy as np
import psutil
import torch

from benchmarks import instant_env
from benchmarks.harness import Options, Row, interleave, milliseconds, ratios, timed
from benchmarks.paused import REPOSITORY
from pyrl.config.load import custom_imports
from pyrl.engine.collector import Collector
from pyrl.engine.timing import torch_threads
from pyrl.policies.base import State
from pyrl.sim.vec.base import VecEnv
from pyrl.sim.vec.setup import RolloutConfig, WorkerSetup, open_vec_env

PROCESSES, ENVS, ROLLOUT_STEPS = 2, 16, 8000
_IMPORTS = {"custom_imports": {"imports": [instant_env.__name__], "paths": [str(REPOSITORY)]}}


def run(options: Options) -> Iterable[Row]:
    setup = WorkerSetup(
        {"env_name": instant_env.NAME},
        custom_imports(_IMPORTS),
        RolloutConfig(envs_per_proc=ENVS // PROCESSES),
    )
    with closing(open_vec_env(setup, PROCESSES, torch.device("cpu"), {})) as pool, torch_threads(1):
        pool.reset(seed=0)
        yield _against_vector_envs(pool, options.rounds)
        for steps in (ROLLOUT_STEPS, 10 * ROLLOUT_STEPS):
            yield _rollout_memory(pool, steps)


def _against_vector_envs(pool: VecEnv, rounds: int) -> Row:
    from stable_baselines3.common.vec_env import SubprocVecEnv

    actions = np.zeros((ENVS, 7), np.float32)
    everyone, as_tensor = range(ENVS), torch.from_numpy(actions)

    def step_pool() -> None:
        pool.step_async(everyone, as_tensor)
        pool.step_wait(everyone)
        pool.observe(everyone)

    makers = [instant_env.make] * ENVS
    with (
        closing(gym.vector.AsyncVectorEnv(makers, shared_memory=True, copy=False)) as asynchronous,
        closing(SubprocVecEnv(makers, start_method="fork")) as subprocesses,
    ):
        asynchronous.reset(seed=0)
        subprocesses.reset()
        steppers = {
            "ours": step_pool,
            "AsyncVectorEnv": lambda: asynchronous.step(actions),
            "SubprocVecEnv": lambda: subprocesses.step(actions),
        }
        times = interleave({name: timed(step, repeats=400) for name, step in steppers.items()}, rounds)
    return Row(
        "Pool alone: our steps/s / the faster of AsyncVectorEnv and SubprocVecEnv",
        ratios(list(map(min, times["AsyncVectorEnv"], times["SubprocVecEnv"])), times["ours"]),
        at_least=2,
        detail=", ".join(f"{name} {milliseconds(seconds)}" for name, seconds in times.items())
        + f" a step of {ENVS} envs, ours in {PROCESSES} processes",
    )


def _rollout_memory(pool: VecEnv, steps: int) -> Row:
    """What the process grows by while it collects, so everything that is kept of a step counts."""

    def explore(obs: State, state: State) -> tuple[torch.Tensor, State, State]:
        numbers = torch.zeros(len(obs["state"]))
        return torch.zeros(len(numbers), 7), state, {"log_p": numbers, "values": numbers}

    collector, process = Collector(pool, torch.device("cpu"), lambda _: {}), psutil.Process()
    collector.collect(ENVS, explore)
    before = process.memory_info().rss
    rollout, _ = collector.collect(steps, explore)
    per_step = (process.memory_info().rss - before) / len(rollout)
    return Row(
        f"Rollout of {steps:,} steps: memory a sample / the observation's bytes",
        [per_step / pool.spec.obs_nbytes],
        at_most=1.1,
        detail=f"{per_step:,.0f} and {pool.spec.obs_nbytes:,} bytes",
    )
