"""Heads, which turn a network's output into a distribution over actions."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from pyrl.config.schema import NonNegative, Positive, PositiveCount, invalid, key_path, no_effect
from pyrl.errors import InputError
from pyrl.networks.distributions import Categorical, Distribution, Gaussian, SquashedGaussian
from pyrl.registry import NETWORKS
from pyrl.spaces import EnvSpec

# Gymnasium envs also write "no bound" as the largest float32.
_LARGEST_BOUND = 1e30


class Head(nn.Module):
    # False where the noise only serves exploration, and log-probabilities are not to be learned from.
    stochastic: ClassVar[bool] = True

    def __init__(self, input_width: int, placeholder: str = "action_shape") -> None:
        super().__init__()
        self.input_width = input_width
        self._placeholder = placeholder
        self._where = key_path("")

    def forward(self, outputs: Tensor) -> Distribution:
        if outputs.shape[1:] != (self.input_width,):
            raise InputError(
                f"{self._where} ({type(self).__name__}) takes {self.input_width} numbers per sample, but "
                f"the network before it gives {' x '.join(map(str, outputs.shape[1:])) or 'a scalar'}. "
                f"End that network's mlp_spec with {self._placeholder!r}."
            )
        # Under autocast the outputs are 16 bits wide, which is too coarse for probability ratios.
        return self.distribution(outputs.to(torch.promote_types(outputs.dtype, torch.float32)))

    def distribution(self, outputs: Tensor) -> Distribution:
        raise NotImplementedError


@NETWORKS.register_module(name=["CategoricalHead", "DiscreteBaseHead"])
class CategoricalHead(Head):
    def __init__(self, spec: EnvSpec) -> None:
        if spec.num_choices is None:
            raise invalid("type", "is for discrete actions, but this env's are continuous. Use GaussianHead.")
        super().__init__(spec.num_choices)

    def distribution(self, outputs: Tensor) -> Distribution:
        return Categorical(outputs.log_softmax(-1))


class ContinuousHead(Head):
    """Knows the action bounds. A dimension without a finite range has scale 1 and no tanh."""

    lb: Tensor
    ub: Tensor
    scale: Tensor
    bias: Tensor
    has_range: Tensor

    def __init__(self, spec: EnvSpec, predict_std: bool = False) -> None:
        if spec.num_choices is not None:
            raise invalid(
                "type", "is for continuous actions, but this env's are discrete. Use CategoricalHead."
            )
        size = len(spec.action_low)
        super().__init__(*((2 * size, "action_shape * 2") if predict_std else (size, "action_shape")))
        low, high = (
            torch.tensor(bound, dtype=torch.float32) for bound in (spec.action_low, spec.action_high)
        )
        has_range = (low > -_LARGEST_BOUND) & (high < _LARGEST_BOUND) & (low < high)
        # An untrained mean far outside a one-sided bound would have every sample clipped to the same action.
        nearest_zero = torch.zeros(size).clamp(low, high)
        self.register_buffer("lb", low)
        self.register_buffer("ub", high)
        self.register_buffer("scale", torch.where(has_range, (high - low) / 2, 1))
        self.register_buffer("bias", torch.where(has_range, (high + low) / 2, nearest_zero))
        self.register_buffer("has_range", has_range, persistent=False)
        self.all_have_range = bool(has_range.all())

    def narrow(self, low: Tensor, high: Tensor) -> None:
        """Move the bounds of the entries that have a range."""
        for buffer, values in (
            (self.lb, low),
            (self.ub, high),
            (self.scale, (high - low) / 2),
            (self.bias, (high + low) / 2),
        ):
            buffer.copy_(torch.where(self.has_range, values, buffer))

    def squash(self, outputs: Tensor) -> Tensor:
        squashed = torch.addcmul(self.bias, outputs.tanh(), self.scale)
        return squashed if self.all_have_range else torch.where(self.has_range, squashed, outputs + self.bias)


class _LearnedStdHead(ContinuousHead):
    def __init__(
        self,
        spec: EnvSpec,
        predict_std: bool,
        init_log_std: float,
        log_std_bound: tuple[float, float],
        num_heads: int,
    ) -> None:
        super().__init__(spec, predict_std)
        if num_heads != 1:
            raise invalid("num_heads", f"is {num_heads}, but mixtures are not supported. Set it to 1.")
        if log_std_bound[0] > log_std_bound[1]:
            raise invalid("log_std_bound", f"is {list(log_std_bound)}. Put the lower limit first.")
        if predict_std:
            no_effect("init_log_std", because="with predict_std=True, the network gives the log std")
        elif not log_std_bound[0] <= init_log_std <= log_std_bound[1]:
            no_effect(
                "init_log_std",
                because="it is outside log_std_bound, so the log std stays at that limit",
            )
        self.log_std_bound = log_std_bound
        self.log_std = (
            None if predict_std else nn.Parameter(torch.full((1, len(self.lb)), float(init_log_std)))
        )

    def split(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The location, and the clamped log of the standard deviation."""
        location, log_std = outputs.chunk(2, -1) if self.log_std is None else (outputs, self.log_std)
        return location, log_std.clamp(*self.log_std_bound)


@NETWORKS.register_module()
class GaussianHead(_LearnedStdHead):
    """A normal around a squashed mean."""

    def __init__(
        self,
        spec: EnvSpec,
        predict_std: bool = True,
        init_log_std: float = -0.5,
        log_std_bound: tuple[float, float] = (-20, 2),
        num_heads: PositiveCount = 1,
        clip_return: bool = True,
    ) -> None:
        super().__init__(spec, predict_std, init_log_std, log_std_bound, num_heads)
        self.clip_return = clip_return

    def distribution(self, outputs: Tensor) -> Distribution:
        location, log_std = self.split(outputs)
        bounds = (self.lb, self.ub) if self.clip_return else None
        return Gaussian(self.squash(location), log_std + self.scale.log(), bounds)


@NETWORKS.register_module()
class TanhGaussianHead(_LearnedStdHead):
    """A normal whose samples are squashed, as in SAC."""

    IGNORED_KEYS = {"clip_return": "squashed actions are always within the bounds"}

    def __init__(
        self,
        spec: EnvSpec,
        predict_std: bool = True,
        init_log_std: float = -0.5,
        log_std_bound: tuple[float, float] = (-20, 2),
        num_heads: PositiveCount = 1,
        epsilon: Positive = 1e-6,
    ) -> None:
        super().__init__(spec, predict_std, init_log_std, log_std_bound, num_heads)
        if not self.all_have_range:
            raise invalid(
                "type",
                f"needs a finite range for every action, but this env's run from {list(spec.action_low)} "
                f"to {list(spec.action_high)}. Bound them with a wrapper, or use GaussianHead.",
            )
        self.epsilon = epsilon

    def distribution(self, outputs: Tensor) -> Distribution:
        return SquashedGaussian(*self.split(outputs), self.scale, self.bias, self.epsilon)


@NETWORKS.register_module()
class BasicHead(ContinuousHead):
    """A deterministic action, with fixed noise for exploration."""

    stochastic = False

    def __init__(self, spec: EnvSpec, noise_std: NonNegative = 0.1, clip_return: bool = False) -> None:
        super().__init__(spec)
        self.clip_return = clip_return
        # Never trained, but it holds a place in the optimizer of a ManiSkill2-Learn checkpoint.
        self.noise_std = nn.Parameter(self.scale * noise_std)

    def distribution(self, outputs: Tensor) -> Distribution:
        bounds = (self.lb, self.ub) if self.clip_return else None
        return Gaussian(self.action(outputs), self.noise_std.detach().log(), bounds)

    def action(self, outputs: Tensor) -> Tensor:
        return torch.addcmul(self.bias, outputs, self.scale)


@NETWORKS.register_module()
class TanhHead(BasicHead):
    """A deterministic action that is squashed into the bounds."""

    def __init__(self, spec: EnvSpec, noise_std: NonNegative = 0.1, clip_return: bool = True) -> None:
        super().__init__(spec, noise_std, clip_return)

    def action(self, outputs: Tensor) -> Tensor:
        return self.squash(outputs)
