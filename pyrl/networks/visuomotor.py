"""Networks made of a visual encoder, which an actor and a critic may share, and layers of their own."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from pyrl.config.schema import Cfg, invalid
from pyrl.networks.inputs import TensorObs, as_vectors, channels_first, join, keys_read
from pyrl.networks.mlp import FEATURES, LinearMLP
from pyrl.registry import NETWORKS, build, look_up
from pyrl.spaces import STATE, EnvSpec, as_stacked, cameras_to_stack

_FROZEN = "_pyrl_frozen"


class EncoderDecoder(nn.Module):
    """All the parameters of `encode` are in `visual_nn`, so networks that share it share features too."""

    visual_nn: Any

    def encode(self, obs: TensorObs) -> Tensor:
        """(B, width): all that `decode` needs to know of the observation."""
        raise NotImplementedError

    def decode(self, features: Tensor, actions: Tensor | None = None) -> Tensor:
        raise NotImplementedError

    def forward(self, obs: TensorObs) -> Tensor:
        return self.decode(self.encode(obs))


def require_encoder_cfg(visual_nn_cfg: Cfg | None) -> Cfg:
    if visual_nn_cfg is None:
        raise invalid(
            "visual_nn_cfg",
            "is None, which only suits a critic with agent_cfg.shared_backbone=True. "
            "Describe an encoder here, or share the actor's.",
        )
    return visual_nn_cfg


@NETWORKS.register_module()
class Visuomotor(EncoderDecoder):
    """An MLP on the visual features, followed by the state, followed by the action of a Q function."""

    def __init__(
        self,
        mlp_cfg: Cfg,
        visual_nn_cfg: Cfg | None = None,
        freeze_visual_nn: bool = False,
        freeze_mlp: bool = False,
        *,
        spec: EnvSpec,
        shared_encoder: nn.Module | None = None,
    ) -> None:
        super().__init__()
        kind = (
            type(shared_encoder)
            if shared_encoder is not None
            else look_up(NETWORKS, require_encoder_cfg(visual_nn_cfg), "visual_nn_cfg")[0]
        )
        # pyrl's encoders read `rgb`. One of the user's own gets a data set's pictures as they are.
        self._cameras = cameras_to_stack(spec.obs) if kind.__module__.startswith("pyrl.") else []
        if self._cameras:
            stacked, self._vectors = as_stacked(spec.obs)
            spec = replace(spec, obs=stacked)
        if shared_encoder is None:
            self.visual_nn = build(NETWORKS, require_encoder_cfg(visual_nn_cfg), "visual_nn_cfg", spec=spec)
        else:
            self.visual_nn = shared_encoder
        self.final_mlp = build(NETWORKS, mlp_cfg, "mlp_cfg", spec=spec)
        self._state_width = math.prod(spec.obs[STATE].shape) if STATE in spec.obs else 0
        for part, freeze in ((self.visual_nn, freeze_visual_nn), (self.final_mlp, freeze_mlp)):
            if freeze:
                setattr(part.requires_grad_(False), _FROZEN, True)
                part.eval()

    def train(self, mode: bool = True) -> "Visuomotor":
        super().train(mode)
        for part in (self.visual_nn, self.final_mlp):
            # Marked on the part itself, since a critic that shares an encoder switches its mode too.
            if getattr(part, _FROZEN, False):
                part.eval()
        return self

    def reads(self, key: str) -> bool:
        if self._cameras:
            return key in (*self._cameras, *self._vectors)
        return key == STATE or bool(keys_read(self.visual_nn, [key]))

    def encode(self, obs: TensorObs) -> Tensor:
        if self._cameras:
            vectors = [as_vectors(obs[key]).float() for key in self._vectors]
            obs = {"rgb": channels_first(join([obs[key] for key in self._cameras]))}
            obs |= {STATE: join(vectors)} if vectors else {}
        visual = self.visual_nn(obs)
        return join([visual, as_vectors(obs[STATE])]) if STATE in obs else visual

    def decode(self, features: Tensor, actions: Tensor | None = None) -> Tensor:
        inputs = features if actions is None else join([features, actions])
        if isinstance(self.final_mlp, LinearMLP) and self.final_mlp.layout is None:
            visual = features.shape[1] - self._state_width
            self.final_mlp.name_inputs({FEATURES: visual, STATE: inputs.shape[1] - visual})
        return self.final_mlp(inputs)
