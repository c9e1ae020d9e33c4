"""Translates the weights of a ManiSkill2-Learn checkpoint to our names and shapes."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from pyrl.errors import InputError
from pyrl.networks.weights import load_weights, name_some
from pyrl.policies.actor import ActorPolicy
from pyrl.policies.base import Policy

logger = logging.getLogger(__name__)

# Applied in order, to names that start with a dot.
_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        # PointNet
        (r"\.conv1\.mlp\.layer(\d+)\.", r".early_layers.\1."),
        (r"\.conv2?\.mlp\.layer(\d+)\.", r".layers.\1."),
        (r"layers\.(\d+)\.conv\.(weight|bias)$", r"layers.\1.linear.\2"),
        (r"\.stn\.", ".xyz_transform."),
        (r"\.fstn\.", ".feature_transform."),
        # IMPALA
        (r"\.feat_convs\.(\d+)\.0\.", r".convs.\1."),
        (r"\.resnet1\.(\d+)\.", r".first_blocks.\1."),
        (r"\.resnet2\.(\d+)\.", r".second_blocks.\1."),
        (r"_blocks\.(\d+)\.1\.", r"_blocks.\1.inner."),
        (r"_blocks\.(\d+)\.3\.", r"_blocks.\1.outer."),
        # Running statistics
        (r"^\._(mean|var)$", r".\1"),
        (r"^\.n$", ".count"),
    ]
]
_ENCODER = "backbone.visual_nn."


def own_name(reference_name: str) -> str:
    """Our name for a tensor, given its name within a ManiSkill2-Learn module."""
    name = f".{reference_name}"
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name[1:]


def load_reference_weights(
    module: nn.Module, state_dict: Mapping[str, Any], prefix: str, partial: bool = False
) -> None:
    """Load the entries under `prefix`, such as "actor", "target_critic" or "rew_rms", strictly.

    With `partial`, tensors that have no entry keep their values.
    """
    state = with_reference_names(state_dict)
    entries = _under(state, f"{prefix}.")
    if getattr(module, "shares_encoder", False):
        # A shared encoder is stored once for each user, and the actor's copy is the one that counts.
        for name in list(entries):
            _, in_encoder, rest = name.partition(_ENCODER)
            if in_encoder and partial:
                del entries[name]
            elif in_encoder:
                entries[name] = state.get(f"actor.{_ENCODER}{rest}", entries[name])
    own = module.state_dict()
    translated = {}
    for name, value in entries.items():
        # A user's own network has the same names on both sides.
        name = name if name in own else own_name(name)
        translated[name] = _as_shape_of(value, own.get(name))
    if partial:
        shared = getattr(module, "shares_encoder", False)
        if fresh := [name for name in own if name not in translated and not (shared and _ENCODER in name)]:
            logger.warning("These tensors of the %s start afresh: %s.", prefix, name_some(fresh))
        translated = own | translated
    load_weights(module, translated, f"the {prefix}")


def load_reference_policy(policy: Policy, state_dict: Mapping[str, Any], partial: bool = False) -> None:
    if not isinstance(policy, ActorPolicy):
        raise InputError(
            f"{type(policy).__name__} has no actor_cfg, so it loads only one whole checkpoint of pyrl. "
            "Give a single file of its own, and no --resume-keys-map."
        )
    normalized = bool(_under(with_reference_names(state_dict), "obs_rms."))
    if normalized != (policy.normalizer is not None) and (normalized or not partial):
        raise InputError(
            f"The checkpoint was trained {'with' if normalized else 'without'} observation normalisation. "
            f"Set agent_cfg.obs_norm={normalized}."
        )
    load_reference_weights(policy.actor, state_dict, "actor", partial)
    if policy.normalizer is not None:
        load_reference_weights(policy.normalizer.stats, state_dict, "obs_rms", partial)


def with_reference_names(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the "module." that DistributedDataParallel puts before the agent or one of its networks.

    Weights that one of our policies saved have another name for the statistics of `obs_norm`.
    """
    names = (re.sub(r"^(\w+\.)??module\.", r"\1", str(name)) for name in state_dict)
    names = (re.sub(r"^normalizer\.stats\.", "obs_rms.", name) for name in names)
    return dict(zip(names, state_dict.values(), strict=True))


def _under(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def _as_shape_of(value: Any, own: Any) -> Any:
    """The kernel of a 1x1 convolution is our linear layer's matrix."""
    is_kernel = isinstance(value, Tensor) and isinstance(own, Tensor) and (value.ndim, own.ndim) == (3, 2)
    return value.squeeze(-1) if is_kernel else value
