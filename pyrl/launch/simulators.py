"""From a config to the description of its simulator processes."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from pyrl.config.load import custom_imports, required_section
from pyrl.config.schema import Cfg
from pyrl.launch.devices import Card, installed_cards, visible_cards
from pyrl.registry import ROLLOUTS, build
from pyrl.sim.imports import import_user_modules
from pyrl.sim.make import is_gymnasium_task
from pyrl.sim.settings import EnvSettings
from pyrl.sim.vec.worker import WorkerSetup
from pyrl.sim.vulkan.choice import SHARED_BUS, choose_camera_backend, fall_back_to_software, has_maniskill3

logger = logging.getLogger(__name__)


def worker_setup(cfg: Cfg, cards: Sequence[Card] | None = None) -> WorkerSetup:
    """Simulators for the config's `env_cfg` on `cards`: by default, all that are visible."""
    imports = custom_imports(cfg)
    import_user_modules(imports)
    gpus = tuple(card.token for card in (visible_cards(installed_cards()) if cards is None else cards))
    rollout = build(ROLLOUTS, cfg.get("rollout_cfg") or {"type": "Rollout"}, "rollout_cfg")
    return rollout.supervise(WorkerSetup(_with_camera(required_section(cfg, "env_cfg"), gpus), imports, gpus))


def changed_setup(setup: WorkerSetup, changes: Cfg) -> WorkerSetup:
    """The same simulators with `eval_cfg.env_cfg` laid over their keys."""
    env_cfg = {**setup.env_cfg, **changes}
    EnvSettings.from_cfg(env_cfg, "eval_cfg.env_cfg")
    return replace(
        setup, env_cfg=_with_camera(env_cfg, setup.gpus) if "camera_backend" in changes else env_cfg
    )


def _with_camera(env_cfg: Cfg, gpus: tuple[str, ...]) -> Cfg:
    """Decided once, here, so that every simulator of the run draws alike."""
    settings = EnvSettings.from_cfg(env_cfg)
    if is_gymnasium_task(settings.env_name):
        return env_cfg
    gpu = gpus[0] if gpus else None
    if has_maniskill3() and (problem := fall_back_to_software(gpu)):
        logger.warning("%s", problem)
    shares_bus = any(card.shares_bus and card.token in gpus for card in installed_cards())
    backend, reason = choose_camera_backend(settings.camera_backend, gpu, shares_bus)
    logger.log(logging.WARNING if SHARED_BUS in reason else logging.INFO, "%s", reason)
    return {**env_cfg, "camera_backend": backend}
