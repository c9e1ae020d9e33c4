"""The actor and the critic, each a backbone with optional layers on top."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pyrl.config.placeholders import resolve_placeholders
from pyrl.config.schema import Cfg, PositiveCount, invalid, key_path
from pyrl.errors import InputError
from pyrl.networks.distributions import Distribution
from pyrl.networks.inputs import TensorObs, blank_obs, for_policy, join, keys_read, with_actions
from pyrl.networks.mlp import LinearMLP, describe_columns
from pyrl.networks.visuomotor import EncoderDecoder, Visuomotor
from pyrl.registry import NETWORKS, build
from pyrl.spaces import CRITIC_STATE, STATE, EnvSpec
from pyrl.utils.logs import build_copies

logger = logging.getLogger(__name__)

_DRY_RUN_SAMPLES = 2


class Trunk(nn.Module):
    """`backbone`, then `final_mlp` if there is one."""

    def __init__(
        self, nn_cfg: Cfg, mlp_cfg: Cfg | None, spec: EnvSpec, shared_encoder: nn.Module | None
    ) -> None:
        super().__init__()
        self.backbone = build(NETWORKS, nn_cfg, "nn_cfg", spec=spec, shared_encoder=shared_encoder)
        self.final_mlp = None if mlp_cfg is None else build(NETWORKS, mlp_cfg, "mlp_cfg", spec=spec)

    @property
    def encoder(self) -> nn.Module | None:
        """The part that can be shared, if the backbone has one."""
        return self.backbone.visual_nn if isinstance(self.backbone, EncoderDecoder) else None

    def reads(self, key: str) -> bool:
        return bool(keys_read(self.backbone, [key]))

    def describe_inputs(self, spec: EnvSpec) -> str:
        """What it reads, for the log."""
        entries = []
        for key in filter(self.reads, sorted(spec.obs)):
            parts = sorted(spec.state_names.items(), key=lambda part: part[1]) if key == STATE else []
            detail = ", ".join(f"{name} {stop - start}" for name, (start, stop) in parts)
            size = " x ".join(map(str, spec.obs[key].shape or (1,)))
            entries.append(f"{key} ({size}{': ' if detail else ''}{detail})")
        mlp = self.backbone.final_mlp if isinstance(self.backbone, Visuomotor) else self.backbone
        if isinstance(mlp, LinearMLP) and mlp.columns is not None and mlp.layout:
            return f"{', '.join(entries)}; its MLP takes {describe_columns(mlp.columns.tolist(), mlp.layout)}"
        return ", ".join(entries)

    def encode(self, obs: TensorObs) -> Tensor:
        """(B, width) features from the encoder. Where there is none, the width is 0."""
        if isinstance(self.backbone, EncoderDecoder):
            return self.backbone.encode(obs)
        some = next(iter(obs.values()))
        return torch.empty(some.shape[0], 0, device=some.device)

    def outputs(
        self, obs: TensorObs, actions: Tensor | None = None, features: Tensor | None = None
    ) -> Tensor:
        if isinstance(self.backbone, EncoderDecoder):
            outputs = self.backbone.decode(self.encode(obs) if features is None else features, actions)
        else:
            outputs = self.backbone(obs if actions is None else with_actions(obs, actions))
        return outputs if self.final_mlp is None else self.final_mlp(outputs)


@NETWORKS.register_module(name=["ContinuousActor", "ContinuousPolicy", "DiscreteActor"])
class ContinuousActor(Trunk):
    def __init__(
        self,
        nn_cfg: Cfg,
        head_cfg: Cfg,
        mlp_cfg: Cfg | None = None,
        optim_cfg: Cfg | None = None,
        lr_scheduler_cfg: Cfg | None = None,
        *,
        spec: EnvSpec,
    ) -> None:
        super().__init__(nn_cfg, mlp_cfg, spec, shared_encoder=None)
        self.head = build(NETWORKS, head_cfg, "head_cfg", spec=spec)
        self.optim_cfg = optim_cfg
        self.lr_scheduler_cfg = lr_scheduler_cfg

    def reads(self, key: str) -> bool:
        return key != CRITIC_STATE and super().reads(key)

    def encode(self, obs: TensorObs) -> Tensor:
        return super().encode(for_policy(obs))

    def distribution(self, obs: TensorObs, features: Tensor | None = None) -> Distribution:
        """`features`, if given, is `encode(obs)`."""
        return self.head(self.outputs(for_policy(obs), features=features))

    def forward(self, obs: TensorObs) -> Tensor:
        """The deterministic action."""
        return self.distribution(obs).mode()


@NETWORKS.register_module(name=["ContinuousCritic", "ContinuousValue"])
class ContinuousCritic(nn.Module):
    """Independent value heads: V functions, or Q functions when called with actions."""

    def __init__(
        self,
        nn_cfg: Cfg,
        mlp_cfg: Cfg | None = None,
        head_cfg: Cfg | None = None,
        num_heads: PositiveCount = 1,
        optim_cfg: Cfg | None = None,
        lr_scheduler_cfg: Cfg | None = None,
        *,
        spec: EnvSpec,
        shared_encoder: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if head_cfg is not None:
            raise invalid("head_cfg", "is not supported: a critic's output is the value itself. Remove it.")
        trunks = build_copies(lambda: Trunk(nn_cfg, mlp_cfg, spec, shared_encoder), num_heads)
        self.shares_encoder = shared_encoder is not None
        if self.shares_encoder and trunks[0].encoder is not shared_encoder:
            raise invalid(
                "nn_cfg.type", "cannot share an encoder. Use the actor's type, or shared_backbone=False."
            )
        if self.shares_encoder and nn_cfg.get("visual_nn_cfg") is not None:
            logger.info("%s has no effect: the actor's encoder is shared.", key_path("nn_cfg.visual_nn_cfg"))
        self.values: Any = nn.ModuleList(trunks)
        self.optim_cfg = optim_cfg
        self.lr_scheduler_cfg = lr_scheduler_cfg

    def forward(
        self, obs: TensorObs, actions: Tensor | None = None, features: Tensor | None = None
    ) -> Tensor:
        """(B, heads). `features`, the actor's `encode(obs)`, is used only if the encoder is shared."""
        if not self.shares_encoder:
            features = None
        elif features is None:
            features = self.values[0].encode(obs)
        return join([trunk.outputs(obs, actions, features) for trunk in self.values])


def build_actor(cfg: Cfg, spec: EnvSpec, key: str = "actor_cfg") -> ContinuousActor:
    """Build an actor and try it on a blank observation, so that a misfit shows before any long work."""
    spec = spec.for_policy
    actor = build(NETWORKS, resolve_placeholders(cfg, spec, key_path(key)), key, spec=spec)
    _require_type(actor, ContinuousActor, key)
    _dry_run(actor, spec, key, actor)
    return actor


def build_critic(
    cfg: Cfg,
    spec: EnvSpec,
    key: str = "critic_cfg",
    *,
    share_with: ContinuousActor | None = None,
    takes_actions: bool = False,
) -> ContinuousCritic:
    """The same for a critic. With `share_with` it uses that actor's encoder; `takes_actions` makes it a Q."""
    encoder = None if share_with is None else share_with.encoder
    if share_with is not None and encoder is None:
        raise InputError(
            f"{key_path('shared_backbone')} is True, but the actor's {type(share_with.backbone).__name__} "
            "has no visual encoder to share. Set it to False, or use Visuomotor or FrameMiners."
        )
    resolved = resolve_placeholders(cfg, spec, key_path(key))
    critic = build(NETWORKS, resolved, key, spec=spec, shared_encoder=encoder)
    _require_type(critic, ContinuousCritic, key)
    device = None
    if share_with is not None:
        device = next(share_with.parameters()).device
        critic.to(device)
    actions = torch.zeros(_DRY_RUN_SAMPLES, len(spec.action_low), device=device) if takes_actions else None
    values = _dry_run(critic, spec, key, lambda obs: critic(obs, actions), device)
    if values.shape != (_DRY_RUN_SAMPLES, len(critic.values)):
        width = values.numel() // (_DRY_RUN_SAMPLES * len(critic.values))
        raise invalid(
            key,
            f"must give one value per sample, of shape (B, 1), but gives {width}. End its mlp_spec with 1.",
        )
    return critic


def _require_type(built: object, kind: type, key: str) -> None:
    if not isinstance(built, kind):
        raise invalid(
            f"{key}.type", f"builds a {type(built).__name__}, but must be {kind.__name__} or a subclass."
        )


@torch.no_grad()
def _dry_run(
    network: nn.Module,
    spec: EnvSpec,
    key: str,
    call: Callable[[TensorObs], Tensor],
    device: torch.device | None = None,
) -> Tensor:
    was_training = network.training
    network.eval()
    try:
        return call(blank_obs(spec, _DRY_RUN_SAMPLES, device))
    except (RuntimeError, KeyError, IndexError) as error:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in spec.obs.items())
        raise invalid(
            key,
            f"does not fit this env's observation ({shapes}): {type(error).__name__}: {error}. "
            "Check the network's sizes and env_cfg.obs_mode.",
        ) from error
    finally:
        network.train(was_training)
