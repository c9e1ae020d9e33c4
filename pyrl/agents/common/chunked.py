"""What the methods that imitate action chunks share: sequences, padding, scaling and averaged weights."""

import copy
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field, model_validator
from torch import Tensor

from pyrl.agents.base import Algorithm, Context
from pyrl.agents.common.batches import spans
from pyrl.agents.common.gradients import Metrics, Terms
from pyrl.agents.common.obs_augmentation import changes_images
from pyrl.agents.common.schedules import Schedule
from pyrl.config.schema import Cfg, Count, NonNegative, Positive, PositiveCount, invalid
from pyrl.data.batch import Batch, Sampler, SampleSpec, Stats
from pyrl.errors import suggest
from pyrl.networks.obs_encoder import ObsEncoder
from pyrl.networks.pretrained import PretrainedEncoder
from pyrl.policies.chunked import ChunkedPolicy, ChunkModel, ChunkNetwork
from pyrl.spaces import EnvSpec

Steps = Annotated[int, Field(ge=1, le=1024)]

# The average's decay at step n is at most 1 - (1 + n)^-0.75, so that it soon forgets the first weights.
_EMA_POWER = 0.75
_SAMPLED_CHUNKS = 10_000


class ChunkedImitation(Algorithm):
    """A subclass names its metrics with `prefix`, and gives a `ChunkModel` in `build_model`."""

    class Config(Algorithm.Config):
        obs_steps: Steps = 1
        action_steps: Steps = 8
        # None is half of the chunk, or 1 with temporal ensembling.
        execute_steps: Steps | None = None
        temporal_ensemble: NonNegative | None = None
        obs_keys: list[str] | None = None
        visual_nn_cfg: Cfg | list[Cfg] | None = None
        obs_norm: bool = True
        action_norm: Literal["standard", "minmax"] | None = "standard"
        actions_relative_to: str | None = None
        min_std: Positive = 0.01
        # None asks the env.
        delta_actions: list[Count] | None = None
        ema_decay: Annotated[float, Field(ge=0, lt=1)] | None = 0.999
        optim_cfg: Cfg = {"type": "AdamW", "lr": 1e-3, "weight_decay": 1e-4}
        lr_schedule: Schedule | None = Schedule(type="cosine", warmup=0.03)
        batch_size: PositiveCount = 128

        @property
        def past_actions(self) -> int:
            """How many of a chunk's actions lie before the current step."""
            return 0

        @property
        def steps_to_execute(self) -> int:
            return self.execute_steps or (
                max(1, self.action_steps // 2) if self.temporal_ensemble is None else 1
            )

        @model_validator(mode="after")
        def _check_chunk(self) -> Any:
            if self.steps_to_execute > (ahead := self.action_steps - self.past_actions):
                raise invalid(
                    "execute_steps",
                    f"is {self.steps_to_execute}, but a chunk has only {max(ahead, 0)} actions from the "
                    "current step on. Lower it, or raise action_steps.",
                )
            return self

    runner = "offline"
    prefix: ClassVar[str]

    @classmethod
    def build_model(cls, cfg: Any, encoder: ObsEncoder, action_size: int) -> ChunkModel:
        raise NotImplementedError

    @classmethod
    def build_policy(cls, cfg: Any, spec: EnvSpec) -> ChunkedPolicy:
        if spec.num_choices is not None:
            raise invalid(
                "type", f"is {cls.__name__}, which needs continuous actions. Use BC for discrete ones."
            )
        size = len(spec.action_low)
        if max(cfg.delta_actions or [0]) >= size:
            raise invalid(
                "delta_actions", f"is {cfg.delta_actions}, but the action's entries are 0 to {size - 1}."
            )
        encoder = ObsEncoder(spec.for_policy, cfg.visual_nn_cfg, cfg.obs_keys)
        origins = [
            key for key, entry in encoder.inputs.items() if len(entry.shape) == 1 and entry.shape[0] >= size
        ]
        if cfg.actions_relative_to not in (None, *origins):
            raise invalid(
                "actions_relative_to",
                f"is {cfg.actions_relative_to!r}, but must name an observed vector that begins with "
                f"the {size} positions that the actions aim at. {suggest(cfg.actions_relative_to, origins)}",
            )
        model = cls.build_model(cfg, encoder, size)
        return ChunkedPolicy(spec, ChunkNetwork(encoder, model, size, cfg.actions_relative_to), cfg)

    @classmethod
    def demo_request(cls, cfg: Any) -> SampleSpec:
        return SampleSpec(
            obs_steps=cfg.obs_steps,
            action_steps=cfg.action_steps,
            past_actions=cfg.past_actions,
            obs_keys=cfg.obs_keys and tuple(cfg.obs_keys),
            critic_state=False,
        )

    def __init__(self, cfg: Any, context: Context) -> None:
        super().__init__(cfg, context)
        self._trained = trained = self.policy.network
        if cfg.ema_decay is not None:
            # The policy, which is what is evaluated and exported, holds the average.
            self.online = trained
            frozen = [
                each.backbone
                for each in trained.modules()
                if isinstance(each, PretrainedEncoder) and each.frozen
            ]
            self.policy.network = self.make_target(trained, *frozen)
        self._optimizer = self.add_optimizer("policy", trained, cfg.optim_cfg)
        self._is_target = torch.ones(len(self.spec.action_low), dtype=torch.bool, device=self.device)
        self._is_target[list(self.spec.delta_actions if cfg.delta_actions is None else cfg.delta_actions)] = (
            False
        )

    def update(self, data: None, demos: Sampler, progress: float) -> Metrics:
        metrics = self.optimize(self._optimizer, self.loss, demos.sample(self.cfg.batch_size))
        if self.cfg.ema_decay is not None:
            self.polyak_update(max(1 - self.cfg.ema_decay, (1 + self.updates) ** -_EMA_POWER))
        return metrics | {f"{self.prefix}/lr": self._optimizer.lr}

    def loss(self, batch: Batch) -> tuple[Tensor, Terms]:
        features = self._trained.encode(batch.obs, self.cfg.obs_steps)
        loss, terms = self._trained.model.loss(features, self._trained.actions(self.chunks(batch)))
        return loss, {f"{self.prefix}/{name}": value for name, value in {"loss": loss, **terms}.items()}

    def held_out_loss(self, batch: Batch) -> Tensor:
        """Of the averaged weights, which are what a checkpoint deploys."""
        network = self.policy.network
        features = network.encode(batch.obs, self.cfg.obs_steps)
        return network.model.loss(features, network.actions(self.chunks(batch)))[0]

    def chunks(self, batch: Batch) -> Tensor:
        """Outside its episode a chunk stands still: a target is held, and a change or a speed is 0."""
        origin = self._trained.origin(batch.obs)
        if batch.action_mask is None:
            return batch.actions[:, None] - origin
        return batch.actions * (batch.action_mask[..., None] | self._is_target) - origin

    def fit_normalizer(self, demos: Sampler) -> None:
        cfg, statistics = self.cfg, demos.statistics()
        actions = (
            statistics["actions"] if cfg.actions_relative_to is None else self._sampled_statistics(demos)
        )
        # The range must hold the padding too, which diffusion would otherwise clip.
        actions = actions._replace(
            min=torch.where(self._is_target, actions.min, actions.min.clamp(max=0)),
            max=torch.where(self._is_target, actions.max, actions.max.clamp(min=0)),
        )
        for network in (self._trained, self.policy.network):
            if cfg.obs_norm:
                network.encoder.fit(statistics, cfg.min_std)
            if cfg.action_norm is not None:
                network.actions.fit([actions], cfg.action_norm == "minmax", cfg.min_std)

    def _sampled_statistics(self, demos: Sampler) -> Stats:
        """A relative action depends on where its chunk begins, so only samples can tell."""
        sizes = [
            part.stop - part.start for part in spans(min(len(demos), _SAMPLED_CHUNKS), self.cfg.batch_size)
        ]
        own = torch.cat([self.chunks(demos.sample(size)) for size in sizes]).flatten(0, 1).cpu()
        actions = torch.cat(self.group.gather(own)).to(self.device)
        return Stats(*actions.aminmax(dim=0), actions.mean(0), actions.std(0, correction=0))

    def frozen_encoders(self) -> list[PretrainedEncoder]:
        return [] if changes_images(self.cfg.obs_aug) else self._trained.encoder.frozen_encoders()

    def start_from_policy(self) -> None:
        self._trained.load_state_dict(copy.deepcopy(self.policy.network.state_dict()))
        self.normalizer_frozen = True

    def begin_new_run(self) -> None:
        super().begin_new_run()
        self.normalizer_frozen = self.cfg.freeze_normalizer is not False
