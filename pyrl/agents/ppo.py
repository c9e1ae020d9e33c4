"""Proximal policy optimisation. Given demonstrations, it is DAPG."""

import logging
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from pyrl.agents.base import Context
from pyrl.agents.common import losses
from pyrl.agents.common.actor_critic import ActorCritic
from pyrl.agents.common.advantages import estimate_advantages, pooled_mean_and_std
from pyrl.agents.common.batches import join, minibatches, spans, take
from pyrl.agents.common.gradients import TAKEN, GradientStep, Limit, Metrics, Terms, on_the_host
from pyrl.agents.common.optimizers import Optimizer
from pyrl.agents.common.schedules import CONSTANT, Schedule
from pyrl.config.schema import Cfg, Count, CountOrAll, Fraction, NonNegative, Positive, invalid, no_effect
from pyrl.data.batch import Batch, Rollout, Sampler, TensorObs, to_device
from pyrl.networks.inputs import blank_obs
from pyrl.networks.running_stats import RunningStats
from pyrl.networks.visuomotor import Visuomotor
from pyrl.policies.base import State
from pyrl.registry import AGENTS, NETWORKS, build
from pyrl.spaces import STATE

logger = logging.getLogger(__name__)

KL = "ppo/approx_kl"
# A step is dropped, with all that follow it, once the KL passes this multiple of max_kl.
KL_MARGIN = 1.5
VISUAL_STATE = "visual_state"
# A pass without gradients takes a minibatch at a time, or more where observations are small.
_PASS_BYTES, _MAX_PASS_SAMPLES = 2**20, 2048


@dataclass(frozen=True)
class Minibatch:
    obs: TensorObs
    # Set in place of `obs` while the shared encoder is frozen.
    features: Tensor | None
    actions: Tensor
    old_log_p: Tensor
    advantages: Tensor
    # These two are in the critic's units: divided by the standard deviation of returns, if that is kept.
    returns: Tensor
    old_values: Tensor


@AGENTS.register_module()
class PPO(ActorCritic):
    class Config(ActorCritic.Config):
        IGNORED_KEYS = {"debug_grad": "ManiSkill2-Learn ignores it too; gradient norms are always logged"}

        lmbda: Fraction = 0.95
        num_epoch: CountOrAll = 10
        actor_epoch: CountOrAll = -1
        critic_epoch: CountOrAll = -1
        critic_warmup_epoch: Count = 0
        num_mini_batch: CountOrAll = -1
        max_kl: Positive | None = None
        eps_clip: Positive = 0.2
        dual_clip: Annotated[float, Field(gt=1)] | None = None
        critic_clip: bool | Positive = False
        critic_coeff: NonNegative = 0.5
        entropy_coeff: float = 0.0
        max_grad_norm: Positive | None = 0.5
        rms_grad_clip: Positive | None = None
        rew_norm: bool = True
        adv_norm: bool = True
        recompute_value: bool = True
        detach_actor_feature: bool = True
        dapg_lambda: NonNegative = 0.1
        dapg_damping: Fraction = 0.995
        dapg_schedule: Schedule | None = None
        visual_state_coeff: float = -1.0
        visual_state_mlp_cfg: Cfg | None = None

    runner = "on_policy"
    console_metrics = {KL: "KL"}

    def __init__(self, cfg: Config, context: Context) -> None:
        super().__init__(cfg, context)
        self._epochs = _epoch_counts(cfg.num_epoch, cfg.critic_epoch, cfg.actor_epoch)
        self.dapg_lambda = cfg.dapg_lambda
        self.critic = self.build_critic(cfg.critic_cfg, shared_backbone=cfg.shared_backbone)
        if len(self.critic.values) != 1:
            raise invalid("critic_cfg.num_heads", "must be 1 for PPO.")
        self.rew_rms = RunningStats() if cfg.rew_norm else None
        critic = self.add_optimizer("critic", self.critic)
        # A shared tensor that both optimizers name is the critic's, or it would be stepped twice.
        actor_side = [self.add_optimizer("actor", self.policy.actor, leave=set(critic.named.values()))]
        self.visual_state_mlp = self._build_visual_state_mlp(cfg)
        if self.visual_state_mlp is not None:
            adam = {key: value for key, value in self.policy.actor.optim_cfg.items() if key != "param_cfg"}
            key = "actor_cfg.optim_cfg"
            actor_side.append(self.add_optimizer("visual_state_mlp", self.visual_state_mlp, adam, key))
        self._shared = set(self.policy.parameters()) & set(self.critic.parameters())
        # The kinds of epoch. In the last, the critic learns on a shared encoder that stays as it is.
        self.phases = {
            "joint": self._phase([*actor_side, critic]),
            "actor": self._phase(actor_side),
            "critic": self._phase([critic]),
            "critic_head": self._phase([critic], frozen=self._shared),
        }
        self._acted_with_these_weights = False
        # The last rollout, and the log-probabilities of the policy that collected it.
        self._last: tuple[Callable[[], Rollout | None], Tensor] = (lambda: None, torch.empty(0))
        if cfg.rms_grad_clip is not None:
            no_effect("max_grad_norm", because="rms_grad_clip takes its place")
        if cfg.dapg_lambda == 0:
            no_effect("dapg_damping", "dapg_schedule", because="dapg_lambda is 0")

    def collect_actions(self, obs: TensorObs, state: State) -> tuple[Tensor, State, dict[str, Tensor]]:
        self._acted_with_these_weights = True
        return super().collect_actions(obs, state)

    def explore(self, obs: TensorObs, state: State) -> tuple[Tensor, State, dict[str, Tensor]]:
        actor = self.policy.actor
        # Without an encoder, one batched pass later is cheaper.
        if actor.encoder is None:
            return super().explore(obs, state)
        obs = self.policy.normalize(obs)
        features = actor.encode(obs)
        # Log-probabilities and values follow from these later, in large batches, at a fraction of the cost.
        return actor.distribution(obs, features).sample(), state, {"features": features}

    def update(self, rollout: Rollout, demos: Sampler | None, progress: float) -> Metrics:
        cfg = self.cfg
        sizes = self.group.gather((len(rollout), cfg.batch_size))
        if min(length for length, _ in sizes) == 0:
            logger.warning("A rank collected no steps, so this update is left out.")
            return {}
        # All ranks take the same number of steps, and stop together.
        size, total = min(len(rollout), cfg.batch_size), sum(map(min, sizes))
        whole = math.ceil(sum(length for length, _ in sizes) / total)
        steps = cfg.num_mini_batch if cfg.num_mini_batch > 0 else whole
        # With train_cfg.n_updates above 1, the policy has moved since it acted.
        again = self._last[0]() is rollout
        known = (
            {"log_p": self._last[1]} if again else rollout.extras if self._acted_with_these_weights else {}
        )
        cache = RolloutCache(self, rollout, known)
        self._last, self._acted_with_these_weights = (weakref.ref(rollout), cache.old_log_p), False
        demo_weight = self.dapg_lambda * (cfg.dapg_schedule or CONSTANT)(progress)
        weight = torch.full((), demo_weight, dtype=cache.old_log_p.dtype, device=self.device)
        limit, log, actor_epochs = Limit(KL, KL_MARGIN * (cfg.max_kl or math.inf)), _Log(), 0

        warm_up = {
            "critic_head" if self.is_cloned else "critic": cfg.critic_warmup_epoch * (self.updates == 0)
        }
        for phase, epochs in (*warm_up.items(), *self._epochs.items()):
            step, trains_actor = self.phases[phase], phase in ("joint", "actor")
            loss = {"joint": self.joint_loss, "actor": self.actor_loss}.get(phase, self.critic_loss)
            encoder_is_frozen = phase == "critic_head" and bool(self._shared)
            for epoch in range(epochs):
                if encoder_is_frozen:
                    cache.keep_features()
                if epoch == 0 or cfg.recompute_value:
                    targets, statistics = self.compute_returns(rollout, cache.values())
                    columns = torch.stack([cache.old_log_p, *targets])
                    log.add(statistics)
                cache.weights_changed(encoder_too=not encoder_is_frozen)
                actor_epochs += trains_actor
                reports = []
                with self.training(*step.optimizers):
                    for indices in minibatches(len(rollout), size, steps):
                        shown = (
                            demos.sample(size) if demos is not None and demo_weight and trains_actor else None
                        )
                        batch = cache.minibatch(indices, columns)
                        reports.append(
                            self.optimize(step, loss, batch, shown, weight, limit=limit, total=total)
                        )
                        # Asking a GPU would make it wait, so there the rest are queued, and dropped.
                        if not (step.is_queued or reports[-1][TAKEN]):
                            break
                step.check()
                if not all(map(log.add_step, on_the_host(reports))):
                    break

        if not again:
            # Only now, so that the epochs start from the very policy that acted.
            self.update_normalizer(rollout)
        metrics = log.means() | _sizes("policy", self.policy.actor) | _sizes("critic", self.critic)
        metrics["ppo/old_log_p"] = pooled_mean_and_std(cache.old_log_p, self.group)[0]
        metrics |= {"ppo/num_actor_epoch": actor_epochs, "ppo/lr": self.optimizers["actor"].lr}
        if demos is not None:
            metrics["dapg/demo_lambda"] = demo_weight
            self.dapg_lambda *= cfg.dapg_damping
        return metrics

    def compute_returns(self, rollout: Rollout, outputs: Tensor) -> tuple[tuple[Tensor, ...], Terms]:
        """Advantages, returns and old values, from the critic's `outputs` for each of `rollout.obs`."""
        cfg, stats = self.cfg, self.rew_rms
        unscaled = outputs if stats is None else outputs * stats.std
        values, next_values = unscaled[: len(rollout)], unscaled[rollout.next_rows]
        if not cfg.ignore_dones:
            next_values = next_values.masked_fill(rollout.dones.bool(), 0)
        advantages = estimate_advantages(
            rollout.rewards,
            values,
            next_values,
            rollout.episode_ends.bool(),
            rollout.num_envs,
            cfg.gamma,
            cfg.lmbda,
        )
        returns = advantages + values
        metrics = dict.fromkeys(
            ["ppo/ori_returns", "ppo/v_target"], pooled_mean_and_std(returns, self.group)[0]
        )
        if stats is not None:
            stats.update(returns, self.group)
            returns, values = returns / stats.std, values / stats.std
            metrics["ppo/v_target"] = metrics["ppo/ori_returns"] / stats.std[0]
        if cfg.adv_norm:
            mean, std = pooled_mean_and_std(advantages, self.group)
            advantages = (advantages - mean) / (std + 1e-8)
            metrics |= {
                "ppo/adv_mean": mean,
                "ppo/adv_std": std,
                "ppo/max_normed_adv": advantages.abs().max(),
            }
        return (advantages, returns, values), metrics

    def joint_loss(self, batch: Minibatch, demos: Batch | None, demo_weight: Tensor) -> tuple[Tensor, Terms]:
        loss, terms, obs, features = self._actor_pass(batch, demos, demo_weight)
        error = self._value_error(batch, obs, features)
        return loss + self.cfg.critic_coeff * error, terms | {"ppo/critic_err": error}

    def actor_loss(self, batch: Minibatch, demos: Batch | None, demo_weight: Tensor) -> tuple[Tensor, Terms]:
        return self._actor_pass(batch, demos, demo_weight)[:2]

    def critic_loss(self, batch: Minibatch, demos: Batch | None, demo_weight: Tensor) -> tuple[Tensor, Terms]:
        obs = self.policy.normalize(batch.obs) if batch.features is None else {}
        error = self._value_error(batch, obs, batch.features)
        loss = self.cfg.critic_coeff * error
        return loss, {"ppo/critic_mse": error, "ppo/critic_loss": loss}

    def _value_error(self, batch: Minibatch, obs: TensorObs, features: Tensor | None) -> Tensor:
        clip = self.cfg.eps_clip if self.cfg.critic_clip is True else self.cfg.critic_clip or None
        values = self.critic(obs, features=features)[:, 0].to(batch.returns.dtype)
        return losses.value_loss(values, batch.returns, batch.old_values, clip)

    def _actor_pass(
        self, batch: Minibatch, demos: Batch | None, demo_weight: Tensor
    ) -> tuple[Tensor, Terms, TensorObs, Tensor]:
        """One pass over the minibatch and the demonstrations. Also returns what the critic needs."""
        cfg, actor, count = self.cfg, self.policy.actor, len(batch.actions)
        obs = self.policy.normalize(batch.obs if demos is None else join(batch.obs, demos.obs))
        actions = batch.actions if demos is None else torch.cat([batch.actions, demos.actions])
        features = actor.encode(obs)
        own_features = features[:count]
        if cfg.detach_actor_feature and cfg.shared_backbone:
            features = torch.cat([own_features.detach(), features[count:]])
        distribution = actor.distribution(obs, features)
        log_p = distribution.log_prob(actions)
        with torch.set_grad_enabled(cfg.entropy_coeff != 0):
            entropy = distribution.entropy()[:count].mean()
        log_ratio = log_p[:count] - batch.old_log_p
        ratio = log_ratio.exp()
        loss = losses.surrogate_loss(ratio, batch.advantages, cfg.eps_clip, cfg.dual_clip)
        with torch.no_grad():
            terms = {
                "ppo/log_p": log_p[:count].mean(),
                "ppo/actor_loss": loss,
                KL: losses.approximate_kl(log_ratio),
                "ppo/mean_p_ratio": ratio.mean(),
                "ppo/max_p_ratio": ratio.max(),
                "ppo/clip_frac": ((ratio - 1).abs() > cfg.eps_clip).mean(dtype=ratio.dtype),
                "ppo/entropy": entropy,
                "ppo/policy_std": distribution.std[:count].mean(),
            }
        terms["ppo/entropy_loss"] = -cfg.entropy_coeff * entropy
        if cfg.entropy_coeff != 0:
            loss = loss + terms["ppo/entropy_loss"]
        if demos is not None:
            terms["dapg/demo_nll_loss"] = -log_p[count:].mean()
            terms["dapg/demo_actor_loss"] = demo_weight * terms["dapg/demo_nll_loss"]
            loss = loss + terms["dapg/demo_actor_loss"]
        if self.visual_state_mlp is not None:
            target = batch.obs[VISUAL_STATE].reshape(count, -1).to(log_p.dtype)
            predicted = self.visual_state_mlp(_visual_part(own_features, obs)).to(log_p.dtype)
            terms["ppo/visual_state_loss"] = functional.mse_loss(predicted, target)
            loss = loss + cfg.visual_state_coeff * terms["ppo/visual_state_loss"]
        return loss, terms, {key: value[:count] for key, value in obs.items()}, own_features

    def _phase(self, optimizers: list[Optimizer], frozen: Any = frozenset()) -> GradientStep:
        head = set(self.policy.actor.head.parameters())

        def norm_name(optimizer: Optimizer, parameter: Tensor) -> str:
            if len(optimizers) == 1 or not self._shared or parameter in head:
                return "other"
            owner = optimizer.name.removesuffix("_mlp")
            return "grad/visual_grad" if parameter in self._shared else f"grad/{owner}_mlp_grad"

        return self.gradient_step(optimizers, norm_name, frozen, rms_clip=self.cfg.rms_grad_clip)

    def _build_visual_state_mlp(self, cfg: Config) -> nn.Module | None:
        """An auxiliary task for the encoder: to predict the entry "visual_state" from what it sees."""
        if (cfg.visual_state_mlp_cfg is None) == (cfg.visual_state_coeff > 0):
            raise invalid(
                "visual_state_coeff", "above 0 and visual_state_mlp_cfg go together. Set both or neither."
            )
        if cfg.visual_state_mlp_cfg is None:
            return None
        if VISUAL_STATE not in self.spec.obs or not isinstance(self.policy.actor.backbone, Visuomotor):
            raise invalid(
                "visual_state_mlp_cfg",
                f"needs a Visuomotor actor and an observation entry {VISUAL_STATE!r}, which no ManiSkill "
                "task has. Add the entry with a wrapper, or remove this key and visual_state_coeff.",
            )
        mlp = build(NETWORKS, cfg.visual_state_mlp_cfg, "visual_state_mlp_cfg", spec=self.spec)
        obs = blank_obs(self.spec, 2, self.device)
        with torch.no_grad():
            features = _visual_part(self.policy.eval().actor.encode(obs), obs)
            width = mlp.to(self.device).eval()(features).shape[-1]
        if width != (needed := math.prod(self.spec.obs[VISUAL_STATE].shape)):
            raise invalid("visual_state_mlp_cfg", f"gives {width} numbers. End its mlp_spec with {needed}.")
        return mlp

    def extra_state(self) -> dict[str, Any]:
        return {
            "dapg_lambda": self.dapg_lambda,
            "first_dapg_lambda": self.cfg.dapg_lambda,
            "clipping": {name: step.state_dict() for name, step in self.phases.items()},
        }

    def load_extra_state(self, state: Mapping[str, Any]) -> None:
        self.dapg_lambda, first = state["dapg_lambda"], self.cfg.dapg_lambda
        if state.get("first_dapg_lambda", first) != first:
            # The config has changed it.
            self.dapg_lambda = first * self.cfg.dapg_damping**self.updates
        for name, step in self.phases.items():
            step.load_state_dict(state["clipping"][name])

    def start_from_policy(self) -> None:
        super().start_from_policy()
        self.normalizer_frozen |= self.cloning is None

    def begin_new_run(self) -> None:
        super().begin_new_run()
        if self.cfg.critic_warmup_epoch and self.updates > 0:
            logger.info("agent_cfg.critic_warmup_epoch has no effect: the checkpoint's critic is trained.")

    def report_settings(self, config: Cfg, total_steps: int, n_steps: int, world_size: int) -> None:
        super().report_settings(config, total_steps, n_steps, world_size)
        if not self.context.has_demos:
            keys = (f"agent_cfg.dapg_{name}" for name in ("lambda", "damping", "schedule"))
            no_effect(*keys, because="there are no demonstrations", cfg=config)

    def why_demos_are_unused(self) -> str | None:
        return None if self.dapg_lambda else "agent_cfg.dapg_lambda is 0"

    @property
    def title(self) -> str:
        return "DAPG+PPO" if self.context.has_demos and type(self) is PPO else super().title


class RolloutCache:
    """Log-probabilities, values and features of a rollout, each computed at most once for given weights."""

    def __init__(self, ppo: PPO, rollout: Rollout, known: dict[str, Tensor]) -> None:
        """`known` holds log-probabilities, values or features that are still true of the current weights."""
        self._ppo, self._rollout, self._stored = ppo, rollout, next(iter(rollout.obs.values()))
        many = min(_MAX_PASS_SAMPLES, _PASS_BYTES // ppo.spec.obs_nbytes)
        self._pass_size = ppo.cfg.micro_batch_size or max(ppo.cfg.batch_size, many)
        self._features: Tensor | None = None
        self._values = known.get("values", rollout.rewards[:0])
        self.old_log_p = known["log_p"] if "log_p" in known else self._compute_log_p(known.get("features"))

    def weights_changed(self, encoder_too: bool) -> None:
        self._values = self._values[:0]
        if encoder_too:
            self._features = None

    def keep_features(self) -> None:
        """Encode every observation once, for epochs that leave the shared encoder as it is."""
        if self._features is None:
            self._features = self._over(
                0, len(self._stored), lambda obs, _: self._ppo.policy.actor.encode(obs)
            )

    def values(self) -> Tensor:
        critic = self._ppo.critic
        if self._features is not None:
            with torch.no_grad(), self._ppo.autocast():
                parts = [critic({}, features=part) for part in self._features.split(_MAX_PASS_SAMPLES)]
            return torch.cat(parts)[:, 0].to(self._values.dtype)
        if len(self._values) < len(self._stored):
            rest = self._over(len(self._values), len(self._stored), lambda obs, _: critic(obs)[:, 0])
            self._values = torch.cat([self._values, rest.to(self._values.dtype)])
        return self._values

    def minibatch(self, indices: Tensor, columns: Tensor) -> Minibatch:
        """`indices` is on the CPU. Kept features stand in for the observations."""
        device = self._ppo.device
        on_device = to_device(indices, device)
        if self._features is not None:
            obs, features = {}, self._features.index_select(0, on_device)
        else:
            obs, features = (
                take(self._rollout.obs, indices if self._stored.is_cpu else on_device, device),
                None,
            )
        actions = self._rollout.actions.index_select(0, on_device)
        return Minibatch(obs, features, actions, *columns.index_select(1, on_device))

    def _compute_log_p(self, known_features: Tensor | None) -> Tensor:
        actor, critic, actions = self._ppo.policy.actor, self._ppo.critic, self._rollout.actions

        def with_values(obs: TensorObs, part: slice) -> Tensor:
            features = actor.encode(obs) if known_features is None else known_features[part]
            log_p = actor.distribution(obs, features).log_prob(actions[part])
            values = [critic(obs, features=features)[:, 0].to(log_p.dtype)] if critic.shares_encoder else []
            return torch.stack([log_p, *values], dim=1)

        log_p, *values = self._over(0, len(actions), with_values).unbind(1)
        self._values = values[0] if values else self._values
        return log_p

    @torch.no_grad()
    def _over(self, start: int, stop: int, function: Callable[[TensorObs, slice], Tensor]) -> Tensor:
        """Apply `function` to those normalised observations, a batch at a time."""
        ppo, obs = self._ppo, self._rollout.obs
        parts = [slice(start + s.start, start + s.stop) for s in spans(stop - start, self._pass_size)]
        with ppo.autocast():
            return torch.cat(
                [function(ppo.policy.normalize(take(obs, part, ppo.device)), part) for part in parts]
            )


class _Log:
    def __init__(self) -> None:
        self._values: dict[str, list[Any]] = defaultdict(list)

    def add(self, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self._values[name].append(value)

    def add_step(self, report: dict[str, float]) -> bool:
        """Returns whether the step was taken. One that was not still shows why."""
        is_taken = bool(report.pop(TAKEN))
        self.add({n: x for n, x in report.items() if is_taken or (n.startswith("ppo/") and math.isfinite(x))})
        return is_taken

    def means(self) -> dict[str, Tensor | float]:
        return {name: sum(values) / len(values) for name, values in self._values.items()}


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


def _visual_part(features: Tensor, obs: TensorObs) -> Tensor:
    """A Visuomotor's features without the robot's state, which they end with."""
    return features[:, : features.shape[1] - (obs[STATE][0].numel() if STATE in obs else 0)]


@torch.no_grad()
def _sizes(name: str, network: nn.Module) -> dict[str, Tensor]:
    weights = torch.cat([x.flatten() for x in network.state_dict().values() if x.is_floating_point()])
    # The action bounds count, as in ManiSkill2-Learn, unless they are infinite.
    weights = weights.masked_fill(weights.abs() > 1e30, 0)
    return {f"param/max_{name}_abs": weights.abs().max(), f"param/{name}_norm": weights.norm()}
