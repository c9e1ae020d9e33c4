"""Proximal policy optimisation. Given demonstrations, it is DAPG."""

import logging
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from pyrl.agents.base import AgentContext, Experience, Metrics
from pyrl.agents.common.advantages import pooled_mean_and_std
from pyrl.agents.common.optimizers import Optimizer
from pyrl.agents.common.schedules import build_schedule
from pyrl.agents.imitation import Cloning
from pyrl.agents.learner import Learner, Precision, qualified
from pyrl.agents.ppo_data import TargetMaker, UpdateData
from pyrl.agents.ppo_epochs import Epochs, EpochSettings, Phase
from pyrl.agents.ppo_loss import PPOLoss
from pyrl.agents.visual_state import build_visual_state_mlp
from pyrl.config.schema import (
    Cfg,
    Count,
    CountOrAll,
    Fraction,
    NonNegative,
    Positive,
    PositiveCount,
    construct,
    invalid,
    no_effect,
)
from pyrl.data.batch import Rollout, Sampler, TensorObs
from pyrl.networks.actor_critic import build_critic
from pyrl.networks.running_stats import RunningStats
from pyrl.registry import AGENTS

logger = logging.getLogger(__name__)


@AGENTS.register_module()
class PPO(Learner):
    regime = "on_policy"
    IGNORED_KEYS = {"debug_grad": "ManiSkill2-Learn ignores it too; gradient norms are always logged"}

    def __init__(
        self,
        context: AgentContext,
        actor_cfg: Cfg,
        critic_cfg: Cfg,
        batch_size: PositiveCount = 256,
        gamma: Fraction = 0.99,
        lmbda: Fraction = 0.95,
        num_epoch: CountOrAll = 10,
        actor_epoch: CountOrAll = -1,
        critic_epoch: CountOrAll = -1,
        critic_warmup_epoch: Count = 0,
        num_mini_batch: CountOrAll = -1,
        max_kl: Positive | None = None,
        eps_clip: Positive = 0.2,
        dual_clip: Annotated[float, Field(gt=1)] | None = None,
        critic_clip: bool | Positive = False,
        critic_coeff: NonNegative = 0.5,
        entropy_coeff: float = 0.0,
        max_grad_norm: Positive | None = 0.5,
        rms_grad_clip: Positive | None = None,
        obs_norm: bool = False,
        rew_norm: bool = True,
        adv_norm: bool = True,
        recompute_value: bool = True,
        ignore_dones: bool = True,
        shared_backbone: bool = False,
        detach_actor_feature: bool = True,
        dapg_lambda: NonNegative = 0.1,
        dapg_damping: Fraction = 0.995,
        dapg_schedule: Cfg | None = None,
        clone_cfg: Cfg | None = None,
        visual_state_coeff: float = -1.0,
        visual_state_mlp_cfg: Cfg | None = None,
        micro_batch_size: PositiveCount | None = None,
        lr_schedule: Cfg | None = None,
        precision: Precision = "float32",
        compile: bool = False,
        freeze_normalizer: bool | None = None,
    ) -> None:
        super().__init__(
            context, actor_cfg, obs_norm, micro_batch_size, lr_schedule, precision, compile, freeze_normalizer
        )
        self._require_stochastic_head("PPO")
        self._epochs = _epoch_counts(num_epoch, critic_epoch, actor_epoch)
        self._warmup_epochs = critic_warmup_epoch
        self.dapg_lambda, self._dapg_damping = dapg_lambda, dapg_damping
        self._first_dapg_lambda = dapg_lambda
        self._dapg_schedule = build_schedule(dapg_schedule, "dapg_schedule")
        self._build_critic(critic_cfg, shared_backbone)
        self.return_stats = RunningStats().to(self.device) if rew_norm else None
        if self.return_stats is not None:
            self.networks["rew_rms"] = self.return_stats
        regressor = build_visual_state_mlp(visual_state_mlp_cfg, visual_state_coeff, self.policy)
        if regressor is not None:
            self._add_regressor(regressor)
        self._start()

        self.loss = PPOLoss(
            self.policy,
            self.critic,
            eps_clip=eps_clip,
            dual_clip=dual_clip,
            critic_clip=eps_clip if critic_clip is True else critic_clip or None,
            critic_coeff=critic_coeff,
            entropy_coeff=entropy_coeff,
            detach_actor_feature=detach_actor_feature and shared_backbone,
            visual_state_mlp=regressor,
            visual_state_coeff=visual_state_coeff,
        )
        self.make_targets = TargetMaker(gamma, lmbda, ignore_dones, adv_norm, self.return_stats, self.group)
        self._settings = EpochSettings(batch_size, num_mini_batch, max_kl, recompute_value, self.make_targets)
        self.phases = self._build_phases(max_grad_norm, rms_grad_clip)
        self._cloning = None if clone_cfg is None else construct(Cloning, clone_cfg, "clone_cfg", agent=self)
        self.cloning_steps_left = 0 if self._cloning is None else self._cloning.steps
        self.needs_demos = self.cloning_steps_left > 0
        self._cloned = self._acted_with_these_weights = False
        # The last rollout, and the log-probabilities of the policy that collected it.
        self._last: tuple[weakref.ref[Rollout], Tensor] | None = None
        if rms_grad_clip is not None:
            no_effect("max_grad_norm", because="rms_grad_clip takes its place")
        if not shared_backbone:
            no_effect("detach_actor_feature", because="shared_backbone is False")
        if dapg_lambda == 0:
            no_effect("dapg_damping", "dapg_schedule", because="dapg_lambda is 0")

    def _build_critic(self, cfg: Cfg, shared_backbone: bool) -> None:
        actor = self.policy.actor
        self.critic = build_critic(cfg, self.spec, share_with=actor if shared_backbone else None)
        if len(self.critic.values) != 1:
            raise invalid("critic_cfg.num_heads", "must be 1 for PPO.")
        self.networks["critic"] = self.critic.to(self.device)
        # A shared tensor that both optimisers name is the critic's, or it would be stepped twice.
        taken = set(self._add_optimizer("critic", self.critic).named.values())
        self._add_optimizer("actor", actor, leave=taken)

    def _add_regressor(self, regressor: nn.Module) -> None:
        self.networks["visual_state_mlp"] = regressor.to(self.device)
        cfg = {key: value for key, value in (self.policy.actor.optim_cfg or {}).items() if key != "param_cfg"}
        self.optimizers["visual_state_mlp"] = Optimizer(regressor, cfg, "actor_cfg.optim_cfg")

    def _build_phases(self, max_norm: float | None, rms_clip: float | None) -> dict[str, Phase]:
        shared = set(self.policy.parameters()) & set(self.critic.parameters())
        head = set(self.policy.actor.head.parameters())

        def part_of(parameter: nn.Parameter, owner: str) -> str:
            if not shared or parameter in head:
                return "other"
            return (
                "grad/visual_grad" if parameter in shared else f"grad/{owner.removesuffix('_mlp')}_mlp_grad"
            )

        def phase(loss: Callable[..., Any], owners: list[str], freeze_encoder: bool = False) -> Phase:
            parts: dict[str, dict[str, nn.Parameter]] = defaultdict(dict)
            for owner in owners:
                for name, parameter in qualified(owner, self.optimizers[owner]).items():
                    if not (freeze_encoder and parameter in shared):
                        parts[part_of(parameter, owner) if len(owners) > 1 else "all"][name] = parameter
            optimizers = [self.optimizers[owner] for owner in owners]
            step = self.gradient_step(parts, optimizers, max_norm, rms_clip)
            return Phase(self.prepared(loss), step, "actor" in owners, freeze_encoder and bool(shared))

        actor_side = [name for name in self.optimizers if name != "critic"]
        return {
            "joint": phase(self.loss.joint, [*actor_side, "critic"]),
            "actor": phase(self.loss.actor_only, actor_side),
            "critic": phase(self.loss.critic_only, ["critic"]),
            "critic_head": phase(self.loss.critic_only, ["critic"], freeze_encoder=True),
        }

    def clone(self, demos: Sampler) -> Metrics:
        assert self._cloning is not None and self.cloning_steps_left > 0
        metrics = self._cloning.step(demos)
        self.cloning_steps_left -= 1
        self._cloned, self._normalizer_frozen = True, self._cloning.freeze_normalizer
        return metrics

    def explore(self, obs: TensorObs) -> tuple[Tensor, dict[str, Tensor]]:
        self._acted_with_these_weights = True
        return super().explore(obs)

    def _sample_actions(self, obs: TensorObs) -> tuple[Tensor, dict[str, Tensor]]:
        actor = self.policy.actor
        # Without an encoder, one batched pass later is cheaper.
        if actor.encoder is None:
            return super()._sample_actions(obs)
        with self.autocast():
            obs = self.policy.normalize(obs)
            features = actor.encode(obs)
            distribution = actor.distribution(obs, features)
            actions = distribution.sample()
            acted = {"log_p": distribution.log_prob(actions)}
            if self.critic.shares_encoder:
                acted["values"] = self.critic(obs, features=features)[:, 0].to(acted["log_p"].dtype)
        return actions, acted

    def update(self, experience: Experience) -> Metrics:
        rollout = experience.rollout
        assert rollout is not None
        sizes = self.group.gather((len(rollout), self._settings.batch_size))
        if min(length for length, _ in sizes) == 0:
            logger.warning("A rank collected no steps, so this update is left out.")
            return {}
        self.follow_lr_schedule(experience.progress)
        demo_weight = self.dapg_lambda * self._dapg_schedule(experience.progress)
        demos = experience.demos if demo_weight > 0 else None
        acted = rollout.extras if self._acted_with_these_weights else {}
        # With train_cfg.n_updates above 1, the policy has moved since it acted.
        again = self._last is not None and self._last[0]() is rollout
        if self._last is not None and again:
            acted = {"log_p": self._last[1]}
        data = UpdateData(self, self.critic, rollout, acted, self._settings.batch_size)
        self._last, self._acted_with_these_weights = (weakref.ref(rollout), data.old_log_p), False
        epochs = Epochs(self, self._settings, data, sizes, demos, demo_weight)
        if self.updates == 0:
            epochs.run(self.phases["critic_head" if self._cloned else "critic"], self._warmup_epochs)
        for name, count in self._epochs.items():
            epochs.run(self.phases[name], count)
        if not again:
            # Only now, so that the epochs start from the very policy that acted.
            self._update_normalizer(rollout.obs, slice(len(rollout)))
        self.updates += 1
        metrics = epochs.means() | _sizes("policy", self.policy.actor) | _sizes("critic", self.critic)
        metrics["ppo/old_log_p"] = pooled_mean_and_std(data.old_log_p, self.group)[0]
        metrics["ppo/num_actor_epoch"] = epochs.actor_epochs
        metrics["ppo/lr"] = self.optimizers["actor"].lr
        if experience.demos is not None:
            metrics["dapg/demo_lambda"] = demo_weight
            self.dapg_lambda *= self._dapg_damping
        return metrics

    def begin_new_run(self) -> None:
        super().begin_new_run()
        if self.needs_demos and self.cloning_steps_left == 0:
            logger.info("agent_cfg.clone_cfg has no effect: the checkpoint's policy is already trained.")
        if self._warmup_epochs and self.updates > 0:
            logger.info("agent_cfg.critic_warmup_epoch has no effect: the checkpoint's critic is trained.")

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "dapg_lambda": self.dapg_lambda,
            "first_dapg_lambda": self._first_dapg_lambda,
            "cloning": None if self._cloning is None else self._cloning.state_dict(),
            "cloned": self._cloned,
            "clipping": {name: phase.step.state_dict() for name, phase in self.phases.items()},
        }

    def _load_progress(self, state: Mapping[str, Any]) -> None:
        self.dapg_lambda = state["dapg_lambda"]
        if state.get("first_dapg_lambda", self._first_dapg_lambda) != self._first_dapg_lambda:
            # The config has changed it.
            self.dapg_lambda = self._first_dapg_lambda * self._dapg_damping**self.updates
        self._cloned = state["cloned"]
        for name, phase in self.phases.items():
            phase.step.load_state_dict(state["clipping"][name])
        if self.updates > 0:
            self.cloning_steps_left = 0
        if self._cloning is not None and state["cloning"] is not None:
            self._cloning.load_state_dict(state["cloning"])
            self.cloning_steps_left = min(self.cloning_steps_left, self._cloning.steps_left)

    def _load_reference_progress(self, state: dict[str, Any]) -> dict[str, Any]:
        self.dapg_lambda = float(state.get("dapg_lambda", self.dapg_lambda))
        # It stores no count, but moments show that the critic warm-up is behind it.
        has_critic = any(key.startswith("critic.") for key in state)
        self.updates = int(has_critic and bool(state.get("critic_optim", {}).get("state")))
        if any(key.startswith("actor.head.") for key in state):
            self.cloning_steps_left = 0
        return state

    def _start_from_policy(self) -> None:
        super()._start_from_policy()
        self._cloned = True
        self._normalizer_frozen |= self._cloning is None or self._cloning.freeze_normalizer
        self.cloning_steps_left = 0


def _epoch_counts(joint: int, critic: int, actor: int) -> dict[str, int]:
    if joint >= 0 and max(critic, actor) < 0:
        return {"joint": joint}
    if joint < 0 and min(critic, actor) >= 0:
        return {"critic": critic, "actor": actor}
    raise invalid(
        "num_epoch",
        f"is {joint}, with critic_epoch={critic} and actor_epoch={actor}. For joint epochs set only "
        "num_epoch; for separate phases set num_epoch=-1 and both of the others.",
    )


@torch.no_grad()
def _sizes(name: str, network: nn.Module) -> dict[str, Tensor]:
    weights = torch.cat([x.flatten() for x in network.state_dict().values() if x.is_floating_point()])
    # The action bounds count, as in ManiSkill2-Learn, unless they are infinite.
    weights = weights.masked_fill(weights.abs() > 1e30, 0)
    return {f"param/max_{name}_abs": weights.abs().max(), f"param/{name}_norm": weights.norm()}
