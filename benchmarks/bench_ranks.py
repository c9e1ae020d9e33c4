"""Two ranks on two cores, against one rank on one."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection

from benchmarks.harness import Options, Row, interleave, milliseconds, ratios
from benchmarks.paused import first_cores, paused_run, pyrl_command
from pyrl.utils.processes import Child

STEPS_A_RANK = 256
CHANGES = {
    "train_cfg.n_steps": STEPS_A_RANK,
    "rollout_cfg.num_procs": 1,
    "rollout_cfg.envs_per_proc": 3,
    "agent_cfg.batch_size": 128,
    "agent_cfg.critic_warmup_epoch": 0,
    "agent_cfg.max_kl": 1e9,
    "agent_cfg.demo_replay_cfg.record.num": 100,
    "env_cfg.camera_backend": "embree",
}


def run(options: Options) -> Iterable[Row]:
    with (
        paused_run(pyrl_command("ppo_dapg", CHANGES, "--num-gpus=2"), 2 * STEPS_A_RANK, cores=2) as two,
        paused_run(pyrl_command("ppo_dapg", CHANGES), STEPS_A_RANK, cores=1) as one,
        _bare_steppers() as stepping,
    ):
        measures = {"one": one.seconds_per_step, "two": two.seconds_per_step}
        times = interleave({**measures, "alone": stepping(1), "both": stepping(2)}, options.rounds)
    yield Row(
        "ppo_dapg.py: steps/s of 2 ranks on 2 cores / 1 rank on 1 core",
        ratios(times["one"], times["two"]),
        at_least=1.8,
        detail=f"{milliseconds(times['two'])} and {milliseconds(times['one'])} a step",
    )
    yield Row(
        "This machine: bare steps/s of 2 unconnected processes / 1",
        ratios(times["alone"], times["both"]),
        detail="what its second core is worth, with nothing to share",
    )


@contextlib.contextmanager
def _bare_steppers() -> Iterator[Callable[[int], Callable[[], float]]]:
    children = [Child(_step_on_request, (core,), {"OMP_NUM_THREADS": "1"}) for core in first_cores(2)]

    def measure(count: int) -> float:
        for child in children[:count]:
            child.send(None)
        return max(child.channel.recv() for child in children[:count]) / count

    try:
        measure(2)
        yield lambda count: lambda: measure(count)
    finally:
        for child in children:
            child.end()


def _step_on_request(channel: Connection, core: int) -> None:
    from benchmarks.bare import bare_step_measure

    os.sched_setaffinity(0, [core])
    measure = bare_step_measure()
    while channel.recv() is None:
        channel.send(measure())
