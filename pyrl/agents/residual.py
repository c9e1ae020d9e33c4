"""Residual RL: PPO or SAC learns a bounded correction to a frozen clone, as in ResiP and Policy Decorator."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from pyrl.agents.base import Algorithm, Context
from pyrl.agents.common.chunked import ChunkedImitation
from pyrl.agents.common.cloning import CloningConfig
from pyrl.agents.common.gradients import Metrics
from pyrl.agents.ppo import PPO
from pyrl.agents.sac import SAC
from pyrl.config.schema import Cfg, Fraction, Positive, Section, invalid, no_effect, within
from pyrl.data.batch import Rollout, Sampler, SampleSpec, TensorObs
from pyrl.errors import InputError
from pyrl.networks.pretrained import PretrainedEncoder
from pyrl.networks.weights import load_weights
from pyrl.policies.base import State
from pyrl.policies.residual import ResidualPolicy
from pyrl.registry import AGENTS, look_up
from pyrl.spaces import EnvSpec

_BASE = "base_cfg"


class ResidualConfig(Section):
    # Their placeholders stand for the sizes of what the residual observes.
    RESOLVED_LATER: ClassVar[tuple[str, ...]] = ("actor_cfg", "critic_cfg")

    base_cfg: Cfg
    residual_scale: Positive = 0.1
    # The share of the run over which the chance of applying the residual rises from 0 to 1.
    explore_ramp: Fraction = 0.0


class Residual(Algorithm):
    """It goes before PPO or SAC, which then learn on `policy.learning_spec` as they would on an env."""

    warms_up_with_policy = True
    # Whether a residual that was left out is stored as 0. PPO needs the one that was drawn.
    _stores_applied: ClassVar[bool]

    @classmethod
    def build_policy(cls, cfg: Any, spec: EnvSpec) -> ResidualPolicy:
        method, base_cfg = _base_of(cfg)
        with within(_BASE, cfg.base_cfg):
            base = method.build_policy(base_cfg, spec)
        return ResidualPolicy(base, cfg.actor_cfg, cfg.residual_scale)

    @classmethod
    def demo_request(cls, cfg: Any) -> SampleSpec:
        method, base_cfg = _base_of(cfg)
        return method.demo_request(base_cfg)

    def __init__(self, cfg: Any, context: Context) -> None:
        # The images and clouds are the base's.
        super().__init__(cfg.model_copy(update={"obs_aug": None}), context)
        self._for_base: dict[str, Any] = {"obs_aug": cfg.obs_aug, "precision": cfg.precision}
        self._chance = torch.ones((), device=self.device)
        self.needs_checkpoint = not (cfg.clone_cfg and cfg.clone_cfg.steps)

    def build_cloning(self, cfg: CloningConfig) -> Any:
        method, own = _base_of(self.cfg)
        # clone_cfg's own defaults are those of a plain actor, so only what is written counts.
        written = {name: value for name, value in cfg if name in cfg.model_fields_set}
        rates = {name: written[name] for name in ("lr", "weight_decay") if name in written}
        taken: dict[str, Any] = {
            name: written[name]
            for name in ("batch_size", "lr_schedule", "loss_type", "max_grad_norm")
            if name in written
        }
        taken |= {name: value for name, value in self._for_base.items() if name not in own.model_fields_set}
        no_effect("clone_cfg.freeze_normalizer", because="the base is frozen whole")
        keys = {name: value for name, value in own if name in own.model_fields_set}
        merged = method.Config.parse(keys | taken | {"optim_cfg": {**own.optim_cfg, **rates}}, "clone_cfg")
        with within(_BASE, self.cfg.base_cfg):
            base = method(merged, self.context)
            base.start()
        return BaseCloning(base, self.policy, cfg)

    def frozen_encoders(self) -> list[PretrainedEncoder]:
        cloning: Any = self.cloning
        return cloning.base.frozen_encoders() if self.is_pretraining else []

    def begin_collection(self, progress: float) -> None:
        self._chance.fill_(min(1.0, progress / self.cfg.explore_ramp) if self.cfg.explore_ramp else 1.0)

    def explore(self, obs: TensorObs, state: State) -> tuple[Tensor, State, dict[str, Tensor]]:
        seen, state = self.policy.see(obs, state)
        drawn = self.policy.residual(seen, False)
        applied = drawn * (torch.rand_like(drawn[:, :1]) < self._chance)
        extras = {f"seen/{key}": value for key, value in seen.items()}
        extras |= {f"state/{key}": value for key, value in state.items()}
        extras["residual"] = applied if self._stores_applied else drawn
        return self.policy.corrected(seen, applied), state, extras

    @torch.no_grad()
    def translate(self, rollout: Rollout) -> Rollout:
        """An episode's last observation was never acted on, so the base sees it now."""
        count, extras = len(rollout), rollout.extras
        ends = rollout.episode_ends.nonzero()[:, 0]
        ends = ends[rollout.next_rows[ends].argsort()]
        state = {key: extras[f"state/{key}"][ends] for key in self.policy.initial_state(1)}
        with self.autocast():
            last, _ = self.policy.see(
                {key: value[count:].to(self.device) for key, value in rollout.obs.items()}, state
            )
        obs = {key: torch.cat([extras[f"seen/{key}"], value]) for key, value in last.items()}
        return replace(rollout, obs=obs, actions=extras["residual"], extras={})

    def run_update(self, data: Any, demos: Sampler | None, progress: float = 0.0) -> Metrics:
        metrics = super().run_update(data, None, progress)
        self.policy.is_trained.fill_(1)
        return {**metrics, "residual/chance": self._chance.clone()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A checkpoint of the base's own method gives the base, as does a model_0 with other networks."""
        weights = state.get("policy", {})
        if "is_trained" in weights:
            if weights["is_trained"] or _shapes(state) == _shapes(self.state_dict()):
                return super().load_state_dict(state)
            if (state.get("cloning") or {}).get("base") is not None:
                raise InputError(
                    "The checkpoint is from the middle of cloning, so its base is not ready. Finish that "
                    "run with --auto-resume, and give its model_0.ckpt."
                )
            weights = {
                name.removeprefix("base."): x for name, x in weights.items() if name.startswith("base.")
            }
        load_weights(self.policy.base, weights, "the policy of agent_cfg.base_cfg")
        if self.cloning is not None:
            self.cloning.steps_left = 0

    def why_demos_are_unused(self) -> str | None:
        return None

    def report_settings(self, config: Cfg, total_steps: int, n_steps: int, world_size: int) -> None:
        super().report_settings(config, total_steps, n_steps, world_size)
        keys = (f"agent_cfg.dapg_{name}" for name in ("lambda", "damping", "schedule"))
        no_effect(*keys, because="the demonstrations train only the base", cfg=config)


class BaseCloning:
    """Pretraining: the base's own method learns from the demonstrations, and hands its policy over."""

    def __init__(self, base: ChunkedImitation, policy: ResidualPolicy, cfg: CloningConfig) -> None:
        self.cfg, self.steps_left, self.base, self._policy = cfg, cfg.steps, base, policy

    def step(self, demos: Sampler) -> Metrics:
        metrics = self.base.run_update(None, demos, 1 - self.steps_left / self.cfg.steps)
        self.steps_left -= 1
        if not self.steps_left:
            self._policy.base.load_state_dict(self.base.policy.state_dict())
        return {f"clone/{name.partition('/')[2]}": value for name, value in metrics.items()}

    def check(self) -> None:
        self.base.check_updates()

    def state_dict(self) -> dict[str, Any]:
        return {"base": self.base.state_dict() if self.steps_left else None}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        if state is None or state["base"] is None:
            self.steps_left = 0
        else:
            self.base.load_state_dict(state["base"])
            self.steps_left = max(1, self.cfg.steps - self.base.updates)


@AGENTS.register_module()
class ResidualPPO(Residual, PPO):
    class Config(ResidualConfig, PPO.Config):
        pass

    _stores_applied = False


@AGENTS.register_module()
class ResidualSAC(Residual, SAC):
    class Config(ResidualConfig, SAC.Config):
        explore_ramp: Fraction = 0.3

    _stores_applied = True

    def __init__(self, cfg: Config, context: Context) -> None:
        for key in filter(dict(cfg).get, ("demo_ratio", "action_limit")):
            raise invalid(key, "is not supported: the demonstrations train only the base. Remove it.")
        super().__init__(cfg, context)


def _shapes(state: Mapping[str, Any]) -> dict[tuple[str, str], Any]:
    networks = {"policy": state["policy"], **state.get("networks", {})}
    return {
        (name, key): getattr(value, "shape", None)
        for name, weights in networks.items()
        for key, value in weights.items()
    }


def _base_of(cfg: Any) -> tuple[type[ChunkedImitation], Any]:
    method, keys = look_up(AGENTS, cfg.base_cfg, _BASE)
    if not (isinstance(method, type) and issubclass(method, ChunkedImitation)):
        raise invalid(f"{_BASE}.type", f"is {cfg.base_cfg['type']!r}. Use ChunkedBC, DiffusionPolicy or ACT.")
    return method, method.Config.parse(keys, _BASE)
