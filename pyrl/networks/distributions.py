"""Action distributions. Unlike torch's, they check no arguments and so never wait for a GPU.

Log-probabilities and entropies are summed over the action's dimensions, and have shape (B,).
"""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
# An action on a bound has no finite preimage under tanh.
_TANH_LIMIT = 1 - 1e-6


class Distribution(Protocol):
    @property
    def std(self) -> Tensor: ...

    def mode(self) -> Tensor:
        """The deterministic action."""

    def sample(self) -> Tensor:
        """A random action, with no gradient."""

    def rsample_with_log_prob(self) -> tuple[Tensor, Tensor]:
        """A random action that gradients flow through, and its log-probability."""

    def log_prob(self, actions: Tensor) -> Tensor: ...

    def entropy(self) -> Tensor: ...


@dataclass
class Gaussian:
    """A diagonal normal. Its actions are clipped to `bounds`; its density takes no notice of that."""

    mean: Tensor
    # Either one row for the whole batch, or one for each sample.
    log_std: Tensor
    bounds: tuple[Tensor, Tensor] | None = None

    @property
    def std(self) -> Tensor:
        return self.log_std.exp().expand_as(self.mean)

    def mode(self) -> Tensor:
        return self._clip(self.mean)

    def sample(self) -> Tensor:
        return self._rsample().detach()

    def rsample_with_log_prob(self) -> tuple[Tensor, Tensor]:
        actions = self._rsample()
        return actions, self.log_prob(actions)

    def log_prob(self, actions: Tensor) -> Tensor:
        return _normal_log_prob((actions - self.mean) / self.log_std.exp(), self.log_std)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _HALF_LOG_TWO_PI)).sum(-1).expand(self.mean.shape[:-1])

    def _rsample(self) -> Tensor:
        return self._clip(torch.addcmul(self.mean, torch.randn_like(self.mean), self.log_std.exp()))

    def _clip(self, actions: Tensor) -> Tensor:
        return actions if self.bounds is None else actions.clamp(*self.bounds)


@dataclass
class SquashedGaussian:
    """tanh(u) * scale + bias, for a normal u. `mean` and `std` are those of u."""

    mean: Tensor
    log_std: Tensor
    scale: Tensor
    bias: Tensor
    epsilon: float

    @property
    def std(self) -> Tensor:
        return self.log_std.exp().expand_as(self.mean)

    def mode(self) -> Tensor:
        return self._stretch(self.mean.tanh())

    def sample(self) -> Tensor:
        return self._stretch(self._squash(torch.randn_like(self.mean))).detach()

    def rsample_with_log_prob(self) -> tuple[Tensor, Tensor]:
        noise = torch.randn_like(self.mean)
        squashed = self._squash(noise)
        return self._stretch(squashed), self._log_prob(noise, squashed)

    def log_prob(self, actions: Tensor) -> Tensor:
        squashed = ((actions - self.bias) / self.scale).clamp(-_TANH_LIMIT, _TANH_LIMIT)
        return self._log_prob((squashed.atanh() - self.mean) / self.log_std.exp(), squashed)

    def entropy(self) -> Tensor:
        """An unbiased estimate from one sample, since there is no closed form."""
        return -self.rsample_with_log_prob()[1]

    def _squash(self, noise: Tensor) -> Tensor:
        return torch.addcmul(self.mean, noise, self.log_std.exp()).tanh()

    def _stretch(self, squashed: Tensor) -> Tensor:
        return torch.addcmul(self.bias, squashed, self.scale)

    def _log_prob(self, noise: Tensor, squashed: Tensor) -> Tensor:
        slope = self.scale * (1 - squashed.square()) + self.epsilon
        return _normal_log_prob(noise, self.log_std + slope.log())


@dataclass
class Categorical:
    """A choice among the columns of `log_probs`. Actions are int64, of shape (B,)."""

    log_probs: Tensor

    @property
    def std(self) -> Tensor:
        """Zero, since choices have no scale; the entropy measures their spread."""
        return torch.zeros_like(self.log_probs[:, :1])

    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1)

    def sample(self) -> Tensor:
        # The Gumbel-max trick: torch.multinomial checks its input on the host.
        waits = torch.empty_like(self.log_probs).exponential_()
        return (self.log_probs.detach() - waits.log()).argmax(-1)

    def rsample_with_log_prob(self) -> tuple[Tensor, Tensor]:
        """Only the log-probability carries a gradient."""
        actions = self.sample()
        return actions, self.log_prob(actions)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.log_probs.gather(-1, actions.long().reshape(-1, 1)).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(-1)


def _normal_log_prob(standardized: Tensor, log_std: Tensor) -> Tensor:
    return -torch.addcmul(log_std + _HALF_LOG_TWO_PI, standardized, standardized, value=0.5).sum(-1)
