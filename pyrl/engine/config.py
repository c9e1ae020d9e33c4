"""A run's config with every section parsed and checked, before any size is scaled."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from pydantic import model_validator

from pyrl.agents.base import Algorithm
from pyrl.agents.build import find_algorithm, parse_agent_cfg
from pyrl.compat.config import DEMO_KEY, agent_section, demo_sections
from pyrl.config.schema import (
    Cfg,
    Count,
    CountOrAll,
    Positive,
    PositiveCount,
    Section,
    check_value,
    invalid,
    key_path,
)
from pyrl.data.buffer_config import DEFAULT_HELD_OUT, BufferConfig, StockBufferConfig
from pyrl.engine.evaluator import EvalConfig
from pyrl.engine.hooks.base import HookConfig, parse_hooks
from pyrl.engine.hooks.curriculum import CurriculumConfig
from pyrl.errors import Problems
from pyrl.sim.vec.episodes import Reduction
from pyrl.sim.vec.setup import RolloutConfig, WorkerSetup
from pyrl.spaces import EnvSpec

# Whether the console shows a key of `info`, its reduction over an episode, and how much is shown.
InfoMode = tuple[bool, Reduction, Literal["mean", "all"]]

_NOT_BATCHED = (("env_cfg", "extra_wrappers"), ("env_cfg", "fix_seed"), ("train_cfg", "curriculum_cfg"))


class EpisodeStatsConfig(Section):
    info_keys_mode: Cfg = {}

    @cached_property
    def modes(self) -> dict[str, InfoMode]:
        modes = {"success": (True, "max", "mean"), **self.info_keys_mode}
        return {key: check_value(modes[key], InfoMode, key_path(f"info_keys_mode.{key}")) for key in modes}

    @model_validator(mode="after")
    def _check(self) -> "EpisodeStatsConfig":
        assert self.modes
        return self


class TrainConfig(Section):
    # None follows the algorithm.
    on_policy: bool | None = None
    total_steps: PositiveCount = 1_000_000
    resume_steps: Count = 0
    n_steps: Count = 1
    n_updates: PositiveCount = 1
    # None is 10,000 for an off-policy algorithm, and 0 for the others.
    warm_steps: Count | None = None
    use_policy_to_warm_up: bool = False
    warm_up_training: bool = False
    warm_up_train_q_only: CountOrAll = -1
    print_steps: Count | None = None
    n_log: PositiveCount | None = None
    n_eval: CountOrAll | None = None
    n_checkpoint: CountOrAll | None = None
    keep_checkpoints: PositiveCount | None = None
    save_replay: bool = False
    # Episodes begin anew at each checkpoint, and a stopped run continues from the last one.
    exact_resume: bool = False
    # Seconds without progress on any rank, after which the run is stopped as stuck.
    stall_timeout: Positive | None = 300.0
    ep_stats_cfg: EpisodeStatsConfig | None = None
    curriculum_cfg: CurriculumConfig | None = None

    @model_validator(mode="after")
    def _check(self) -> "TrainConfig":
        if self.warm_up_training:
            raise invalid(
                "warm_up_training",
                "is not supported: n_updates follow the first collection after warm_steps anyway. Remove it.",
            )
        if self.warm_up_train_q_only > 0:
            raise invalid(
                "warm_up_train_q_only", "is not supported. Remove it; PPO has agent_cfg.critic_warmup_epoch."
            )
        return self

    @property
    def info_modes(self) -> dict[str, InfoMode]:
        return (self.ep_stats_cfg or EpisodeStatsConfig()).modes


class ScaleConfig(Section):
    sizes: Literal["per_gpu", "total"] = "per_gpu"
    schedule: Literal["per_gpu", "total"] = "per_gpu"


class LogConfig(Section):
    tensorboard: bool = True
    # The arguments of wandb.init; True for none.
    wandb: Cfg | bool = False


@dataclass(frozen=True)
class RunConfig:
    # For checkpoints, the run's folder, and messages about what the user wrote. No setting is read from it.
    written: Cfg
    algorithm: type[Algorithm]
    agent: Algorithm.Config
    # A number, or one for each GPU.
    batch_size: int | list[int]
    train: TrainConfig
    scale: ScaleConfig
    log: LogConfig
    # The section that `demos` came from.
    demo_key: str
    demos: BufferConfig | None = None
    hooks: Sequence[HookConfig] = ()
    rollout: RolloutConfig | None = None
    replay: BufferConfig | None = None
    evaluation: EvalConfig | None = None
    # None where learning is offline and there is no env.
    setup: WorkerSetup | None = None
    eval_setup: WorkerSetup | None = None

    @property
    def runner(self) -> str:
        return self.algorithm.runner

    @property
    def resumes_at_checkpoints(self) -> bool:
        """An offline run resumes exactly from any step."""
        return self.train.exact_resume and self.runner != "offline"

    @property
    def is_batched(self) -> bool:
        return self.setup is not None and self.setup.settings.is_batched


def parse_config(
    cfg: Cfg, spec: EnvSpec | None, setup: WorkerSetup | None = None, eval_setup: WorkerSetup | None = None
) -> RunConfig:
    """Raises one InputError with all that is wrong. `spec` fills in the shape placeholders."""
    problems = Problems()
    parts: dict[str, Any] = {"setup": setup, "eval_setup": eval_setup}

    def parse(name: str, parser: Callable[[Any, str], Any], key: str, section: Any) -> None:
        with problems.gather():
            if section is not None:
                parts[name] = parser(section, key)

    for name, kind in (("train", TrainConfig), ("scale", ScaleConfig), ("log", LogConfig)):
        parse(name, kind.parse, f"{name}_cfg", _optional(cfg, f"{name}_cfg"))
    with problems.gather():
        parts["algorithm"] = algorithm = find_algorithm(cfg.get("agent_cfg"))
        parts["agent"], parts["batch_size"] = parse_agent_cfg(algorithm, agent_section(cfg, algorithm), spec)
    demos = demo_sections(cfg, is_offline="algorithm" in parts and algorithm.runner == "offline")
    parts["demo_key"] = demo_key = next(iter(demos), DEMO_KEY)
    if len(demos) > 1:
        problems.add(f"{' and '.join(demos)} both give demonstrations. Keep only {DEMO_KEY}.")
    parse("demos", StockBufferConfig.parse, demo_key, demos.get(demo_key))
    if cfg.get("env_cfg") is None and "demos" in parts and parts["demos"].held_out is None:
        parts["demos"] = parts["demos"].model_copy(update={"held_out": DEFAULT_HELD_OUT})
    parse("rollout", RolloutConfig.parse, "rollout_cfg", cfg.get("rollout_cfg"))
    if demo_key != "replay_cfg":
        # A rollout is stored by pyrl itself, so a user's class would never be built.
        holds_rollout = "algorithm" in parts and algorithm.runner == "on_policy"
        buffer = StockBufferConfig if holds_rollout else BufferConfig
        parse("replay", buffer.parse, "replay_cfg", cfg.get("replay_cfg"))
    parse("evaluation", EvalConfig.parse, "eval_cfg", cfg.get("eval_cfg"))
    parse("hooks", parse_hooks, "custom_hooks", cfg.get("custom_hooks"))
    problems.raise_if_any()
    return RunConfig(cfg, **parts)


def check_for_training(config: RunConfig) -> None:
    """Sections that are each valid may still not fit together."""
    train, runner, replay, problems = config.train, config.runner, config.replay, Problems()
    agent = f"{config.algorithm.__name__}, which is {runner.replace('_', '-')}"
    if train.on_policy not in (None, runner == "on_policy"):
        problems.add(f"train_cfg.on_policy is {train.on_policy}, but the agent is {agent}. Remove the key.")
    if train.warm_steps and runner != "off_policy":
        problems.add(f"train_cfg.warm_steps is {train.warm_steps}, but must be 0 for {agent}.")
    if runner != "offline" and config.rollout is None:
        problems.add(f"rollout_cfg is missing, but {agent}, needs it. Add dict(type='Rollout', num_procs=2).")
    if runner != "offline" and train.n_steps == 0:
        problems.add(f"train_cfg.n_steps is 0, but {agent}, collects its own data. Raise it.")
    if runner == "off_policy" and (replay is None or replay.capacity < 1):
        problems.add(f"replay_cfg.capacity must be a positive number for {agent}. Set it.")
    if config.resumes_at_checkpoints and (train.n_checkpoint or 0) < 1:
        problems.add(
            "train_cfg.exact_resume continues a stopped run from its last checkpoint, but "
            "train_cfg.n_checkpoint asks for none. Set it to the steps that you can afford to repeat."
        )
    if train.exact_resume and not config.algorithm.can_resume_exactly:
        problems.add(f"train_cfg.exact_resume is not supported by {config.algorithm.__name__}. Remove it.")
    if train.exact_resume and runner == "off_policy" and not train.save_replay:
        problems.add(
            f"train_cfg.exact_resume needs train_cfg.save_replay for {agent}. Set both to True, or to False."
        )
    if runner == "off_policy" and replay and not replay.sampling.is_uniform:
        problems.add(
            "replay_cfg.sampling_cfg is not supported with no_random=True or with_replacement=False: "
            f"{agent}, samples at random from the whole buffer. Remove those keys."
        )
    if runner != "offline" and replay and (replay.sampling.horizon or 1) > 1:
        problems.add(
            f"replay_cfg.sampling_cfg.horizon is not supported: {agent}, learns from single steps. Remove it."
        )
    if runner == "on_policy" and replay and (replay.buffer_filenames or replay.record):
        problems.add(f"replay_cfg holds the rollout of {agent}. Put demonstrations in {DEMO_KEY}.")
    for key, buffer in {config.demo_key: config.demos, "replay_cfg": replay}.items():
        if runner != "offline" and buffer and buffer.held_out:
            problems.add(f"{key}.held_out is for offline agents, but the agent is {agent}. Remove it.")
    if train.curriculum_cfg and (runner == "offline" or config.demos is None):
        problems.add(
            f"train_cfg.curriculum_cfg needs an agent that collects its own data, and {DEMO_KEY}. "
            "Give both, or set train_cfg.curriculum_cfg=None."
        )
    only_replays = getattr(config.agent, "demo_share", 0) and not getattr(
        config.agent, "imitates_demos", True
    )
    if train.curriculum_cfg and train.curriculum_cfg.hand_over_buffer and not only_replays:
        problems.add(
            "train_cfg.curriculum_cfg.hand_over_buffer replaces the demonstrations in each batch, which "
            "suits only SAC with a demo_ratio and no imitation_coeff. Remove the key."
        )
    if train.curriculum_cfg and config.setup and config.setup.settings.extra_wrappers:
        problems.add(
            "train_cfg.curriculum_cfg restores simulator states, which cannot be done beneath "
            "env_cfg.extra_wrappers. Set one of the two to None."
        )
    if train.curriculum_cfg and config.setup and config.setup.settings.tasks[1:]:
        problems.add(
            "train_cfg.curriculum_cfg serves one task, but env_cfg.env_name lists several. Set it to None."
        )
    for section, key in _NOT_BATCHED if config.is_batched and runner != "offline" else ():
        if _optional(config.written, section).get(key) not in (None, []):
            problems.add(
                f"{section}.{key} works on one env at a time, so not with a batched one. Remove it, or "
                "set env_cfg.sim_backend='cpu'."
            )
    if config.log.wandb is not False and importlib.util.find_spec("wandb") is None:
        problems.add("log_cfg.wandb is set, but wandb is not installed. Install pyrl's wandb extra.")
    problems.raise_if_any()


def _optional(cfg: Cfg, name: str) -> Any:
    return {} if cfg.get(name) is None else cfg[name]
