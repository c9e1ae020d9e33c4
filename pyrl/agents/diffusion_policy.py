"""Diffusion Policy (Chi et al., 2023): a 1-D U-Net denoises a chunk of actions, by DDPM or by DDIM."""

import math
from itertools import pairwise
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from pyrl.agents.common.chunked import ChunkedImitation, Steps
from pyrl.agents.common.gradients import Terms
from pyrl.config.schema import Cfg, PositiveCount, invalid
from pyrl.networks.matmul import Linear
from pyrl.networks.obs_encoder import ObsEncoder
from pyrl.policies.chunked import ChunkedPolicy, ChunkModel
from pyrl.registry import AGENTS
from pyrl.spaces import EnvSpec

_GROUPS = 8
_TIME_WIDTH = 64
_LARGEST_BETA = 0.999
# A deterministic policy takes its noise from a table, and so repeats it after this many predictions.
_NOISE_TABLE_ROWS = 61


def signal_shares(steps: int) -> list[float]:
    """The cosine schedule: the share of variance that is signal, from 1 to its value after `steps` steps."""
    curve = [math.cos(math.pi / 2 * (step / steps + 0.008) / 1.008) ** 2 for step in range(steps + 1)]
    shares = [1.0]
    for before, after in pairwise(curve):
        shares.append(shares[-1] * max(after / before, 1 - _LARGEST_BETA))
    return shares


def _convolution(inputs: int, outputs: int, kernel: int) -> nn.Module:
    layers = nn.Conv1d(inputs, outputs, kernel, padding="same"), nn.GroupNorm(_GROUPS, outputs), nn.SiLU()
    return nn.Sequential(*layers)


class FilmBlock(nn.Module):
    """Two convolutions, between which the condition scales and shifts each channel."""

    def __init__(self, inputs: int, outputs: int, condition: int, kernel: int) -> None:
        super().__init__()
        self.first, self.second = (
            _convolution(inputs, outputs, kernel),
            _convolution(outputs, outputs, kernel),
        )
        self.film = Linear(condition, 2 * outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv1d(inputs, outputs, 1)

    def forward(self, values: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.film(condition)[..., None].chunk(2, dim=1)
        return self.second(torch.addcmul(shift, self.first(values), 1 + scale)) + self.shortcut(values)


class UNet(nn.Module):
    def __init__(self, channels: int, widths: list[int], condition: int, kernel: int, depth: int) -> None:
        super().__init__()

        def level(inputs: int, outputs: int) -> nn.ModuleList:
            sizes = [inputs] + [outputs] * depth
            return nn.ModuleList(FilmBlock(*pair, condition, kernel) for pair in pairwise(sizes))

        self.downs: Any = nn.ModuleList(level(*pair) for pair in pairwise([channels, *widths]))
        self.middle = level(widths[-1], widths[-1])
        self.ups: Any = nn.ModuleList(level(wide + narrow, narrow) for wide, narrow in pairwise(widths[::-1]))
        self.output = nn.Conv1d(widths[0], channels, 1)

    def forward(self, chunks: Tensor, condition: Tensor) -> Tensor:
        def through(blocks: nn.ModuleList, values: Tensor) -> Tensor:
            for block in blocks:
                values = block(values, condition)
            return values

        levels = [through(self.downs[0], chunks.transpose(1, 2))]
        for blocks in self.downs[1:]:
            levels.append(through(blocks, levels[-1].unflatten(2, (-1, 2)).mean(3)))
        values = through(self.middle, levels.pop())
        for blocks in self.ups:
            values = through(blocks, torch.cat([values.repeat_interleave(2, dim=2), levels.pop()], dim=1))
        return self.output(values).transpose(1, 2)


class Diffusion(ChunkModel):
    shares: Tensor
    times: Tensor
    noise: Tensor
    levels: Tensor
    rates: Tensor

    def __init__(self, cfg: "DiffusionPolicy.Config", feature_width: int, action_size: int) -> None:
        super().__init__()
        self._prediction, self._is_ddpm = cfg.prediction, cfg.sampler == "ddpm"
        self._clips = cfg.action_norm != "standard"
        self._shares, width = signal_shares(cfg.diffusion_steps), cfg.condition_size
        count = cfg.sampling_steps or (cfg.diffusion_steps if self._is_ddpm else min(10, cfg.diffusion_steps))
        # The noise levels that sampling passes, from the highest down to none.
        self._levels = [round(cfg.diffusion_steps * left / count) for left in range(count, -1, -1)]
        self.observe = nn.Sequential(
            Linear(cfg.obs_steps * feature_width, width), nn.SiLU(), Linear(width, width)
        )
        self.time = nn.Linear(_TIME_WIDTH, width)
        self.mix = nn.Sequential(nn.SiLU(), Linear(width, width), nn.SiLU())
        self.unet = UNet(action_size, cfg.unet_widths, width, cfg.kernel_size, cfg.blocks_per_level)
        angles = torch.arange(len(self._shares))[:, None] * torch.logspace(0, -3, _TIME_WIDTH // 2)
        shape = (_NOISE_TABLE_ROWS, count if self._is_ddpm else 1, cfg.action_steps, action_size)
        constants = {
            "shares": torch.tensor(self._shares).view(-1, 1, 1),
            "times": torch.cat([angles.sin(), angles.cos()], dim=1),
            "noise": torch.randn(shape, generator=torch.Generator().manual_seed(0)),
            "levels": torch.tensor(self._levels),
            "rates": torch.tensor([self._rates(*pair) for pair in pairwise(self._levels)]),
        }
        for name, values in constants.items():
            self.register_buffer(name, values, persistent=False)

    def forward(self, noisy: Tensor, observed: Tensor, time: Tensor) -> Tensor:
        return self.unet(noisy, self.mix(observed + self.time(time))).to(noisy.dtype)

    def loss(self, features: Tensor, chunks: Tensor) -> tuple[Tensor, Terms]:
        levels = torch.randint(1, len(self._shares), chunks.shape[:1], device=chunks.device)
        signal, spread = self.shares[levels].sqrt(), (1 - self.shares[levels]).sqrt()
        noise = torch.randn_like(chunks)
        outputs = self(
            signal * chunks + spread * noise, self.observe(features.flatten(1)), self.times[levels]
        )
        target = noise if self._prediction == "noise" else signal * noise - spread * chunks
        return functional.mse_loss(outputs, target), {}

    def predict(self, features: Tensor, plan: Tensor | None) -> Tensor:
        if plan is None:
            noises = torch.randn(features.shape[0], *self.noise.shape[1:], device=features.device)
        else:
            noises = self.noise.index_select(0, plan % _NOISE_TABLE_ROWS)
        observed, chunks = self.observe(features.flatten(1)), noises[:, 0]
        if torch.compiler.is_compiling():
            return self._denoise_in_a_loop(observed, noises)
        for number, (level, lower) in enumerate(pairwise(self._levels), start=1):
            own = self._rates(level, lower)
            fresh = noises[:, number] if own[-1] else None
            chunks = self._denoise(chunks, observed, self.times[level : level + 1], own, fresh)
        return chunks

    def _rates(self, level: int, lower: int) -> tuple[float, ...]:
        """The signal and the spread at `level`, and the weights of the clean chunk, old and fresh noise."""
        now, then = self._shares[level], self._shares[lower]
        # DDPM is DDIM with fresh noise of the posterior's variance.
        fresh = (1 - then) / (1 - now) * (1 - now / then) if self._is_ddpm else 0.0
        kept = math.sqrt(max(0.0, 1 - then - fresh)) / math.sqrt(1 - now)
        return math.sqrt(now), math.sqrt(1 - now), math.sqrt(then), kept, math.sqrt(fresh)

    def _denoise(
        self, chunks: Tensor, observed: Tensor, time: Tensor, rates: Any, noise: Tensor | None
    ) -> Tensor:
        signal, spread, of_clean, of_old, of_fresh = rates
        outputs = self(chunks, observed, time)
        if self._prediction == "noise":
            clean = (chunks - spread * outputs) / signal
        else:
            clean = signal * chunks - spread * outputs
        clean = clean.clamp(-1, 1) if self._clips else clean
        chunks = of_clean * clean + of_old * (chunks - signal * clean)
        return chunks if noise is None else chunks + of_fresh * noise

    def _denoise_in_a_loop(self, observed: Tensor, noises: Tensor) -> Tensor:
        """For an export, which would otherwise hold, and take minutes to trace, a U-Net for each step."""
        times, count = self.times.index_select(0, self.levels), len(self._levels) - 1

        def step(done: Tensor, chunks: Tensor) -> tuple[Tensor, Tensor]:
            noise = noises.index_select(1, (done + 1).clamp(max=noises.shape[1] - 1))[:, 0]
            own = self.rates.index_select(0, done).unbind(1)
            chunks = self._denoise(chunks, observed, times.index_select(0, done), own, noise)
            return done + 1, chunks.contiguous()

        first = torch.zeros(1, dtype=torch.int64), noises[:, 0].clone(memory_format=torch.contiguous_format)
        return torch.while_loop(lambda done, _: done.sum() < count, step, first)[1]


@AGENTS.register_module()
class DiffusionPolicy(ChunkedImitation):
    class Config(ChunkedImitation.Config):
        obs_steps: Steps = 2
        action_steps: Steps = 16
        action_norm: Literal["standard", "minmax"] | None = "minmax"
        ema_decay: Annotated[float, Field(ge=0, lt=1)] | None = 0.9999
        optim_cfg: Cfg = {"type": "AdamW", "lr": 1e-4, "betas": (0.95, 0.999), "weight_decay": 1e-6}
        batch_size: PositiveCount = 256
        unet_widths: Annotated[list[PositiveCount], Field(min_length=1)] = [64, 128, 256]
        blocks_per_level: PositiveCount = 2
        kernel_size: Literal[3, 5, 7] = 5
        condition_size: PositiveCount = 256
        diffusion_steps: Steps = 100
        prediction: Literal["noise", "velocity"] = "noise"
        sampler: Literal["ddpm", "ddim"] = "ddpm"
        # None is all of them under DDPM, and 10 under DDIM.
        sampling_steps: Steps | None = None

        @property
        def past_actions(self) -> int:
            """A chunk begins at the oldest observation."""
            return self.obs_steps - 1

        @model_validator(mode="after")
        def _check_unet(self) -> Any:
            if self.action_steps % (factor := 2 ** (len(self.unet_widths) - 1)):
                raise invalid(
                    "action_steps",
                    f"is {self.action_steps}, but the U-Net halves it at each level. Make it a multiple of "
                    f"{factor}, or shorten unet_widths.",
                )
            if any(width % _GROUPS for width in self.unet_widths):
                raise invalid(
                    "unet_widths", f"is {self.unet_widths}, but each must be a multiple of {_GROUPS}."
                )
            if (self.sampling_steps or 0) > self.diffusion_steps:
                raise invalid(
                    "sampling_steps", f"is above diffusion_steps, {self.diffusion_steps}. Lower it."
                )
            return self

    prefix = "diffusion"
    console_metrics = {"diffusion/loss": "loss"}

    @classmethod
    def build_policy(cls, cfg: Config, spec: EnvSpec) -> ChunkedPolicy:
        if cfg.action_norm is None and max(map(abs, (0, *spec.action_low, *spec.action_high))) > 1:
            raise invalid(
                "action_norm", "is None, but diffusion needs actions within ±1. Set it to 'minmax'."
            )
        return super().build_policy(cfg, spec)

    @classmethod
    def build_model(cls, cfg: Config, encoder: ObsEncoder, action_size: int) -> ChunkModel:
        return Diffusion(cfg, encoder.width, action_size)
