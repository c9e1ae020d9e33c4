"""The sections in which ManiSkill2-Learn keeps what pyrl has under `agent_cfg`."""

from typing import Any

from pyrl.agents.base import Algorithm
from pyrl.config.schema import Cfg, PositiveCount, check_value, no_effect
from pyrl.data.buffer_config import StockBufferConfig
from pyrl.errors import InputError

DEMO_KEY = "agent_cfg.demo_replay_cfg"
_RECENT_KEY = "recent_traj_replay_cfg"


def demo_sections(cfg: Cfg, is_offline: bool) -> dict[str, Any]:
    """It has a different place for each algorithm's demonstrations. These are the ones that `cfg` uses."""
    agent_cfg, replay_cfg = cfg.get("agent_cfg"), cfg.get("replay_cfg")
    names_demos = isinstance(replay_cfg, dict) and (
        replay_cfg.get("buffer_filenames") or replay_cfg.get("record")
    )
    sections = {
        DEMO_KEY: agent_cfg.get("demo_replay_cfg") if isinstance(agent_cfg, dict) else None,
        "expert_replay_cfg": cfg.get("expert_replay_cfg"),
        "replay_cfg": replay_cfg if is_offline and names_demos else None,
    }
    return {key: section for key, section in sections.items() if section is not None}


def agent_section(cfg: Cfg, algorithm: type[Algorithm]) -> Cfg:
    """`agent_cfg`, with the size of GAIL's buffer of recent steps."""
    if cfg.get(_RECENT_KEY) is None:
        return cfg["agent_cfg"]
    if "recent_capacity" not in algorithm.Config.model_fields:
        raise InputError(f"{_RECENT_KEY} feeds GAIL's discriminator, which this agent lacks. Remove it.")
    recent = StockBufferConfig.parse(cfg[_RECENT_KEY], _RECENT_KEY)
    if not recent.sampling.is_uniform:
        raise InputError(
            f"{_RECENT_KEY}.sampling_cfg is not supported with no_random=True or with_replacement=False: "
            "the discriminator samples at random from the whole buffer. Remove those keys."
        )
    no_effect(
        *(f"{_RECENT_KEY}.{key}" for key in recent.file_keys), because="this buffer reads no files", cfg=cfg
    )
    capacity = check_value(recent.capacity, PositiveCount, f"{_RECENT_KEY}.capacity")
    return {**cfg["agent_cfg"], "recent_capacity": capacity}
