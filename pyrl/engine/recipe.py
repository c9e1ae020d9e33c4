"""A config with every section checked, before any size is scaled or any env is built."""

import importlib.util
import logging
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from pyrl.agents.base import Agent, AgentContext
from pyrl.config.load import required_section
from pyrl.config.placeholders import mentions_placeholder, resolve_placeholders
from pyrl.config.schema import Cfg, PositiveCount, check_arguments, check_value, config_parameters, construct
from pyrl.data.buffer_config import BufferConfig, StockBufferConfig
from pyrl.engine.evaluation import Evaluation
from pyrl.engine.idle_keys import report_idle_keys, report_unused_demos
from pyrl.engine.settings import LogSettings, ScaleSettings, TrainSettings
from pyrl.errors import InputError, Problems
from pyrl.registry import AGENTS, EVALUATIONS, build, look_up
from pyrl.sim.settings import BATCHED_BACKENDS
from pyrl.sim.vec.setup import RolloutConfig

logger = logging.getLogger(__name__)

Regime = Literal["on_policy", "off_policy", "offline"]
_DEMO_KEY = "agent_cfg.demo_replay_cfg"
_RECENT_KEY = "recent_traj_replay_cfg"
_OFF_POLICY_BUFFERS = ("replay_cfg", _RECENT_KEY)
_DEFAULT_BATCH_SIZE = 256
_NOT_BATCHED = (("env_cfg", "extra_wrappers"), ("env_cfg", "fix_seed"), ("train_cfg", "curriculum_cfg"))


@dataclass(frozen=True)
class Recipe:
    cfg: Cfg
    regime: Regime
    # As written: a number, or one for each GPU.
    batch_size: int | list[int]
    train: TrainSettings
    scale: ScaleSettings
    log: LogSettings
    rollout: RolloutConfig | None
    replay: BufferConfig | None
    evaluation: Evaluation | None
    demos: BufferConfig | None
    # The section that `demos` came from.
    demo_key: str

    @property
    def is_batched(self) -> bool:
        env_cfg = self.cfg.get("env_cfg")
        return isinstance(env_cfg, dict) and env_cfg.get("sim_backend") in BATCHED_BACKENDS

    def build_agent(self, context: AgentContext, batch_size: int) -> Agent:
        agent_cfg = resolve_placeholders(_agent_cfg(self.cfg), context.spec, "agent_cfg")
        agent = build(AGENTS, {**agent_cfg, "batch_size": batch_size}, "agent_cfg", context=context)
        report_unused_demos(self, agent)
        return agent


def read_recipe(cfg: Cfg) -> Recipe:
    """Raises one InputError with everything that is wrong in the sections."""
    problems = Problems()
    parts: dict[str, Any] = dict.fromkeys(["rollout", "replay", "evaluation", "demos", "regime"])
    for name, settings in (("train", TrainSettings), ("scale", ScaleSettings), ("log", LogSettings)):
        with problems.gather():
            parts[name] = construct(settings, _optional(cfg, f"{name}_cfg"), f"{name}_cfg")
    with problems.gather():
        agent_class, options = look_up(AGENTS, _agent_cfg(cfg), "agent_cfg")
        parts["regime"] = getattr(agent_class, "regime", None)
        parts["batch_size"] = _check_agent_keys(agent_class, options)
    demo_sections = _demo_sections(cfg, parts["regime"])
    parts["demo_key"] = next(iter(demo_sections), _DEMO_KEY)
    if len(demo_sections) > 1:
        problems.add(f"{' and '.join(demo_sections)} both give demonstrations. Keep only {_DEMO_KEY}.")
    for name, parse, key, section in (
        ("rollout", RolloutConfig.parse, "rollout_cfg", cfg.get("rollout_cfg")),
        ("replay", BufferConfig.parse, "replay_cfg", cfg.get("replay_cfg")),
        ("evaluation", partial(build, EVALUATIONS), "eval_cfg", cfg.get("eval_cfg")),
        ("demos", StockBufferConfig.parse, parts["demo_key"], demo_sections.get(parts["demo_key"])),
    ):
        if section is not None:
            with problems.gather():
                parts[name] = parse(section, key)
    problems.raise_if_any()
    return Recipe(cfg, **parts)


def check_for_training(recipe: Recipe) -> None:
    """Sections that are each valid may still not fit together."""
    train, regime, problems = recipe.train, recipe.regime, Problems()
    agent = f"{recipe.cfg['agent_cfg']['type']}, which is {regime.replace('_', '-')}"
    if train.on_policy not in (None, regime == "on_policy"):
        problems.add(f"train_cfg.on_policy is {train.on_policy}, but the agent is {agent}. Remove the key.")
    if train.warm_steps and regime != "off_policy":
        problems.add(f"train_cfg.warm_steps is {train.warm_steps}, but must be 0 for {agent}.")
    if regime != "offline" and recipe.rollout is None:
        problems.add(f"rollout_cfg is missing, but {agent}, needs it. Add dict(type='Rollout', num_procs=2).")
    if regime != "offline" and train.n_steps == 0:
        problems.add(f"train_cfg.n_steps is 0, but {agent}, collects its own data. Raise it.")
    if regime == "off_policy" and (recipe.replay is None or recipe.replay.capacity < 1):
        problems.add(f"replay_cfg.capacity must be a positive number for {agent}. Set it.")
    if regime == "on_policy" and recipe.replay and (recipe.replay.buffer_filenames or recipe.replay.record):
        problems.add(f"replay_cfg holds the rollout of {agent}. Put demonstrations in {_DEMO_KEY}.")
    if train.curriculum and (regime == "offline" or recipe.demos is None):
        problems.add(f"train_cfg.curriculum_cfg needs an agent that collects its own data, and {_DEMO_KEY}.")
    if train.curriculum and _optional(recipe.cfg, "env_cfg").get("extra_wrappers"):
        problems.add(
            "train_cfg.curriculum_cfg restores simulator states, which cannot be done beneath "
            "env_cfg.extra_wrappers. Remove one of the two."
        )
    if recipe.is_batched and regime != "offline":
        for section, key in _NOT_BATCHED:
            if _optional(recipe.cfg, section).get(key) not in (None, []):
                problems.add(
                    f"{section}.{key} works on one env at a time, so not with a batched one. Remove it, or "
                    "set env_cfg.sim_backend='cpu'."
                )
    if (train.n_eval or 0) > 0 and recipe.evaluation is None:
        logger.warning("train_cfg.n_eval is set, but there is no eval_cfg, so nothing is evaluated.")
    if recipe.log.wandb is not False and importlib.util.find_spec("wandb") is None:
        problems.add("log_cfg.wandb is set, but wandb is not installed. Install pyrl's wandb extra.")
    for key in _OFF_POLICY_BUFFERS if regime == "off_policy" else ():
        sampling = _optional(_optional(recipe.cfg, key), "sampling_cfg")
        if sampling.get("no_random") or sampling.get("with_replacement") is False:
            problems.add(
                f"{key}.sampling_cfg is not supported with no_random=True or with_replacement=False: "
                f"{agent}, draws each row at random from the whole buffer. Remove those keys."
            )
    problems.raise_if_any()
    report_idle_keys(recipe)


def _optional(cfg: Cfg, name: str) -> Any:
    return {} if cfg.get(name) is None else cfg[name]


def _agent_cfg(cfg: Cfg) -> dict[str, Any]:
    """What the agent itself receives: demonstrations are the engine's business."""
    agent_cfg = dict(required_section(cfg, "agent_cfg"))
    agent_cfg.pop("demo_replay_cfg", None)
    if cfg.get(_RECENT_KEY) is not None:
        if "recent_capacity" not in config_parameters(look_up(AGENTS, agent_cfg, "agent_cfg")[0])[0]:
            raise InputError(f"{_RECENT_KEY} feeds GAIL's discriminator, which this agent lacks. Remove it.")
        capacity = StockBufferConfig.parse(cfg[_RECENT_KEY], _RECENT_KEY).capacity
        agent_cfg["recent_capacity"] = check_value(capacity, PositiveCount, f"{_RECENT_KEY}.capacity")
    return agent_cfg


def _check_agent_keys(agent_class: Any, options: dict[str, Any]) -> int | list[int]:
    """Returns the minibatch size. Nested sections are checked when the agent is built."""
    if not (isinstance(agent_class, type) and issubclass(agent_class, Agent)):
        raise InputError(f"agent_cfg.type names {agent_class}, which must derive from pyrl's Agent.")
    declared = config_parameters(agent_class)[0].get("batch_size")
    default = declared.default if declared and declared.default is not declared.empty else _DEFAULT_BATCH_SIZE
    batch_size = options.pop("batch_size", default)
    later = {"context", "batch_size", *(key for key, value in options.items() if mentions_placeholder(value))}
    problems = Problems()
    with problems.gather():
        check_arguments(agent_class, {k: v for k, v in options.items() if k not in later}, "agent_cfg", later)
    with problems.gather():
        batch_size = check_value(batch_size, PositiveCount | list[PositiveCount], "agent_cfg.batch_size")
    problems.raise_if_any()
    return batch_size


def _names_demos(section: Any) -> bool:
    return isinstance(section, dict) and bool(section.get("buffer_filenames") or section.get("record"))


def _demo_sections(cfg: Cfg, regime: Regime | None) -> dict[str, Any]:
    """ManiSkill2-Learn has a different place for each algorithm's demonstrations. All of them work."""
    agent_cfg, replay_cfg = cfg.get("agent_cfg"), cfg.get("replay_cfg")
    sections = {
        _DEMO_KEY: agent_cfg.get("demo_replay_cfg") if isinstance(agent_cfg, dict) else None,
        "expert_replay_cfg": cfg.get("expert_replay_cfg"),
        "replay_cfg": replay_cfg if regime == "offline" and _names_demos(replay_cfg) else None,
    }
    return {key: section for key, section in sections.items() if section is not None}
