"""The sections in which ManiSkill2-Learn keeps what pyrl has under `agent_cfg`."""

from typing import Any

from pyrl.agents.base import Algorithm
from pyrl.agents.common.chunked import ChunkedImitation
from pyrl.config.schema import Cfg, PositiveCount, check_value, no_effect
from pyrl.data.buffer_config import StockBufferConfig
from pyrl.errors import InputError

DEMO_KEY = "agent_cfg.demo_replay_cfg"
_RECENT_KEY = "recent_traj_replay_cfg"
_IDLE = {
    "obs_steps": "only ChunkedBC, DiffusionPolicy and ACT read a history; ManiSkill2-Learn ignores it too",
    "action_steps": "only ChunkedBC, DiffusionPolicy and ACT learn from windows, and this agent from steps",
}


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
    """`agent_cfg`, with what other sections say of histories, chunks and GAIL's buffer of recent steps."""
    taken = history_keys(cfg, algorithm)
    for name, (key, _) in _sequence_keys(cfg).items():
        if name not in taken:
            no_effect(key, because=_IDLE[name], cfg=cfg)
    return {**cfg["agent_cfg"], **taken, **_recent_capacity(cfg, algorithm)}


def history_keys(cfg: Cfg, algorithm: type[Algorithm]) -> dict[str, int]:
    """`stack_frame` and `TStepTransition`'s horizon, as keys of an algorithm that learns from sequences."""
    taken = {}
    for name, (key, value) in _sequence_keys(cfg).items():
        if issubclass(algorithm, ChunkedImitation):
            taken[name] = check_value(value, PositiveCount, key)
            if cfg["agent_cfg"].get(name, value) != value:
                raise InputError(
                    f"{key} is {value}, but agent_cfg.{name} is {cfg['agent_cfg'][name]}, and both set the "
                    "same. Keep one."
                )
    return taken


def _sequence_keys(cfg: Cfg) -> dict[str, tuple[str, Any]]:
    """Our names for them, each with the key as it is written, and its value."""
    found = {}
    if isinstance(env_cfg := cfg.get("env_cfg"), dict) and env_cfg.get("stack_frame") is not None:
        found["obs_steps"] = "env_cfg.stack_frame", env_cfg["stack_frame"]
    for key, section in demo_sections(cfg, is_offline=True).items():
        sampling = section.get("sampling_cfg") if isinstance(section, dict) else None
        if isinstance(sampling, dict) and sampling.get("horizon") is not None:
            found["action_steps"] = f"{key}.sampling_cfg.horizon", sampling["horizon"]
    return found


def _recent_capacity(cfg: Cfg, algorithm: type[Algorithm]) -> Cfg:
    if cfg.get(_RECENT_KEY) is None:
        return {}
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
    return {"recent_capacity": capacity}
