"""The losses, as pure functions of tensors with one entry per sample."""

import torch
from torch import Tensor
from torch.nn import functional


def surrogate_loss(ratio: Tensor, advantages: Tensor, eps_clip: float, dual_clip: float | None) -> Tensor:
    """PPO's clipped objective. `dual_clip` bounds what a sample with a negative advantage can cost."""
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - eps_clip, 1 + eps_clip) * advantages)
    if dual_clip is not None:
        gain = torch.where(advantages < 0, torch.maximum(gain, dual_clip * advantages), gain)
    return -gain.mean()


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """An estimate of KL(old policy, new policy) that is never negative."""
    return (log_ratio.expm1() - log_ratio).mean()


def value_loss(values: Tensor, returns: Tensor, old_values: Tensor, clip: float | None) -> Tensor:
    """Mean squared error. With `clip`, a value gains nothing by moving further than that."""
    if clip is None:
        return functional.mse_loss(values, returns)
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns).square(), (clipped - returns).square()).mean()


def soft_q_target(
    rewards: Tensor, discount: Tensor | float, next_q: Tensor, next_log_p: Tensor, alpha: Tensor | float
) -> Tensor:
    """SAC's regression target, from the lowest of the target heads `next_q` (samples, heads)."""
    return rewards + discount * (next_q.amin(dim=-1) - alpha * next_log_p)


def q_loss(q: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
    """The sum over the heads of `q` (samples, heads) of each one's mean squared error."""
    errors = (q - target[:, None]).square()
    return (errors if weights is None else errors * weights[:, None]).sum() / len(target)


def expectile_loss(errors: Tensor, expectile: float) -> Tensor:
    """Squared errors, of which the positive ones weigh `expectile` and the others the rest."""
    return (torch.where(errors > 0, expectile, 1 - expectile) * errors.square()).mean()


def soft_actor_loss(q: Tensor, log_p: Tensor, alpha: Tensor) -> Tensor:
    return (alpha * log_p - q.amin(dim=-1)).mean()


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target_entropy: float) -> Tensor:
    """Lowers the temperature while the entropy is above its target."""
    return (log_alpha.exp() * (entropy.detach() - target_entropy)).sum()


def discriminator_loss(expert_logits: Tensor, policy_logits: Tensor) -> Tensor:
    """Cross-entropy with the label 0 for the expert and 1 for the policy."""
    return functional.softplus(expert_logits).mean() + functional.softplus(-policy_logits).mean()


def discriminator_reward(logits: Tensor) -> Tensor:
    """-log D, which grows as a sample looks more like the expert's."""
    return functional.softplus(-logits)
