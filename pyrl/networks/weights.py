"""Loads weights strictly: all of them, or none and a message that says what differs."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from pyrl.errors import InputError

_NAMED_AT_MOST = 4
_NORMALIZER = "normalizer.stats.mean"


def load_weights(module: nn.Module, state: Mapping[str, Any], what: str) -> None:
    """`what` names the module for the user, as in "the policy"."""
    if not isinstance(state, Mapping):
        raise InputError(
            f"The checkpoint holds no weights for {what}. Give a checkpoint of this kind of agent."
        )
    own = module.state_dict()
    differences = {
        "it lacks": [name for name in own if name not in state],
        "the network has no": [str(name) for name in state if name not in own],
        "sizes differ for": [
            f"{name} ({_shape(state[name])} in the checkpoint, {_shape(own[name])} in the network)"
            for name in own
            if name in state and _shape(state[name]) != _shape(own[name])
        ],
    }
    if found := [f"{label} {name_some(names)}" for label, names in differences.items() if names]:
        stored, wanted = (_NORMALIZER in names for names in (state, own))
        advice = (
            "Use the config and the env that it was trained with."
            if stored == wanted
            else f"Set agent_cfg.obs_norm={stored}, as it was in training."
        )
        raise InputError(f"The checkpoint does not fit {what}: {'; '.join(found)}. {advice}")
    if broken := [name for name, value in state.items() if isinstance(value, Tensor) and value.isnan().any()]:
        raise InputError(
            f"The checkpoint holds NaN in {name_some(broken)} of {what}. Use an earlier checkpoint."
        )
    module.load_state_dict(state)


def _shape(value: Any) -> str:
    return str(tuple(value.shape)) if isinstance(value, Tensor) else f"a {type(value).__name__}"


def name_some(names: list[str]) -> str:
    rest = len(names) - _NAMED_AT_MOST
    return ", ".join(names[:_NAMED_AT_MOST]) + (f" and {rest} more" if rest > 0 else "")
