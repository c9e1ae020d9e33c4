"""Training and evaluation mode, such that what is frozen stays frozen."""

from collections.abc import Collection, Iterator, Sequence

from torch import Tensor, nn

from pyrl.networks.heads import ContinuousHead
from pyrl.networks.mlp import LinearMLP


def frozen_parts(module: nn.Module, trained: Collection[Tensor]) -> Iterator[nn.Module]:
    """The largest parts of `module` that have parameters, none of which is in `trained`."""
    parameters = list(module.parameters())
    if any(parameter in trained for parameter in parameters):
        for child in module.children():
            yield from frozen_parts(child, trained)
    elif parameters:
        yield module


class TrainingMode:
    """A context in which `networks` are in training mode, apart from their frozen parts.

    There, BatchNorm's statistics would move and dropout would act, though no weight is stepped.
    """

    def __init__(self, networks: Sequence[nn.Module], trained: set[nn.Parameter]) -> None:
        self._networks = networks
        self._frozen = [part for network in networks for part in frozen_parts(network, trained)]
        still = {module for part in self._frozen for module in part.modules()}
        # The buffers of these two classes are constants.
        self._stateful = [
            module
            for module in nn.ModuleList(networks).modules()
            if module not in still and not isinstance(module, (ContinuousHead, LinearMLP))
        ]

    def __enter__(self) -> "TrainingMode":
        for network in self._networks:
            network.train()
        for part in self._frozen:
            part.eval()
        return self

    def __exit__(self, *_: object) -> None:
        for network in self._networks:
            network.eval()

    def buffers(self) -> list[Tensor]:
        """Those that a forward pass in this mode may have changed."""
        return [buffer for module in self._stateful for buffer in module.buffers(recurse=False)]
