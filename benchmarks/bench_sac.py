"""SAC's updates against Stable-Baselines3's at equal sizes, and what a full replay buffer costs."""

import importlib.util
import itertools
import logging
from collections.abc import Callable, Iterable
from dataclasses import replace

import gymnasium
import numpy as np
import torch

from benchmarks.building import algorithm_of
from benchmarks.harness import Options, Row, interleave, milliseconds, ratios, timed
from pyrl.data.batch import Batch, Rollout
from pyrl.data.replay_buffer import ReplayBuffer
from pyrl.spaces import ArraySpec, EnvSpec

logger = logging.getLogger(__name__)

# State PickCube, with the networks and batch that both libraries' users start from.
OBS, ACTIONS, HIDDEN, BATCH = 51, 7, [256, 256], 256
STORED, EPISODE_STEPS = 1_000_000, 200
UPDATES = 50
SPEC = EnvSpec({"state": ArraySpec((OBS,), "float32")}, (-1.0,) * ACTIONS, (1.0,) * ACTIONS)
IMAGES = {"rgb": ArraySpec((6, 128, 128), "uint8"), "depth": ArraySpec((2, 128, 128), "float32")}


def run(options: Options) -> Iterable[Row]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield from _rows(torch.device(options.device), options.rounds)
        yield _adding_row("4,096 state", SPEC, 4096, 64, options.rounds, at_most=3)
        yield _adding_row("64 RGB-D", replace(SPEC, obs=SPEC.obs | IMAGES), 64, 8, options.rounds)
    finally:
        torch.set_num_threads(threads)


def _rows(device: torch.device, rounds: int) -> Iterable[Row]:
    torch.manual_seed(0)
    buffer = _full_buffer(device)
    works = {
        "ours": _our_updates(buffer, device),
        "sampling": lambda: [buffer.sample(BATCH) for _ in range(UPDATES)],
    }
    if importlib.util.find_spec("stable_baselines3"):
        works["peer"] = _peer_updates(device)
    else:
        logger.warning("Stable-Baselines3 is not installed, so its row is left out.")
    totals = interleave({name: timed(_to_completion(work, device)) for name, work in works.items()}, rounds)
    buffer.close()
    times = {name: [seconds / UPDATES for seconds in each] for name, each in totals.items()}
    yield Row(
        "Replay sampling / SAC's update",
        ratios(times["sampling"], times["ours"]),
        at_most=0.05,
        detail=f"{milliseconds(times['sampling'])} for {BATCH} of {len(buffer):,} transitions",
    )
    if "peer" in times:
        yield Row(
            "SAC updates a second: ours / Stable-Baselines3, one thread",
            ratios(times["peer"], times["ours"]),
            at_least=1.5,
            detail=f"{milliseconds(times['ours'])} and {milliseconds(times['peer'])}, on {device}",
        )


def _adding_row(
    label: str, spec: EnvSpec, num_envs: int, steps: int, rounds: int, at_most: float | None = None
) -> Row:
    """Into a full buffer of `steps` time steps. The plain copy writes the five fields into a ring as long."""
    rollouts = _rollouts(spec, num_envs)
    buffer, for_buffer = ReplayBuffer(steps * num_envs, spec, "cpu"), itertools.cycle(rollouts)
    batches = [rollout.transitions() for rollout in rollouts]
    fields = [[*b.obs.values(), *b.next_obs.values(), b.actions, b.rewards, b.dones] for b in batches]
    rings = [field.new_empty(steps, *field.shape) for field in fields[0]]

    def add() -> None:
        for _ in range(steps):
            buffer.add(next(for_buffer))

    def copy() -> None:
        for step in range(steps):
            for ring, field in zip(rings, fields[step % len(fields)], strict=True):
                ring[step] = field

    add()
    totals = interleave({"add": timed(add), "copy": timed(copy)}, rounds)
    adding, copying = ([seconds / steps for seconds in totals[name]] for name in ("add", "copy"))
    name, detail = (
        f"Adding {label} samples / a plain copy",
        f"{milliseconds(adding)} / {milliseconds(copying)}",
    )
    return Row(name, ratios(adding, copying), at_most=at_most, detail=detail)


def _rollouts(spec: EnvSpec, num_envs: int, count: int = 4) -> list[Rollout]:
    """A cycle of single time steps, the costliest case: each observation must be found in the buffer."""

    def observe() -> dict[str, torch.Tensor]:
        return {
            key: (255 * torch.rand(num_envs, *entry.shape)).to(getattr(torch, entry.dtype))
            for key, entry in spec.obs.items()
        }

    starts, rollouts = [observe() for _ in range(count)], []
    for step, start in enumerate(starts):
        dones, final = torch.rand(num_envs) < 1 / EPISODE_STEPS, observe()
        for key, values in final.items():
            values[~dones] = starts[(step + 1) % count][key][~dones]
        batch = Batch(start, torch.rand(num_envs, ACTIONS) * 2 - 1, torch.rand(num_envs), final, dones)
        rollouts.append(Rollout.from_transitions(batch))
    return rollouts


def _full_buffer(device: torch.device) -> ReplayBuffer:
    buffer, rollouts = ReplayBuffer(STORED, SPEC, device), itertools.cycle(_rollouts(SPEC, 4096))
    while len(buffer) < STORED:
        buffer.add(next(rollouts))
    return buffer


def _our_updates(buffer: ReplayBuffer, device: torch.device) -> Callable[[], object]:
    def network(kind: str, inputs: int, outputs: int, **more: object) -> dict:
        layers = dict(type="LinearMLP", norm_cfg=None, mlp_spec=[inputs, *HIDDEN, outputs])
        return dict(type=kind, nn_cfg=layers, optim_cfg=dict(type="Adam", lr=3e-4), **more)

    cfg = dict(
        type="SAC",
        batch_size=BATCH,
        ignore_dones=False,
        actor_cfg=network("ContinuousActor", OBS, 2 * ACTIONS, head_cfg=dict(type="TanhGaussianHead")),
        critic_cfg=network("ContinuousCritic", OBS + ACTIONS, 1, num_heads=2),
    )
    agent = algorithm_of(cfg, SPEC, device)
    return lambda: [agent.run_update(buffer, None) for _ in range(UPDATES)]


def _peer_updates(device: torch.device) -> Callable[[], object]:
    from stable_baselines3 import SAC
    from stable_baselines3.common.logger import Logger

    class Spaces(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (OBS,), np.float32)
        action_space = gymnasium.spaces.Box(-1, 1, (ACTIONS,), np.float32)

    model = SAC("MlpPolicy", Spaces(), buffer_size=STORED, policy_kwargs=dict(net_arch=HIDDEN), device=device)
    model.set_logger(Logger(None, []))
    stored, generator = model.replay_buffer, np.random.default_rng(0)
    for array in (stored.observations, stored.next_observations, stored.actions, stored.rewards):
        generator.random(dtype=np.float32, out=array)
    stored.full = True
    return lambda: model.train(gradient_steps=UPDATES, batch_size=BATCH)


def _to_completion(work: Callable[[], object], device: torch.device) -> Callable[[], object]:
    return (lambda: (work(), torch.cuda.synchronize(device))) if device.type == "cuda" else work
