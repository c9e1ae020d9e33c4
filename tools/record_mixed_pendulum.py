"""Records Pendulum episodes of mixed quality, as a D4RL table, for the configs under configs/offline/.

A fifth come from a noisy swing-up controller, two fifths from random torques, and two fifths from
a controller that brakes, and so never gets the pole up.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import gymnasium
import numpy as np

from pyrl.cli.main import run_handler
from pyrl.cli.options import add_force, user_path
from pyrl.data.formats.writing import create_hdf5
from pyrl.utils.files import H5, guarded_output

NOISE = 0.5


def swing_up(cos: float, sin: float, speed: float, rng: np.random.Generator) -> float:
    if cos > 0.85:
        return -10 * np.arctan2(sin, cos) - 2 * speed + rng.normal(0, NOISE)
    # It is 0 for a pole that stands still at the top.
    energy = speed**2 / 2 + 15 * (cos - 1)
    return -energy * speed + rng.normal(0, NOISE)


def brake(cos: float, sin: float, speed: float, rng: np.random.Generator) -> float:
    return -0.5 * speed + rng.normal(0, NOISE)


def at_random(cos: float, sin: float, speed: float, rng: np.random.Generator) -> float:
    return rng.uniform(-2, 2)


def record(output: Path, episodes: int, seed: int) -> dict[str, list[float]]:
    """Returns the returns of each behaviour."""
    env, rng = gymnasium.make("Pendulum-v1"), np.random.default_rng(seed)
    rows, returns = [], defaultdict(list)
    for number in range(episodes):
        behave = (swing_up, at_random, brake, at_random, brake)[number % 5]
        obs, is_over, total = env.reset(seed=seed + number)[0], False, 0.0
        while not is_over:
            action = np.clip([behave(*obs, rng)], -2, 2).astype(np.float32)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, np.float32(reward), next_obs, terminated, truncated))
            obs, is_over, total = next_obs, terminated or truncated, total + float(reward)
        returns[behave.__name__].append(total)
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    with create_hdf5(output) as file:
        for name, column in zip(names, zip(*rows, strict=True), strict=True):
            file[name] = np.array(column)
    return returns


def handle(args: argparse.Namespace) -> None:
    with guarded_output(args.output, H5, inputs=[], settings=[args.episodes, args.seed], force=args.force):
        returns = record(args.output, args.episodes, args.seed)
    for name, values in {**returns, "all": sum(returns.values(), [])}.items():
        print(f"{name}: {len(values)} episodes, mean return {np.mean(values):.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=user_path, metavar="OUT.hdf5")
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    add_force(parser)
    parser.set_defaults(handler=handle)
    arguments = parser.parse_args()
    if arguments.episodes < 1 or arguments.seed < 0:
        parser.error("--episodes must be at least 1, and --seed at least 0")
    raise SystemExit(run_handler(arguments))
