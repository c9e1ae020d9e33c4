"""A config's simulators, for commands and calls that have no run."""

from collections.abc import Sequence

from pyrl.config.load import ConfigSource, Overrides, custom_imports, load_config, required_section
from pyrl.config.schema import Cfg
from pyrl.errors import InputError
from pyrl.launch.devices import Gpu, installed_gpus, visible_gpus
from pyrl.sim import make
from pyrl.sim.vec.setup import RolloutConfig, WorkerSetup
from pyrl.sim.wrappers.wrapped_env import AsGymnasium


def worker_setup(cfg: Cfg, gpus: Sequence[Gpu] | None = None, ranks_per_gpu: int = 1) -> WorkerSetup:
    """Simulators for the config's `env_cfg` on `gpus`: by default, all that are visible."""
    rollout = RolloutConfig.parse(cfg.get("rollout_cfg") or {}, "rollout_cfg")
    gpus = visible_gpus(installed_gpus()) if gpus is None else gpus
    return WorkerSetup.resolve(
        required_section(cfg, "env_cfg"), rollout, custom_imports(cfg), gpus, ranks_per_gpu
    )


def make_env(
    config: ConfigSource, cfg_options: Overrides = (), render_mode: str | None = None
) -> AsGymnasium:
    """One env as training sees it, with the Gymnasium API. `config` is a path, a shipped name or a dict.

    Its observations, with a batch axis added, are what the `act` of a loaded policy takes.
    """
    if render_mode not in (None, "rgb_array"):
        raise InputError(f"render_mode is {render_mode!r}, but must be 'rgb_array' or None.")
    return AsGymnasium(
        make.make_env(worker_setup(load_config(config, cfg_options or ())).settings), render_mode
    )
