"""Holds the heads to torch.distributions."""

import math

import pytest
import torch
from torch import distributions as reference

from pyrl.errors import InputError
from pyrl.registry import NETWORKS, build
from tests.networks.helpers import make_spec

LOW, HIGH = torch.tensor([-1.0, 0.0]), torch.tensor([3.0, 0.5])
SCALE, BIAS = (HIGH - LOW) / 2, (HIGH + LOW) / 2


def head(kind, low=(-1, 0), high=(3, 0.5), num_choices=None, **options):
    torch.manual_seed(0)
    return build(NETWORKS, dict(type=kind, **options), "head_cfg", spec=make_spec({}, low, high, num_choices))


def test_gaussian_density_and_entropy():
    outputs, actions = torch.randn(5, 4), torch.randn(5, 2) * 3
    ours = head("GaussianHead", log_std_bound=[-0.5, 0.5])(outputs)
    normal = reference.Normal(
        outputs[:, :2].tanh() * SCALE + BIAS, outputs[:, 2:].clamp(-0.5, 0.5).exp() * SCALE
    )
    torch.testing.assert_close(ours.log_prob(actions), normal.log_prob(actions).sum(-1))
    torch.testing.assert_close(ours.entropy(), normal.entropy().sum(-1))
    torch.testing.assert_close(ours.std, normal.stddev)


def test_gaussian_samples_have_the_stated_spread():
    ours = head("GaussianHead", predict_std=False, init_log_std=1, clip_return=False)(torch.zeros(20000, 2))
    samples = ours.sample()
    assert not samples.requires_grad
    torch.testing.assert_close(samples.std(0), math.e * SCALE, rtol=0.03, atol=0)
    torch.testing.assert_close((samples.mean(0) - BIAS) / SCALE, torch.zeros(2), rtol=0, atol=0.08)


def test_clipped_samples_come_with_their_own_density():
    ours = head("GaussianHead", predict_std=False, init_log_std=1)(torch.zeros(200, 2))
    actions, log_probs = ours.rsample_with_log_prob()
    assert torch.equal(actions.amin(0), LOW) and torch.equal(actions.amax(0), HIGH)
    assert torch.equal(log_probs, ours.log_prob(actions))


def test_squashed_density_is_that_of_a_transformed_normal():
    module = head("TanhGaussianHead", epsilon=1e-12)
    outputs = (torch.randn(50, 4, dtype=torch.float64) * 0.3).requires_grad_()
    ours = module(outputs)
    transformed = reference.TransformedDistribution(
        reference.Normal(outputs[:, :2], outputs[:, 2:].exp()),
        [reference.TanhTransform(), reference.AffineTransform(BIAS, SCALE)],
    )
    actions, log_probs = ours.rsample_with_log_prob()
    expected = transformed.log_prob(actions).sum(-1)
    torch.testing.assert_close(log_probs, expected, rtol=0, atol=1e-6)
    torch.testing.assert_close(ours.log_prob(actions), expected, rtol=0, atol=1e-6)
    gradients = [
        torch.autograd.grad(each.sum(), outputs, retain_graph=True) for each in (log_probs, expected)
    ]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-5)


def test_a_squashed_action_on_a_bound_has_a_finite_density():
    assert head("TanhGaussianHead")(torch.zeros(2, 4)).log_prob(torch.stack([LOW, HIGH])).isfinite().all()


def test_categorical_density_entropy_and_frequencies():
    logits = torch.tensor([[0.0, 2.0, 1.0]]).expand(20000, 3)
    ours, expected = head("CategoricalHead", num_choices=3)(logits), reference.Categorical(logits=logits)
    actions = ours.sample()
    torch.testing.assert_close(actions.bincount() / len(actions), expected.probs[0], rtol=0, atol=0.01)
    torch.testing.assert_close(ours.log_prob(actions), expected.log_prob(actions))
    torch.testing.assert_close(ours.entropy(), expected.entropy())
    assert (ours.mode() == 1).all()


@pytest.mark.parametrize("kind, squash", [("TanhHead", torch.tanh), ("BasicHead", lambda values: values)])
def test_deterministic_heads(kind, squash):
    outputs = torch.randn(4, 2) * 2
    silent = head(kind, noise_std=0)(outputs)
    torch.testing.assert_close(silent.mode(), squash(outputs) * SCALE + BIAS)
    torch.testing.assert_close(silent.sample(), silent.mode())
    noisy = head(kind, noise_std=0.05)(torch.zeros(20000, 2))
    torch.testing.assert_close(noisy.sample().std(0), 0.05 * SCALE, rtol=0.03, atol=0)


def test_actions_without_a_range_are_not_squashed():
    low, high = [-math.inf, 0, -3.4e38, 2, -2], [math.inf, math.inf, 3.4e38, 2, 2]
    ours = head("GaussianHead", low, high, predict_std=False)(torch.tensor([[50.0, -50, 50, 50, 50]]))
    assert ours.mode().tolist() == [[50, 0, 50, 2, 2]]
    assert ours.log_prob(ours.sample()).isfinite().all()


def test_an_untrained_head_explores_within_a_one_sided_bound():
    ours = head("GaussianHead", [50, -math.inf], [math.inf, -50], predict_std=False)(torch.zeros(64, 2))
    assert ours.mode()[0].tolist() == [50, -50] and (ours.sample().std(0) > 0.1).all()


def test_log_probabilities_stay_float32_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        ours = head("GaussianHead")(torch.zeros(3, 4, dtype=torch.bfloat16))
        assert ours.log_prob(ours.sample()).dtype == torch.float32


@pytest.mark.parametrize(
    "kind, options, message",
    [
        ("GaussianHead", dict(num_choices=3), "Use CategoricalHead"),
        ("CategoricalHead", {}, "Use GaussianHead"),
        ("GaussianHead", dict(num_heads=2), "head_cfg.num_heads is 2"),
        ("GaussianHead", dict(log_std_bound=[2, -20]), "lower limit first"),
        ("TanhGaussianHead", dict(high=[1, math.inf]), "finite range"),
    ],
)
def test_a_head_that_does_not_suit_is_refused(kind, options, message):
    with pytest.raises(InputError, match=message):
        head(kind, **options)
