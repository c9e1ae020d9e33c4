"""Generalised advantage estimation over a time-major rollout."""

import torch
from torch import Tensor

from pyrl.distributed import Group


def discounted_sums(deltas: Tensor, decay: Tensor, stride: int) -> Tensor:
    """Solve `sums[i] = deltas[i] + decay[i] * sums[i + stride]`, with nothing beyond the last sample.

    Each round doubles the number of steps summed, so T time steps take log2(T) rounds.
    """
    sums, decay = deltas.clone(), decay.clone()
    while stride < len(sums):
        sums[:-stride] += decay[:-stride] * sums[stride:]
        decay[:-stride] = decay[:-stride] * decay[stride:]
        stride *= 2
    return sums


def estimate_advantages(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    cuts: Tensor,
    num_envs: int,
    gamma: float,
    lmbda: float,
) -> Tensor:
    """`next_values` is zero where nothing is to be bootstrapped; the recursion stops at `cuts`."""
    deltas = (rewards + gamma * next_values - values).double()
    return discounted_sums(deltas, (~cuts).double() * (gamma * lmbda), num_envs).to(values.dtype)


def pooled_mean_and_std(values: Tensor, group: Group) -> tuple[Tensor, Tensor]:
    """The mean and population standard deviation of all ranks' values together."""
    wide = values.double()
    count, total, squares = group.sum_(
        torch.stack([wide.new_full((), len(wide)), wide.sum(), wide.dot(wide)])
    )
    mean = total / count
    return mean.to(values.dtype), (squares / count - mean**2).clamp_min(0).sqrt().to(values.dtype)
