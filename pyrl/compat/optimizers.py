"""Reads an optimiser of a ManiSkill2-Learn checkpoint, which knows its tensors only by position."""

import logging
from collections.abc import Mapping
from typing import Any

from pyrl.agents.common.optimizers import Optimizer
from pyrl.compat.weights import own_name

logger = logging.getLogger(__name__)


def load_reference_moments(optimizer: Optimizer, state: Mapping[str, Any], network: str) -> None:
    """`network` is the prefix of the weights, such as "actor", whose optimiser is then "actor_optim"."""
    stored = state.get(f"{network}_optim")
    if not isinstance(stored, Mapping) or not stored.get("state"):
        logger.info("%s starts afresh: the checkpoint holds no moments for it.", optimizer.where)
        return
    names = _names_in_order(optimizer, state, f"{network}.")
    positions = [position for group in stored["param_groups"] for position in group["params"]]
    # It does not record its type, but its entries tell Adam from the others.
    was_adam = all("exp_avg_sq" in entry for entry in stored["state"].values())
    if len(names) != len(positions) or was_adam != ("Adam" in optimizer.kind):
        logger.warning(
            "%s starts afresh: the checkpoint's differs in type or tensors (%d there, %d here).",
            *(optimizer.where, len(positions), len(names)),
        )
        return
    by_name = zip(names, positions, strict=True)
    optimizer.load_moments({name: stored["state"][at] for name, at in by_name if at in stored["state"]})


def _names_in_order(optimizer: Optimizer, state: Mapping[str, Any], prefix: str) -> list[str]:
    """Our names of the tensors that it trained: in the order of the checkpoint, shared ones once."""
    parameters = dict(optimizer.network.named_parameters())
    stored = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
    names = [
        name if name in parameters else own_name(name) for name in stored if not optimizer.excludes(name)
    ]
    return [name for name in names if name in parameters and parameters[name].requires_grad]
