"""Starting real runs on the toy env, and reading what they leave."""

import copy
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch

from pyrl.config.load import load_config
from pyrl.config.overrides import apply_override
from pyrl.config.text import config_source
from pyrl.engine.config import parse_config
from pyrl.engine.hooks.base import RunInfo
from pyrl.sim.vec.setup import WorkerSetup

REPOSITORY = Path(__file__).resolve().parent.parent
RUN_RL = [sys.executable, str(REPOSITORY / "tools" / "run_rl.py")]


def _mlp(outputs):
    return dict(type="LinearMLP", mlp_spec=["obs_shape", 32, outputs], norm_cfg=None, zero_init_output=True)


_TOY = dict(
    custom_imports=dict(imports=["tests.toys"], paths=[str(REPOSITORY)]),
    env_cfg=dict(env_name="Reach-v9"),
    agent_cfg=dict(
        type="PPO",
        batch_size=20,
        num_epoch=2,
        critic_warmup_epoch=1,
        obs_norm=True,
        actor_cfg=dict(
            type="ContinuousActor",
            head_cfg=dict(type="GaussianHead", predict_std=False),
            nn_cfg=_mlp("action_shape"),
            optim_cfg=dict(type="Adam", lr=3e-3),
        ),
        critic_cfg=dict(type="ContinuousCritic", nn_cfg=_mlp(1), optim_cfg=dict(type="Adam", lr=3e-3)),
    ),
    train_cfg=dict(total_steps=120, n_steps=40),
    rollout_cfg=dict(type="Rollout", num_procs=1, envs_per_proc=2),
    log_cfg=dict(tensorboard=False),
)
SPYING = {"custom_imports.imports": ["tests.toys", "tests.spy"]}
EVALUATION = dict(type="Evaluation", num=4, save_video=False, save_traj=False)


def toy_config(changes=()):
    cfg = copy.deepcopy(_TOY)
    for key, value in dict(changes).items():
        apply_override(cfg, key, value)
    return cfg


def parsed(source, changes=(), spec=None):
    """A config as a run parses it, but with no env built."""
    cfg = load_config(source, changes)
    return parse_config(cfg, spec, WorkerSetup(cfg["env_cfg"]) if cfg.get("env_cfg") else None)


def started(hook, work_dir, iterations=0):
    """A logger as it is once a run, of 40 steps an iteration, has begun."""
    hook.before_run(RunInfo(work_dir, {}, {}, None, 0, 4000, 40 * iterations, iterations, 0, None))
    return hook


def write_config(folder, changes=(), name="toy.py"):
    path = Path(folder, name)
    path.write_text(config_source(toy_config(changes)))
    return path


def start(*arguments, cwd, env=()):
    """Output goes to a file, since a full pipe would stall the run."""
    with Path(cwd, "output.txt").open("w") as output:
        command = [*RUN_RL, *map(str, arguments)]
        return subprocess.Popen(
            command,
            cwd=cwd,
            stdout=output,
            stderr=output,
            env={**os.environ, **dict(env)},
            # Under nohup it would be ignored, and a run respects that.
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
        )


def run_command(*arguments, cwd, env=(), timeout=600):
    command = [*RUN_RL, *map(str, arguments)]
    environment = {**os.environ, **dict(env)}
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, env=environment, timeout=timeout)


def rows(work_dir):
    path = Path(work_dir, "metrics.jsonl")
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def checkpoint(work_dir, label="final"):
    return torch.load(Path(work_dir, "models", f"model_{label}.ckpt"), weights_only=True)


def tensors_of(value, prefix=""):
    if isinstance(value, torch.Tensor):
        return {prefix: value}
    if isinstance(value, (dict, list, tuple)):
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        return {name: t for key, entry in entries for name, t in tensors_of(entry, f"{prefix}/{key}").items()}
    return {}


def assert_same_agent(first_dir, second_dir, label="final"):
    """Weights, statistics and optimizer state, bit for bit."""
    first, second = (tensors_of(checkpoint(folder, label)["agent"]) for folder in (first_dir, second_dir))
    assert first and first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def assert_ranks_ended_equal(work_dir, count):
    """For a run with the changes `SPYING`."""
    first, *others = (tensors_of(torch.load(Path(work_dir, f"rank{rank}.pt"))) for rank in range(count))
    assert first and all(torch.equal(other[name], first[name]) for other in others for name in first)


def wait_until(condition, timeout=400):
    deadline = time.monotonic() + timeout
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return outcome


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def survivors(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(filter(is_alive, processes))
