"""An auxiliary task for PPO's encoder: to predict the observation entry "visual_state" from what it sees."""

import math

import torch
from torch import nn

from pyrl.agents.ppo_loss import VISUAL_STATE, visual_part
from pyrl.config.schema import Cfg, invalid
from pyrl.networks.inputs import blank_obs
from pyrl.networks.visuomotor import Visuomotor
from pyrl.policies.actor import Policy
from pyrl.registry import NETWORKS, build


def build_visual_state_mlp(cfg: Cfg | None, coefficient: float, policy: Policy) -> nn.Module | None:
    if cfg is None and coefficient <= 0:
        return None
    if cfg is None or coefficient <= 0:
        raise invalid(
            "visual_state_coeff", "above 0 and visual_state_mlp_cfg go together. Set both or neither."
        )
    spec = policy.spec
    if VISUAL_STATE not in spec.obs or not isinstance(policy.actor.backbone, Visuomotor):
        raise invalid(
            "visual_state_mlp_cfg",
            f"needs a Visuomotor actor and an observation entry {VISUAL_STATE!r}, which no ManiSkill task "
            "has. Add the entry with a wrapper, or remove this key and visual_state_coeff.",
        )
    device = next(policy.parameters()).device
    mlp = build(NETWORKS, cfg, "visual_state_mlp_cfg", spec=spec).to(device).eval()
    obs = blank_obs(spec, 2, device)
    with torch.no_grad():
        width = mlp(visual_part(policy.eval().actor.encode(obs), obs)).shape[-1]
    if width != (needed := math.prod(spec.obs[VISUAL_STATE].shape)):
        raise invalid("visual_state_mlp_cfg", f"gives {width} numbers. End its mlp_spec with {needed}.")
    return mlp
