"""Loads a ManiSkill2-Learn checkpoint into an algorithm: its networks, its optimizers and its counts."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyrl.agents.base import Algorithm
from pyrl.agents.common.optimizers import Optimizer
from pyrl.agents.ppo import PPO
from pyrl.agents.sac import SAC
from pyrl.compat.weights import load_reference_policy, load_reference_weights, own_name, with_reference_names
from pyrl.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReferenceCheckpoint:
    state: Mapping[str, Any]
    # `--resume-keys-map` has dropped entries, and training starts those afresh.
    is_partial: bool = False

    @classmethod
    def from_file(cls, content: Any, path: Path) -> "ReferenceCheckpoint":
        state = content.get("state_dict", content) if isinstance(content, Mapping) else None
        if not isinstance(state, Mapping) or not any("actor." in str(name) for name in state):
            raise InputError(
                f"{path} is a torch file, but no checkpoint of pyrl or ManiSkill2-Learn. Check the path."
            )
        return cls(state)


def load_reference_algorithm(algorithm: Algorithm, checkpoint: ReferenceCheckpoint) -> None:
    state, is_partial = with_reference_names(checkpoint.state), checkpoint.is_partial
    load_reference_policy(algorithm.policy, state, is_partial)
    stored = {key.split(".")[0] for key in state if "." in key}
    # A clone is still one without its spread, which is dropped so that the config's is used.
    spread = {"actor.head.log_std", "actor.head.noise_std"} & algorithm.policy.state_dict().keys()
    is_whole = not is_partial or ("actor.head.lb" in state and bool(spread - state.keys()))
    if algorithm.networks and is_whole and "critic" not in stored:
        return algorithm.start_from_policy()
    algorithm.refuse_other_networks(stored - {"actor", "obs_rms"})
    if algorithm.cloning is not None and any(key.startswith("actor.head.") for key in state):
        algorithm.cloning.steps_left = 0
    if isinstance(algorithm, PPO):
        algorithm.dapg_lambda = float(state.get("dapg_lambda", algorithm.dapg_lambda))
        # It stores no count, but the optimizer's state shows that the critic warm-up is behind it.
        algorithm.updates = int("critic" in stored and bool(state.get("critic_optim", {}).get("state")))
    state = {"alpha.log_alpha" if key == "log_alpha" else key: value for key, value in state.items()}
    for name, network in algorithm.networks.items():
        load_reference_weights(network, state, name, is_partial)
    for name, optimizer in algorithm.optimizers.items():
        load_reference_optimizer(optimizer, state, name)
    if isinstance(algorithm, SAC) and is_partial and "target_critic" not in stored:
        algorithm.target_critic.load_state_dict(algorithm.critic.state_dict())


def load_reference_optimizer(optimizer: Optimizer, state: Mapping[str, Any], network: str) -> None:
    """It knows its tensors only by position. The optimizer of the `network` "actor" is "actor_optim"."""
    stored = state.get(f"{network}_optim")
    if not isinstance(stored, Mapping) or not stored.get("state"):
        logger.info("%s starts afresh: the checkpoint holds no optimizer state for it.", optimizer.where)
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
    optimizer.load_named_state({name: stored["state"][at] for name, at in by_name if at in stored["state"]})


def _names_in_order(optimizer: Optimizer, state: Mapping[str, Any], prefix: str) -> list[str]:
    """Our names of the tensors that it trained: in the order of the checkpoint, shared ones once."""
    parameters = dict(optimizer.network.named_parameters())
    stored = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
    names = [
        name if name in parameters else own_name(name) for name in stored if not optimizer.excludes(name)
    ]
    return [name for name in names if name in parameters and parameters[name].requires_grad]
