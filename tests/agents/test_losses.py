import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyrl.agents.common import losses
from pyrl.agents.common.advantages import estimate_advantages
from pyrl.agents.common.batches import minibatches
from pyrl.agents.common.schedules import CONSTANT, Schedule
from pyrl.errors import InputError


def test_advantages_across_a_time_limit_and_a_true_ending():
    # Two envs, time-major, with a ragged last step. Env 0 times out at step 1; env 1 terminates at step 0.
    rewards = torch.tensor([1.0, 2.0, 3.0, 4.0, 5.0])
    values = torch.ones(5)
    next_values = torch.tensor([1.0, 0.0, 10.0, 2.0, 4.0])
    cuts = torch.tensor([False, True, True, True, True])
    advantages = estimate_advantages(rewards, values, next_values, cuts, 2, gamma=0.5, lmbda=0.5)
    assert advantages.tolist() == [0.5 + 0.25 * 7, 1, 7, 4, 6]


@given(count=st.integers(1, 70), num_envs=st.integers(1, 5), seed=st.integers(0, 99))
def test_advantages_equal_the_plain_recursion(count, num_envs, seed):
    generator = torch.Generator().manual_seed(seed)
    rewards, values, next_values = torch.randn(3, count, generator=generator, dtype=torch.float64)
    cuts = torch.rand(count, generator=generator) < 0.05
    wanted = [0.0] * (count + num_envs)
    for index in reversed(range(count)):
        later = 0 if cuts[index] else 0.9 * 0.95 * wanted[index + num_envs]
        wanted[index] = float(rewards[index] + 0.9 * next_values[index] - values[index]) + later
    found = estimate_advantages(rewards, values, next_values, cuts, num_envs, 0.9, 0.95)
    assert found.tolist() == pytest.approx(wanted[:count])


def test_dual_clip_bounds_negative_advantages_and_leaves_positive_ones_their_gradient():
    ratio = torch.tensor([1.0, 5.0, 2.0, 1.5], requires_grad=True)
    loss = losses.surrogate_loss(ratio, torch.tensor([2.0, -1.0, -1.0, 1.0]), eps_clip=0.2, dual_clip=3)
    loss.backward()
    assert loss.item() == pytest.approx(-(2 - 3 - 2 + 1.2) / 4)
    assert ratio.grad.tolist() == [-0.5, 0, 0.25, 0]


def test_a_clipped_value_gains_nothing_beyond_the_clip():
    one, zero = torch.ones(1), torch.zeros(1)
    assert losses.value_loss(one, one, zero, clip=None) == 0
    assert losses.value_loss(one, one, zero, clip=0.25) == 0.75**2


def test_the_discriminator_labels_the_expert_0_and_rewards_resemblance():
    logit = torch.tensor([-2.0])
    d = 1 / (1 + math.exp(2))
    assert losses.discriminator_loss(logit, logit).item() == pytest.approx(-math.log(1 - d) - math.log(d))
    assert losses.discriminator_reward(logit).item() == pytest.approx(-math.log(d))
    assert losses.discriminator_reward(torch.tensor([-1000.0])).item() == 1000


def test_minibatches_are_full_and_repeat_no_sample_until_they_must():
    first, second, third = (indices.tolist() for indices in minibatches(10, 4, 3))
    assert len(set(first + second)) == 8 and len(set(third)) == 4


@pytest.mark.parametrize(
    ("cfg", "factors"),
    [
        (None, [1, 1, 1, 1]),
        (dict(type="linear"), [1, 0.75, 0.5, 0]),
        (dict(type="cosine", final=0.2), [1, 0.6 + 0.4 * math.sqrt(0.5), 0.6, 0.2]),
        (dict(type="exponential", final=1e-4), [1, 0.1, 0.01, 1e-4]),
        (dict(final=3, start=0.25, end=0.75), [1, 1, 2, 3]),
    ],
)
def test_schedules(cfg, factors):
    schedule = CONSTANT if cfg is None else Schedule.parse(cfg, "lr_schedule")
    assert [schedule(progress) for progress in (0, 0.25, 0.5, 1)] == pytest.approx(factors)


@pytest.mark.parametrize("cfg", [dict(type="exponential"), dict(start=0.5, end=0.5), dict(type="step")])
def test_impossible_schedules_are_refused(cfg):
    with pytest.raises(InputError, match=r"lr_schedule\.(final|end|type)"):
        Schedule.parse(cfg, "lr_schedule")
