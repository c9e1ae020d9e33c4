"""The keys of `train_cfg`, `scale_cfg` and `log_cfg`."""

from dataclasses import dataclass, field
from typing import Literal

from pyrl.config.schema import (
    Cfg,
    Count,
    CountOrAll,
    Fraction,
    Positive,
    PositiveCount,
    check_value,
    construct,
    invalid,
    key_path,
)
from pyrl.sim.vec.episodes import Reduction

_InfoMode = tuple[bool, Reduction, Literal["mean", "all"]]


@dataclass(frozen=True)
class EpisodeStats:
    info_keys_mode: Cfg = field(default_factory=dict)

    def modes(self) -> dict[str, _InfoMode]:
        """For each key of `info`: whether the console shows it, its reduction, and how much is shown."""
        modes = {"success": (True, "max", "mean"), **self.info_keys_mode}
        where = key_path("ep_stats_cfg.info_keys_mode")
        return {key: check_value(mode, _InfoMode, f"{where}.{key}") for key, mode in modes.items()}


@dataclass(frozen=True)
class CurriculumSettings:
    # A frontier moves `step_size` steps earlier once `min_episodes` from it succeed at `success_rate`.
    step_size: PositiveCount = 4
    min_episodes: PositiveCount = 3
    success_rate: Fraction = 0.6
    # An episode may take this many times the steps that the demonstration had left.
    time_factor: Positive = 2.0
    # The share of the run after which all resets are ordinary, solved or not.
    hand_over_by: Fraction = 0.5


@dataclass(frozen=True)
class TrainSettings:
    # None follows the agent.
    on_policy: bool | None = None
    total_steps: PositiveCount = 1_000_000
    resume_steps: Count = 0
    n_steps: Count = 1
    n_updates: PositiveCount = 1
    # None is 10,000 for an off-policy agent, and 0 for the others.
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
    # Seconds without progress on any rank, after which the run is stopped as stuck.
    stall_timeout: Positive | None = 300.0
    ep_stats_cfg: Cfg | None = None
    curriculum_cfg: Cfg | None = None

    def __post_init__(self) -> None:
        if self.warm_up_training:
            raise invalid(
                "warm_up_training",
                "is not supported: n_updates follow the first collection after warm_steps anyway. Remove it.",
            )
        if self.warm_up_train_q_only > 0:
            raise invalid(
                "warm_up_train_q_only",
                "is not supported, nor by any agent of ManiSkill2-Learn. Remove it; PPO has "
                "agent_cfg.critic_warmup_epoch.",
            )
        # Parsed now, so that a mistake is reported under its full key.
        _ = self.info_modes, self.curriculum

    @property
    def curriculum(self) -> CurriculumSettings | None:
        return (
            None
            if self.curriculum_cfg is None
            else construct(CurriculumSettings, self.curriculum_cfg, "curriculum_cfg")
        )

    @property
    def info_modes(self) -> dict[str, _InfoMode]:
        return construct(EpisodeStats, self.ep_stats_cfg or {}, "ep_stats_cfg").modes()


@dataclass(frozen=True)
class ScaleSettings:
    sizes: Literal["per_gpu", "total"] = "per_gpu"
    schedule: Literal["per_gpu", "total"] = "per_gpu"


@dataclass(frozen=True)
class LogSettings:
    tensorboard: bool = True
    # The arguments of wandb.init; True for none.
    wandb: Cfg | bool = False
