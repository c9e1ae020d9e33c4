"""Whole training loops on two cores, against Stable-Baselines3 and against stepping alone."""

import os
import statistics
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness import Options, Row, interleave, milliseconds, ratios
from benchmarks.paused import REPOSITORY, paused_run, pyrl_command
from benchmarks.stock_replay import stock_replay

# No update may be cut short. The warm-up only lengthens the start, which is not timed.
WHOLE_UPDATES = {"agent_cfg.max_kl": 1e9, "agent_cfg.critic_warmup_epoch": 0}
# The epochs, minibatch and episode length of the full config.
STATE = {
    **WHOLE_UPDATES,
    "train_cfg.n_steps": 2048,
    "agent_cfg.num_epoch": 2,
    "agent_cfg.batch_size": 256,
    "env_cfg.horizon": 200,
}
POINT_CLOUD = {
    **WHOLE_UPDATES,
    "train_cfg.n_steps": 256,
    "agent_cfg.batch_size": 64,
    "agent_cfg.demo_replay_cfg": None,
    "env_cfg.camera_backend": "embree",
}


def run(options: Options) -> Iterable[Row]:
    # Its documentation advises an env for each core. From state, as many as pyrl has may serve it better.
    yield _against_sb3("Point-cloud PPO", "ppo_dapg", POINT_CLOUD, (2,), 3, options.rounds)
    yield _against_sb3("State PPO", "ppo_state", STATE, (2, 8, 16), 1.5, options.rounds)
    yield _against_stepping(options.rounds)


def _against_sb3(
    name: str, config: str, changes: Mapping[str, Any], env_counts: Sequence[int], target: float, rounds: int
) -> Row:
    commands, steps = {"ours": pyrl_command(config, changes)}, changes["train_cfg.n_steps"]
    for count in env_counts:
        peer = [sys.executable, "-m", "benchmarks.sb3_peer", f"--envs={count}"]
        commands[f"{count} envs"] = [*peer, *commands["ours"][2:]]
    with ExitStack() as stack:
        runs = {key: stack.enter_context(paused_run(command, steps)) for key, command in commands.items()}
        times = interleave({key: each.seconds_per_step for key, each in runs.items()}, rounds)
    ours = times.pop("ours")
    return Row(
        f"{name}, whole loop: our steps/s / Stable-Baselines3's",
        ratios(min(times.values(), key=statistics.median), ours),
        at_least=target,
        detail=f"{milliseconds(ours)} a step; theirs "
        + ", ".join(f"{milliseconds(seconds)} with {key}" for key, seconds in times.items()),
    )


def _against_stepping(rounds: int) -> Row:
    logged = {**STATE, "custom_imports": {"imports": ["benchmarks.action_log"], "paths": [str(REPOSITORY)]}}
    steps = STATE["train_cfg.n_steps"]
    with (
        tempfile.TemporaryDirectory() as logs,
        mock.patch.dict(os.environ, PYRL_ACTION_LOGS=logs),
        paused_run(pyrl_command("ppo_dapg_state", logged), steps) as ours,
    ):
        # Recording demonstrations leaves logs too, from processes that have ended.
        for log in Path(logs).iterdir():
            if not Path("/proc", log.name).exists():
                log.unlink()
        with stock_replay(Path(logs), steps) as stock:
            stock()
            # Each replay follows the iteration whose actions it takes.
            trained, stepped = zip(*((ours.seconds_per_step(), stock()) for _ in range(rounds)), strict=True)
    return Row(
        "State DAPG+PPO, whole loop: our steps/s / two processes that only step",
        ratios(stepped, trained),
        at_least=0.9,
        detail=f"{milliseconds(trained)} and {milliseconds(stepped)} a step, with the same actions",
    )
