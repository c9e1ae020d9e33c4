"""What a state step costs beside stock ManiSkill2's, in episodes that grasp and carry."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from benchmarks.bare import OPTIONS, stock_env
from benchmarks.harness import Options, Row, interleave, milliseconds, ratios
from pyrl.sim.env import Env
from pyrl.sim.experts.base import find_expert
from pyrl.sim.make import make_env
from pyrl.spaces import Array

EPISODES = 10


def run(options: Options, episodes: int = EPISODES) -> Iterable[Row]:
    ours, stock = make_env({**OPTIONS, "env_name": "PickCube-v0"}), stock_env()
    actions = [expert_actions(ours, seed) for seed in range(episodes)]
    envs = {"ours": (ours.reset, ours.step), "stock": (lambda seed: stock.reset(seed=seed), stock.step)}
    # An episode at a time, since a shared machine's speed drifts within a second.
    seconds = [
        interleave({name: partial(_replay, *env, seed, each) for name, env in envs.items()}, options.rounds)
        for seed, each in enumerate(actions)
    ]
    steps = sum(map(len, actions))
    times = {name: (np.sum([each[name] for each in seconds], axis=0) / steps).tolist() for name in envs}
    yield Row(
        "Our state step / stock ManiSkill2's, with the dense reward and a grasp",
        ratios(times["ours"], times["stock"]),
        at_most=0.75,
        detail=f"{milliseconds(times['ours'])} against {milliseconds(times['stock'])}",
    )


def expert_actions(env: Env, seed: int) -> list[Array]:
    """Those of the scripted expert, up to its success."""
    expert_class, actions = find_expert(env.settings.env_name), []
    obs, expert = env.reset(seed), expert_class(env)
    while True:
        actions.append(expert.act(obs))
        obs, _, terminated, truncated, _ = env.step(actions[-1])
        if terminated or truncated:
            return actions


def _replay(
    reset: Callable[[int], object], step: Callable[[Array], object], seed: int, actions: Sequence[Array]
) -> float:
    """Seconds, without the reset."""
    reset(seed)
    started = time.perf_counter()
    for action in actions:
        step(action)
    return time.perf_counter() - started
