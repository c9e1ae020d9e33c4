"""Whole training loops on two cores, against Stable-Baselines3 and against stepping alone."""

import os
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness import Options, Row, interleave, milliseconds, ratios
from benchmarks.paused import REPOSITORY, paused_run, pyrl_command
from benchmarks.stock_replay import stock_replay

# No update may be cut short. The warm-up only lengthens the start, which is not timed.
WHOLE_UPDATES = {"agent_cfg.max_kl": 1e9, "agent_cfg.critic_warmup_epoch": 0}
# The epochs, minibatch and episode length of the full recipe.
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
    yield _against_sb3("Point-cloud PPO", "ppo_dapg", POINT_CLOUD, 3, options.rounds)
    yield _against_sb3("State PPO", "ppo_state", STATE, 1.6, options.rounds)
    yield _against_stepping(options.rounds)


def _against_sb3(name: str, config: str, changes: Mapping[str, Any], target: float, rounds: int) -> Row:
    command, steps = pyrl_command(config, changes), changes["train_cfg.n_steps"]
    peer_command = [sys.executable, "-m", "benchmarks.sb3_peer", *command[2:]]
    with paused_run(command, steps) as ours, paused_run(peer_command, steps) as peer:
        times = interleave({"ours": ours.seconds_per_step, "peer": peer.seconds_per_step}, rounds)
    return Row(
        f"{name}, whole loop: our steps/s / Stable-Baselines3's",
        ratios(times["peer"], times["ours"]),
        at_least=target,
        detail=f"{milliseconds(times['ours'])} and {milliseconds(times['peer'])} a step",
    )


def _against_stepping(rounds: int) -> Row:
    taped = {**STATE, "custom_imports": {"imports": ["benchmarks.taping"], "paths": [str(REPOSITORY)]}}
    steps = STATE["train_cfg.n_steps"]
    with (
        tempfile.TemporaryDirectory() as tapes,
        mock.patch.dict(os.environ, PYRL_TAPES=tapes),
        paused_run(pyrl_command("ppo_dapg_state", taped), steps) as ours,
    ):
        # Recording demonstrations leaves tapes too, from processes that have ended.
        for tape in Path(tapes).iterdir():
            if not Path("/proc", tape.name).exists():
                tape.unlink()
        with stock_replay(Path(tapes), steps) as stock:
            stock()
            # Each replay follows the iteration whose actions it takes.
            trained, stepped = zip(*((ours.seconds_per_step(), stock()) for _ in range(rounds)), strict=True)
    return Row(
        "State DAPG+PPO, whole loop: our steps/s / two processes that only step",
        ratios(stepped, trained),
        at_least=0.9,
        detail=f"{milliseconds(trained)} and {milliseconds(stepped)} a step, with the same actions",
    )
