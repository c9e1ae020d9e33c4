"""FrameMiners: one encoder for each coordinate frame, and a learned mix of the actions that they propose."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from pyrl.config.schema import Cfg, PositiveCount, invalid, key_path, no_effect
from pyrl.errors import InputError
from pyrl.networks.inputs import TensorObs, entry, keys_read, require_width
from pyrl.networks.mlp import LinearMLP
from pyrl.networks.visuomotor import EncoderDecoder, require_encoder_cfg
from pyrl.registry import NETWORKS, build
from pyrl.spaces import STATE, EnvSpec
from pyrl.utils.logs import build_copies

POSITIONS = "frame_related_states"
POSES = "frame_goal_related_poses"
FRAMES = "to_frames"


@NETWORKS.register_module()
class FrameMiners(EncoderDecoder):
    def __init__(
        self,
        num_frames: PositiveCount,
        vis_feat_dim: PositiveCount,
        action_dim: PositiveCount,
        robot_state_dim: PositiveCount,
        visual_nn_cfg: Cfg | None = None,
        is_critic: bool = False,
        critic_mode: Literal["V", "Q"] = "V",
        *,
        spec: EnvSpec,
        shared_encoder: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self._section = key_path("")
        self.num_frames, self.vis_feat_dim, self.robot_state_dim = num_frames, vis_feat_dim, robot_state_dim
        if not is_critic:
            no_effect("critic_mode", because="is_critic is False")
        self.is_q = is_critic and critic_mode == "Q"
        if FRAMES in spec.obs and (available := spec.obs[FRAMES].shape[0]) < num_frames:
            raise invalid("num_frames", f"is {num_frames}, but this env offers {available} frames. Lower it.")
        if shared_encoder is None:
            cfg = require_encoder_cfg(visual_nn_cfg)
            self.visual_nn = nn.ModuleList(
                build_copies(lambda: build(NETWORKS, cfg, "visual_nn_cfg", spec=spec), num_frames)
            )
        elif isinstance(shared_encoder, nn.ModuleList) and len(shared_encoder) == num_frames:
            self.visual_nn = shared_encoder
        else:
            raise invalid("num_frames", "must be that of a FrameMiners actor, to share its encoders.")
        # A Q function sees the action once for each frame. ManiSkill2-Learn's configs give that sum as
        # action_dim, so the env's length is used.
        width = vis_feat_dim + robot_state_dim + (len(spec.action_low) if self.is_q else 0)
        if is_critic:
            self.final_mlp: nn.Module = _mlp([num_frames * width, 192, 128, 1])
        else:
            self.final_mlp = nn.ModuleList(_mlp([width, 192, 128, action_dim]) for _ in range(num_frames))
            self.fused_weight = _mlp([num_frames * width, 192, num_frames * action_dim])

    def reads(self, key: str) -> bool:
        return key in (STATE, POSITIONS, POSES, FRAMES) or bool(keys_read(self.visual_nn[0], [key]))

    def encode(self, obs: TensorObs) -> Tensor:
        xyz, state, frames = (entry(obs, key, "FrameMiners") for key in ("xyz", STATE, FRAMES))
        require_width(state, self.robot_state_dim, f"{self._section}.robot_state_dim")
        parts = []
        for index, encoder in enumerate(self.visual_nn):
            frame = frames[:, index]
            visual = encoder(obs | {"xyz": move_points(frame, xyz)})
            require_width(visual, self.vis_feat_dim, f"{self._section}.vis_feat_dim")
            parts += [visual, *_state_in_frame(obs, frame)]
        return torch.cat(parts, dim=1)

    def decode(self, features: Tensor, actions: Tensor | None = None) -> Tensor:
        if self.is_q != (actions is not None):
            mode = "V" if actions is None else "Q"
            raise InputError(
                f"{self._section} is used as a {mode} function. Set is_critic=True, critic_mode={mode!r}."
            )
        by_frame = features.chunk(self.num_frames, dim=1)
        if actions is not None:
            features = torch.cat([part for own in by_frame for part in (own, actions)], dim=1)
        if not isinstance(self.final_mlp, nn.ModuleList):
            return self.final_mlp(features)
        proposals = torch.stack([mlp(own) for mlp, own in zip(self.final_mlp, by_frame, strict=True)], dim=1)
        weights = self.fused_weight(features).unflatten(1, (self.num_frames, -1)).softmax(dim=1)
        return (weights * proposals).sum(dim=1)


def _mlp(widths: Sequence[int]) -> LinearMLP:
    return LinearMLP(widths, norm_cfg=None, zero_init_output=True)


def _state_in_frame(obs: TensorObs, frame: Tensor) -> list[Tensor]:
    """The state, with its tail replaced by the positions and poses as `frame` sees them."""
    moved = [move_points(frame, entry(obs, POSITIONS, "FrameMiners")).flatten(1)]
    if POSES in obs:
        moved.append(move_poses(frame, obs[POSES]).flatten(1))
    kept = obs[STATE].shape[1] - sum(part.shape[1] for part in moved)
    return [obs[STATE][:, :kept], *moved]


def move_points(frames: Tensor, points: Tensor) -> Tensor:
    """Apply (B, 4, 4) transforms to (B, N, 3) points."""
    return points @ frames[:, :3, :3].transpose(1, 2) + frames[:, None, :3, 3]


def move_poses(frames: Tensor, poses: Tensor) -> Tensor:
    """Apply (B, 4, 4) transforms to (B, N, 7) poses: a position, then a wxyz quaternion."""
    rotations = frames[:, None, :3, :3] @ quaternion_to_matrix(poses[..., 3:])
    return torch.cat([move_points(frames, poses[..., :3]), matrix_to_quaternion(rotations)], dim=-1)


def quaternion_to_matrix(quaternions: Tensor) -> Tensor:
    w, x, y, z = torch.nn.functional.normalize(quaternions, dim=-1).unbind(-1)
    return _matrix(
        [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
    )


def matrix_to_quaternion(rotations: Tensor) -> Tensor:
    """Of the two quaternions of each rotation, the one whose largest component is positive."""
    xx, xy, xz, yx, yy, yz, zx, zy, zz = rotations.flatten(-2).unbind(-1)
    # Four times the outer product of the quaternion with itself: its longest row is the best conditioned.
    outer = _matrix(
        [1 + xx + yy + zz, zy - yz, xz - zx, yx - xy],
        [zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx],
        [xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy],
        [yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz],
    )
    longest = outer.square().sum(-1).argmax(-1)
    row = outer.gather(-2, longest[..., None, None].expand(*longest.shape, 1, 4)).squeeze(-2)
    return torch.nn.functional.normalize(row, dim=-1)


def _matrix(*rows: list[Tensor]) -> Tensor:
    return torch.stack([torch.stack(row, dim=-1) for row in rows], dim=-2)
