"""What the collector adds to a batched env and the policy of the GPU config. Needs no simulator."""

from collections.abc import Iterable

import numpy as np
import torch

from benchmarks import torch_env
from benchmarks.building import algorithm_of
from benchmarks.harness import Options, Row, interleave, milliseconds, ratios, timed
from pyrl.config.load import load_config
from pyrl.engine.collector import Collector
from pyrl.engine.timing import torch_threads
from pyrl.sim.vec.setup import WorkerSetup, open_vec_env

INSTANCES, STEPS = 4096, 16
# A round is the median of short turns, so that a change in the machine's speed meets both sides.
_TURNS_A_ROUND = 6


def run(options: Options) -> Iterable[Row]:
    device = torch.device(options.device)
    setup = WorkerSetup({"env_name": torch_env.NAME, "sim_backend": "gpu"})
    vec_env = open_vec_env(setup, INSTANCES, device, {"success": "max"})
    collector = Collector(vec_env, device, lambda _: {})
    collector.reset(seed=0)
    agent_cfg = load_config("maniskill3/gpu_state")["agent_cfg"] | {"batch_size": 256}
    explore = algorithm_of(agent_cfg, vec_env.spec, device).collect_actions
    env = torch_env.Springs(INSTANCES, device)
    state, _ = env.reset()
    lengths = torch.zeros(INSTANCES, device=device)

    @torch.no_grad()
    def bare() -> None:
        """The least that any loop must do: act, step, and reset what has ended. Nothing is kept."""
        for _ in range(STEPS):
            _, _, terminated, _, _ = env.step(explore({"state": state}, {})[0])
            ended = (terminated | (lengths.add_(1) >= torch_env.HORIZON)).nonzero().squeeze(1)
            lengths[ended] = 0
            env.reset(options={"env_idx": ended})
        _wait_for(device)

    def collect() -> None:
        collector.collect(STEPS * INSTANCES, explore)
        _wait_for(device)

    # Once it has freed a block this large, glibc stops returning the policy's activations to the kernel
    # after a step. Until then, page faults add a third to the policy's time on either side, by chance.
    torch.empty(30 * 2**20, dtype=torch.uint8)
    with torch_threads(1):
        turns = interleave({"bare": timed(bare), "ours": timed(collect)}, options.rounds * _TURNS_A_ROUND)
    times = {
        name: (np.median(np.reshape(seconds, (options.rounds, -1)), axis=1) / STEPS).tolist()
        for name, seconds in turns.items()
    }
    yield Row(
        f"Batched env of {INSTANCES:,} instances: collecting / the env and the policy alone",
        ratios(times["ours"], times["bare"]),
        at_most=1.1,
        detail=f"{milliseconds(times['ours'])} and {milliseconds(times['bare'])} a step, on {device}",
    )


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
