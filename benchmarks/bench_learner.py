"""One PPO update of the full point-cloud config, with tuned and plain PointNet. Needs no simulator."""

import copy
import importlib.util
import time
from collections.abc import Callable, Iterable

import torch

from benchmarks.building import algorithm_of
from benchmarks.harness import Options, Row, interleave, milliseconds, ratios
from pyrl.config.load import load_config
from pyrl.data.batch import Batch, Rollout, TensorObs
from pyrl.spaces import ArraySpec, EnvSpec

POINTS = 1250
SPEC = EnvSpec(
    {
        "xyz": ArraySpec((POINTS, 3), "float32"),
        "rgb": ArraySpec((POINTS, 3), "uint8"),
        "state": ArraySpec((30,), "float32"),
    },
    (-1.0,) * 7,
    (1.0,) * 7,
)
# Rollout and minibatch sizes. On the CPU the plain PointNet needs gigabytes and minutes for the config's own.
CPU_SIZES, GPU_SIZES = (32, 32), (2048, 256)


def run(options: Options) -> Iterable[Row]:
    device = torch.device(options.device)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield from _rows(device, options.rounds)
    finally:
        torch.set_num_threads(threads)


def _rows(device: torch.device, rounds: int) -> Iterable[Row]:
    samples, batch_size = CPU_SIZES if device.type == "cpu" else GPU_SIZES
    measures = {
        "tuned": _update(device, samples, batch_size, True),
        "plain": _update(device, samples, batch_size, False),
    }
    if device.type == "cpu" and importlib.util.find_spec("mani_skill2"):
        from benchmarks.bare import bare_step_measure

        measures["bare"] = bare_step_measure(steps=200)
    times = interleave(measures, rounds)
    setting = f"synthetic clouds, minibatch {batch_size}, " + (
        "one thread" if device.type == "cpu" else str(device)
    )
    yield Row(
        "DAPG+PPO update: with plain PointNet / ours",
        ratios(times["plain"], times["tuned"]),
        detail=f"{milliseconds(times['plain'])} and {milliseconds(times['tuned'])} a sample; {setting}",
    )
    if "bare" in times:
        yield Row(
            "DAPG+PPO update of one sample / one bare step",
            ratios(times["tuned"], times["bare"]),
            detail=f"a step is {milliseconds(times['bare'])}",
        )


def _update(device: torch.device, samples: int, batch_size: int, tuned: bool) -> Callable[[], float]:
    """A measure of seconds per sample. Each call is a usual update, with no warm-up and no KL stop."""
    cfg = load_config("ppo_dapg")["agent_cfg"] | dict(
        batch_size=batch_size, critic_warmup_epoch=0, max_kl=1e9
    )
    cfg = copy.deepcopy(cfg)
    cfg["actor_cfg"]["nn_cfg"]["visual_nn_cfg"]["tuned"] = tuned
    torch.manual_seed(0)
    agent = algorithm_of(cfg, SPEC, device)
    obs = _observations(samples + 1, device)
    demos = _Demos(Batch(_observations(batch_size, device), torch.zeros(batch_size, 7, device=device)))
    steps = torch.arange(1, samples + 1, device=device)

    def measure() -> float:
        parts = [
            agent.collect_actions({k: v[at : at + batch_size] for k, v in obs.items()}, {})
            for at in range(0, samples, batch_size)
        ]
        extras = {name: torch.cat([part[name] for *_, part in parts]) for name in parts[0][2]}
        actions, rewards = torch.cat([part for part, *_ in parts]), torch.rand(samples, device=device)
        rollout = Rollout(obs, 1, steps, actions, rewards, steps < 0, steps == samples, extras)
        started = _now(device)
        agent.run_update(rollout, demos)
        return (_now(device) - started) / samples

    measure()
    return measure


class _Demos:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def __len__(self) -> int:
        return len(self.batch.actions)

    def sample(self, count: int) -> Batch:
        assert count == len(self)
        return self.batch


def _observations(samples: int, device: torch.device) -> TensorObs:
    # Scattered points have more distinct winners than surfaces do, so this is the harder case.
    return {
        "xyz": torch.rand(samples, POINTS, 3, device=device) - 0.5,
        "rgb": torch.randint(256, (samples, POINTS, 3), dtype=torch.uint8, device=device),
        "state": torch.randn(samples, 30, device=device),
    }


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
