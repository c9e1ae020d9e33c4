"""A rollout as one PPO update sees it: log-probabilities, values and targets, each computed at most once."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrl.agents.common.advantages import estimate_advantages, pooled_mean_and_std
from pyrl.agents.common.batches import send, spans, take
from pyrl.agents.learner import Learner
from pyrl.agents.ppo_loss import Minibatch
from pyrl.data.batch import Rollout, TensorObs
from pyrl.distributed import Group
from pyrl.networks.actor_critic import ContinuousCritic
from pyrl.networks.running_stats import RunningStats

# A pass without gradients takes a minibatch at a time, or more where observations are small.
_PASS_BYTES = 2**20
_MAX_PASS_ROWS = 2048


@dataclass(frozen=True)
class Targets:
    advantages: Tensor
    # These two are in the critic's units: divided by the standard deviation of returns, if that is kept.
    returns: Tensor
    old_values: Tensor
    metrics: dict[str, Tensor]


@dataclass(frozen=True)
class TargetMaker:
    gamma: float
    lmbda: float
    ignore_dones: bool
    adv_norm: bool
    return_stats: RunningStats | None
    group: Group

    def __call__(self, rollout: Rollout, critic_outputs: Tensor) -> Targets:
        """`critic_outputs` has an entry for each row of `rollout.obs`. Updates the return statistics."""
        stats = self.return_stats
        unscaled = critic_outputs if stats is None else critic_outputs * stats.std
        values, next_values = unscaled[: len(rollout)], unscaled[rollout.next_rows]
        if not self.ignore_dones:
            next_values = next_values.masked_fill(rollout.dones.bool(), 0)
        advantages = estimate_advantages(
            rollout.rewards,
            values,
            next_values,
            rollout.episode_ends.bool(),
            rollout.num_envs,
            self.gamma,
            self.lmbda,
        )
        returns = advantages + values
        metrics = {"ppo/ori_returns": pooled_mean_and_std(returns, self.group)[0]}
        metrics["ppo/v_target"] = metrics["ppo/ori_returns"]
        if stats is not None:
            stats.update(returns, self.group)
            returns, values = returns / stats.std, values / stats.std
            metrics["ppo/v_target"] = metrics["ppo/ori_returns"] / stats.std[0]
        if self.adv_norm:
            mean, std = pooled_mean_and_std(advantages, self.group)
            advantages = (advantages - mean) / (std + 1e-8)
            metrics |= {
                "ppo/adv_mean": mean,
                "ppo/adv_std": std,
                "ppo/max_normed_adv": advantages.abs().max(),
            }
        return Targets(advantages, returns, values, metrics)


class UpdateData:
    def __init__(
        self,
        agent: Learner,
        critic: ContinuousCritic,
        rollout: Rollout,
        acted: dict[str, Tensor],
        batch_size: int,
    ) -> None:
        """`acted` holds the log-probabilities and values that are still true of the current weights."""
        self.rollout = rollout
        self._agent, self._critic = agent, critic
        self._stored = next(iter(rollout.obs.values()))
        small_rows = min(_MAX_PASS_ROWS, _PASS_BYTES // agent.spec.obs_nbytes)
        self._pass_rows = agent.micro_batch_size or max(batch_size, small_rows)
        self._features: Tensor | None = None
        self._values = acted.get("values", rollout.rewards[:0])
        self.old_log_p = acted["log_p"] if "log_p" in acted else self._compute_log_p()
        self._columns = self.old_log_p

    def weights_changed(self, encoder_too: bool) -> None:
        self._values = self._values[:0]
        if encoder_too:
            self._features = None

    def keep_features(self) -> None:
        """Encode every observation once, for epochs that leave the shared encoder as it is."""
        if self._features is None:
            encode = self._agent.policy.actor.encode
            self._features = self._over(0, len(self._stored), lambda obs, _: encode(obs))

    def critic_outputs(self) -> Tensor:
        if self._features is not None:
            with torch.no_grad(), self._agent.autocast():
                parts = [self._critic({}, features=part) for part in self._features.split(_MAX_PASS_ROWS)]
            return torch.cat(parts)[:, 0].to(self._values.dtype)
        if len(self._values) < len(self._stored):
            rest = self._over(len(self._values), len(self._stored), lambda obs, _: self._critic(obs)[:, 0])
            self._values = torch.cat([self._values, rest.to(self._values.dtype)])
        return self._values

    def set_targets(self, targets: Targets) -> None:
        self._columns = torch.stack([self.old_log_p, targets.advantages, targets.returns, targets.old_values])

    def minibatch(self, rows: Tensor, encoded: bool) -> Minibatch:
        """`rows` is on the CPU. With `encoded`, the kept features stand in for the observations."""
        device = self._agent.device
        on_device = send(rows, device)
        if encoded and self._features is not None:
            obs, features = {}, self._features.index_select(0, on_device)
        else:
            obs, features = take(self.rollout.obs, rows if self._stored.is_cpu else on_device, device), None
        actions = self.rollout.actions.index_select(0, on_device)
        return Minibatch(obs, features, actions, *self._columns.index_select(1, on_device))

    def _compute_log_p(self) -> Tensor:
        actor, actions = self._agent.policy.actor, self.rollout.actions
        if not self._critic.shares_encoder:
            return self._over(
                0, len(actions), lambda obs, rows: actor.distribution(obs).log_prob(actions[rows])
            )

        def with_values(obs: TensorObs, rows: slice) -> Tensor:
            features = actor.encode(obs)
            log_p = actor.distribution(obs, features).log_prob(actions[rows])
            return torch.stack([log_p, self._critic(obs, features=features)[:, 0].to(log_p.dtype)], dim=1)

        log_p, self._values = self._over(0, len(actions), with_values).unbind(1)
        return log_p

    @torch.no_grad()
    def _over(self, start: int, stop: int, function: Callable[[TensorObs, slice], Tensor]) -> Tensor:
        """Apply `function` to the normalised observations of those rows, a piece at a time."""
        agent = self._agent
        parts = [slice(start + s.start, start + s.stop) for s in spans(stop - start, self._pass_rows)]
        with agent.autocast():
            return torch.cat(
                [
                    function(agent.policy.normalize(take(self.rollout.obs, rows, agent.device)), rows)
                    for rows in parts
                ]
            )
