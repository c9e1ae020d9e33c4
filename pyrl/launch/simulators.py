"""From a config to the description of its simulator processes."""

import logging
from collections.abc import Sequence

from pyrl.config.load import custom_imports, required_section
from pyrl.config.values import Cfg
from pyrl.launch.devices import Card, installed_cards, visible_cards
from pyrl.registry import ROLLOUTS, build
from pyrl.sim.imports import import_user_modules
from pyrl.sim.make import is_gymnasium_task
from pyrl.sim.settings import EnvSettings
from pyrl.sim.vulkan import choose_camera_backend
from pyrl.sim.worker import WorkerSetup

logger = logging.getLogger(__name__)


def worker_setup(cfg: Cfg, cards: Sequence[Card] | None = None, changes: Cfg | None = None) -> WorkerSetup:
    """Simulators for `env_cfg` with `changes`, on `cards`: by default, the first visible one."""
    imports = custom_imports(cfg)
    import_user_modules(imports)
    env_cfg = {**required_section(cfg, "env_cfg"), **(changes or {})}
    settings = EnvSettings.from_cfg(env_cfg)
    gpus = tuple(card.token for card in (visible_cards(installed_cards())[:1] if cards is None else cards))
    if not is_gymnasium_task(settings.env_name):
        # Decided once, here, so that every simulator of the run draws alike.
        env_cfg["camera_backend"], reason = choose_camera_backend(
            settings.camera_backend, next(iter(gpus), None)
        )
        logger.info("%s", reason)
    rollout = build(ROLLOUTS, cfg.get("rollout_cfg") or {"type": "Rollout"}, "rollout_cfg")
    return rollout.supervise(WorkerSetup(env_cfg, imports, gpus))
