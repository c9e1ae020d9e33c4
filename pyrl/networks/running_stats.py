"""Running means and variances, which are the same on every rank."""

import torch
from torch import Tensor, nn

from pyrl.distributed import Group
from pyrl.networks.inputs import TensorObs, flat_vector
from pyrl.spaces import EnvSpec

MIN_STD = 1e-8
OBS_CLIP = 10.0
_CONSTANT_STD = 1e-6


class RunningStats(nn.Module):
    """The mean and variance of all samples seen so far, each of `width` numbers."""

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, width: int = 1) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("var", torch.ones(width))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    @property
    def std(self) -> Tensor:
        return self.var.sqrt().clamp(min=MIN_STD)

    @torch.no_grad()
    def update(self, values: Tensor, group: Group | None = None) -> None:
        """Take in (N, width) or (N,) values. All ranks' samples count as one batch; N may differ or be 0."""
        # Sums about the old mean, in float64, can be added over ranks and lose nothing to cancellation.
        offsets = values.reshape(-1, len(self.mean)).double() - self.mean
        sums = torch.stack([torch.ones_like(offsets).sum(0), offsets.sum(0), offsets.square().sum(0)])
        added, total, squares = sums if group is None else group.sum_(sums)
        shift = total / added.clamp(min=1)
        # Unbiased within the batch, as in ManiSkill2-Learn.
        batch_var = (squares - total * shift).clamp(min=0) / (added - 1).clamp(min=1)
        share = added / (self.count + added).clamp(min=1)
        self.var.copy_((1 - share) * self.var + share * batch_var + share * (1 - share) * shift.square())
        self.mean.copy_(self.mean + share * shift)
        self.count.add_(added[0].long())


class ObsNormalizer(nn.Module):
    """Standardises the entries that are vectors. Clouds, images and matrices pass unchanged."""

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__()
        shapes = {key: spec.obs[key].shape for key in sorted(spec.obs)}
        self.widths = {key: shape[0] if shape else 1 for key, shape in shapes.items() if len(shape) <= 1}
        self.stats = RunningStats(sum(self.widths.values()))

    def update(self, obs: TensorObs, group: Group | None = None) -> None:
        self.stats.update(flat_vector({key: obs[key] for key in self.widths}, self.stats.mean.dtype), group)

    def forward(self, obs: TensorObs) -> TensorObs:
        """An entry may be absent, as one that only the critic reads is from a deployed policy's input."""
        widths, result = list(self.widths.values()), dict(obs)
        means, stds = self.stats.mean.split(widths), self.stats.std.split(widths)
        for key, mean, std in zip(self.widths, means, stds, strict=True):
            if key in obs:
                result[key] = ((obs[key].to(mean.dtype) - mean) / std).clamp(-OBS_CLIP, OBS_CLIP)
        return result

    def constant_entries(self) -> list[str]:
        """The numbers that have never varied, so that any other value is clipped."""
        names = [f"{key}[{index}]" for key, width in self.widths.items() for index in range(width)]
        return [name for name, std in zip(names, self.stats.std.tolist(), strict=True) if std < _CONSTANT_STD]
