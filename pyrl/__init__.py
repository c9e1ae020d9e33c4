"""Robot manipulation policies from demonstrations plus reinforcement learning.

Importing this package loads neither torch nor a simulator, since simulator processes import it too.
"""

import importlib
from typing import TYPE_CHECKING, Any

from pyrl.errors import InputError, PyrlError, RunError, Stopped
from pyrl.version import __version__

if TYPE_CHECKING:
    import os

    from pyrl.agents.base import Algorithm, Context  # noqa: F401
    from pyrl.agents.common.batches import mix_batches  # noqa: F401
    from pyrl.config.load import ConfigSource
    from pyrl.data.batch import Batch, Rollout, Sampler, SampleSpec  # noqa: F401
    from pyrl.data.replay_buffer import ReplayBuffer  # noqa: F401
    from pyrl.engine.hooks.base import Hook, RunInfo, RunResult  # noqa: F401
    from pyrl.launch.simulators import make_env  # noqa: F401
    from pyrl.policies.base import Policy
    from pyrl.sim.backend import Backend  # noqa: F401
    from pyrl.sim.env import Env, Step  # noqa: F401
    from pyrl.sim.vec.base import VecEnv  # noqa: F401
    from pyrl.sim.vec.torch_env import TorchVecEnv  # noqa: F401

# The public names that are imported on first use, and their modules.
_LAZY = {
    "Algorithm": "pyrl.agents.base",
    "Backend": "pyrl.sim.backend",
    "Batch": "pyrl.data.batch",
    "Context": "pyrl.agents.base",
    "Env": "pyrl.sim.env",
    "Hook": "pyrl.engine.hooks.base",
    "Policy": "pyrl.policies.base",
    "ReplayBuffer": "pyrl.data.replay_buffer",
    "Rollout": "pyrl.data.batch",
    "RunInfo": "pyrl.engine.hooks.base",
    "RunResult": "pyrl.engine.hooks.base",
    "SampleSpec": "pyrl.data.batch",
    "Sampler": "pyrl.data.batch",
    "Step": "pyrl.sim.env",
    "TorchVecEnv": "pyrl.sim.vec.torch_env",
    "VecEnv": "pyrl.sim.vec.base",
    "make_env": "pyrl.launch.simulators",
    "mix_batches": "pyrl.agents.common.batches",
}

__all__ = ["InputError", "PyrlError", "RunError", "Stopped", "__version__", "load_policy", "run", *_LAZY]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'pyrl' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


def run(config: "ConfigSource", **flags: Any) -> "RunResult":
    """Do what `pyrl run` does. `config` is a path, a shipped name or a dict.

    Flags are keyword arguments, as in `run("quickstart", seed=1, cfg_options={"eval_cfg.num": 20})`.
    `hooks` takes a list of `Hook` objects.
    """
    from pyrl.config.schema import construct
    from pyrl.launch.options import RunOptions
    from pyrl.launch.run import run

    return run(config, construct(RunOptions, flags, "run"))


def load_policy(checkpoint: "str | os.PathLike[str]", config: "ConfigSource | None" = None) -> "Policy":
    """A policy on the CPU, whose `act(obs)` maps a batch of NumPy observations to deterministic actions.

    A ManiSkill2-Learn checkpoint needs `config`: a path, or a dict with `agent_cfg` and `env_cfg`.
    """
    from pyrl.engine.restore import load_policy

    return load_policy(checkpoint, config)
