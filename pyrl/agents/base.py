"""The base of every algorithm: its config, its gradient steps over all ranks, and its checkpoint."""

import copy
import inspect
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from pyrl.agents.common.batches import batch_length, micro_batches, take
from pyrl.agents.common.cloning import Cloning, CloningConfig
from pyrl.agents.common.gradients import GradientStep, Limit, Loss, Metrics
from pyrl.agents.common.modes import TrainingMode
from pyrl.agents.common.obs_augmentation import Augmented, ObsAugmentation
from pyrl.agents.common.optimizers import Optimizer
from pyrl.agents.common.schedules import CONSTANT, Schedule
from pyrl.config.schema import Cfg, Positive, PositiveCount, Section, invalid, key_path, no_effect
from pyrl.cuda_graphs import Graphed
from pyrl.data.batch import Batch, Rollout, Sampler, SampleSpec, TensorObs
from pyrl.distributed import Group
from pyrl.errors import InputError
from pyrl.networks.actor_critic import ContinuousCritic, build_critic
from pyrl.networks.inputs import for_policy
from pyrl.networks.pretrained import PretrainedEncoder
from pyrl.networks.running_stats import OBS_CLIP, ObsNormalizer
from pyrl.networks.weights import load_weights, name_some
from pyrl.policies.actor import ActorPolicy
from pyrl.policies.base import Policy, State, check_policy
from pyrl.spaces import EnvSpec

logger = logging.getLogger(__name__)

_NORMALIZER_SAMPLES, _NORMALIZER_BATCH = 20_000, 256


@dataclass(frozen=True)
class Context:
    """Where an algorithm runs."""

    spec: EnvSpec
    device: torch.device = torch.device("cpu")
    group: Group = field(default_factory=Group)
    has_demos: bool = False
    # Those that `Algorithm.checkpoints_to_load` has asked for.
    policies: Mapping[str, Policy] = field(default_factory=dict)


class Algorithm:
    """A subclass names its `runner`, extends `Config`, builds its networks and implements `update`.

    Every public attribute that is an `nn.Module` is moved to the device, made equal on all ranks and
    checkpointed. Random numbers come from torch's global streams, which the trainer seeds each iteration.
    """

    class Config(Section):
        """The keys of `agent_cfg`. An algorithm gets its rank's share of `batch_size`."""

        batch_size: PositiveCount = 256
        micro_batch_size: PositiveCount | None = None
        max_grad_norm: Positive | None = None
        lr_schedule: Schedule | None = None
        obs_norm: bool = False
        freeze_normalizer: bool | None = None
        obs_aug: ObsAugmentation | None = None
        clone_cfg: CloningConfig | None = None
        precision: Literal["float32", "tf32", "bfloat16"] = "float32"
        compile: bool = False

    runner: ClassVar[Literal["on_policy", "off_policy", "offline"]]
    # The metrics that the console shows, each with its label.
    console_metrics: ClassVar[Mapping[str, str]] = {}
    # If set, here or in the constructor, a run without demonstrations is refused.
    needs_demos = False
    # Likewise for a run that starts from no checkpoint.
    needs_checkpoint = False
    # Whether `train_cfg.warm_steps` are taken by `explore`, whatever the config says.
    warms_up_with_policy = False
    # False where its checkpoint leaves out something that it learns from, which refuses `exact_resume`.
    can_resume_exactly: ClassVar[bool] = True

    @classmethod
    def build_policy(cls, cfg: Any, spec: EnvSpec) -> Policy:
        """Evaluation, `load_policy` and export call this alone."""
        if not hasattr(cfg, "actor_cfg"):
            raise InputError(f"{cls.__name__} has no policy. Define `build_policy`, or give it an actor_cfg.")
        return ActorPolicy(cfg.actor_cfg, spec)

    @classmethod
    def demo_request(cls, cfg: Any) -> SampleSpec:
        """What a sample of the demonstrations is to hold."""
        return SampleSpec()

    @classmethod
    def checkpoints_to_load(cls, cfg: Any) -> dict[str, str]:
        """The paths of other policies that it needs, by their keys in `agent_cfg`."""
        return {}

    def __init__(self, cfg: Any, context: Context) -> None:
        self.cfg, self.context = cfg, context
        self.device, self.group = context.device, context.group
        self.policy: Any = make_policy(type(self), cfg, context.spec).to(self.device)
        self.spec: EnvSpec = self.policy.learning_spec
        self.optimizers: dict[str, Optimizer] = {}
        self.gradient_steps: list[GradientStep] = []
        self.updates = 0
        self.acting = Graphed(self._explore_at_precision, "Acting", self.device, self._buffers)
        # What holds where the config does not say: statistics that a clone was fitted to stay as they are.
        self.normalizer_frozen = False
        self.is_cloned = False
        self._total_batch_size = sum(self.group.gather(cfg.batch_size))
        self._plain_steps: dict[tuple[Optimizer, ...], GradientStep] = {}
        self._modes: dict[tuple[Optimizer, ...], TrainingMode] = {}
        self._is_training = False
        self._targets: list[Tensor] = []
        self._onlines: list[Tensor] = []
        self._prepared = lru_cache(32)(self._prepare)
        self.cloning: Cloning | None = None
        self.needs_demos |= self.runner == "offline"
        if not cfg.obs_norm:
            no_effect("freeze_normalizer", "clone_cfg.freeze_normalizer", because="obs_norm is False")
        if cfg.obs_aug is not None:
            cfg.obs_aug.report_idle_keys(self.spec)
            if self.runner == "on_policy" and not context.has_demos:
                no_effect("obs_aug", because="rollouts are left as they are, and there are no demonstrations")
        if cfg.precision == "tf32" and self.device.type == "cuda":
            torch.set_float32_matmul_precision("high")

    # What a subclass implements or overrides.

    def update(self, data: Any, demos: Any, progress: float) -> Metrics:
        """Learn from a `Rollout` (on-policy), a `ReplayBuffer` (off-policy), or `demos` alone (offline).

        `progress` is the share of the run that is done. All that is returned is logged.
        """
        raise NotImplementedError

    def explore(self, obs: TensorObs, state: State) -> tuple[Tensor, State, dict[str, Tensor]]:
        """Actions to collect with, the policy's next state, and what comes back as `Rollout.extras`."""
        actions, state = self.policy.step(for_policy(obs), state, False)
        return actions, state, {}

    def prepare(self, demos: Sampler) -> None:
        """Called whenever a run starts or resumes, before anything is collected."""

    def begin_collection(self, progress: float) -> None:
        """`progress` is the share of the run that will be done after it."""

    def translate(self, rollout: Rollout) -> Rollout:
        """What was collected, as it is to be stored and learned from, such as with other labels."""
        return rollout

    def build_cloning(self, cfg: CloningConfig) -> Any:
        return Cloning(self, cfg)

    def observe(self, rollout: Rollout, episodes_ended: int) -> None:
        """See fresh off-policy data, once per collection. `episodes_ended` counts this rank's."""
        self.update_normalizer(rollout)

    def held_out_loss(self, batch: Batch) -> Tensor:
        """A mean over samples that were not learned from. By default, the policy's squared action error."""
        request, obs, actions = self.demo_request(self.cfg), batch.obs, batch.actions
        steps = (
            [obs]
            if request.obs_steps == 1
            else [{k: v[:, n] for k, v in obs.items()} for n in range(request.obs_steps)]
        )
        state = self.policy.start_state(len(actions))
        for step in steps:
            predicted, state = self.policy.step(step, state, True)
        taken = actions if request.action_steps == 1 else actions[:, request.past_actions]
        errors = predicted - taken if self.spec.num_choices is None else predicted != taken
        return errors.float().square().mean()

    def extra_state(self) -> dict[str, Any]:
        """Tensors and plain data to checkpoint, beside the networks and the optimizers."""
        return {}

    def load_extra_state(self, state: Mapping[str, Any]) -> None:
        pass

    def report_settings(self, config: Cfg, total_steps: int, n_steps: int, world_size: int) -> None:
        """Called once before a run, to log which settings of the whole `config` do not suit it."""

    def why_demos_are_unused(self) -> str | None:
        """The setting that leaves demonstrations unread, unless `needs_demos` is set."""
        return None

    def frozen_encoders(self) -> list[PretrainedEncoder]:
        """Those whose features the demonstrations may hold in place of the images."""
        return []

    @property
    def title(self) -> str:
        return type(self).__name__

    # What a subclass builds with.

    def build_critic(
        self, cfg: Cfg, key: str = "critic_cfg", *, takes_actions: bool = False, shared_backbone: bool = False
    ) -> ContinuousCritic:
        """Value heads from a config section: Q functions with `takes_actions`, and otherwise V functions."""
        actor = self.policy.actor if shared_backbone else None
        return build_critic(cfg, self.spec, key, share_with=actor, takes_actions=takes_actions).to(
            self.device
        )

    def add_optimizer(
        self, name: str, network: nn.Module, cfg: Cfg | None = None, key: str = "", **options: Any
    ) -> Optimizer:
        """Without `cfg`, the `optim_cfg` of the section that built the network is used."""
        if not isinstance(network, nn.Module):
            raise InputError(
                f"{type(self).__name__} gives add_optimizer a {type(network).__name__}. Give it an "
                "nn.Module, such as an nn.ModuleList or an nn.ParameterList."
            )
        if getattr(network, "lr_scheduler_cfg", None) is not None and "scheduler_cfg" not in options:
            logger.warning(
                "%s has no effect: only BC reads it. Use %s.",
                *(key_path(f"{name}_cfg.lr_scheduler_cfg"), key_path("lr_schedule")),
            )
        key = key or ("optim_cfg" if cfg else f"{name}_cfg.optim_cfg")
        cfg = cfg or getattr(network, "optim_cfg", None)
        self.optimizers[name] = Optimizer(network.to(self.device), cfg, key, name=name, **options)
        return self.optimizers[name]

    def make_target(self, network: Any, *shared: nn.Module | None) -> Any:
        """A frozen copy that `polyak_update` moves towards `network`. Its `shared` parts are not copied."""
        target = copy.deepcopy(network.to(self.device), {id(part): part for part in shared})
        for own, online in zip(_float_tensors(target), _float_tensors(network), strict=True):
            # An infinite action bound would turn into NaN when interpolated.
            if own is not online and own.requires_grad_(False).isfinite().all():
                self._targets.append(own)
                self._onlines.append(online)
        return target

    @torch.no_grad()
    def polyak_update(self, coefficient: float) -> None:
        if self._targets:
            torch._foreach_lerp_(self._targets, self._onlines, coefficient)

    def optimize(
        self,
        optimizers: Optimizer | Sequence[Optimizer] | GradientStep,
        loss: Loss,
        *batch: Any,
        limit: Limit | None = None,
        total: int | None = None,
    ) -> dict[str, Any]:
        """One gradient step on `loss(*batch)`, which returns a mean over the samples and scalars to log.

        It covers micro-batches, precision, the all-reduce, the check for NaN, clipping and CUDA graphs.
        `total` counts the samples of all ranks, where they are not in proportion to their batch sizes.
        """
        step = optimizers if isinstance(optimizers, GradientStep) else self._plain_step(optimizers)
        count = batch_length(batch)
        whole = total or count * self._total_batch_size / self.cfg.batch_size
        parts = [
            (part, size / whole) for part, size in micro_batches(batch, count, self.cfg.micro_batch_size)
        ]
        with self.training(*step.optimizers):
            return step.take(self._prepared(loss), parts, limit)

    def gradient_step(
        self,
        optimizers: Sequence[Optimizer],
        norm_name: Callable[[Optimizer, Tensor], str] = lambda optimizer, _: f"grad/{optimizer.name}_norm",
        frozen: Collection[Tensor] = frozenset(),
        **clipping: float | None,
    ) -> GradientStep:
        """For `optimize`, where a step leaves the `frozen` parameters alone, or has clipping of its own.

        The gradient's norm is logged for each `norm_name` that holds a slash.
        """
        parts: dict[str, dict[str, nn.Parameter]] = defaultdict(dict)
        for optimizer in optimizers:
            for name, parameter in optimizer.named.items():
                if parameter not in frozen:
                    parts[norm_name(optimizer, parameter)][f"{optimizer.name}.{name}"] = parameter
        clipping = {"max_norm": self.cfg.max_grad_norm, **clipping}
        self.gradient_steps.append(
            GradientStep(parts, optimizers, self.group, buffers=self._buffers, **clipping)
        )
        return self.gradient_steps[-1]

    def autocast(self) -> AbstractContextManager[Any]:
        """For forward passes. Heads return to float32, so log-probabilities keep their precision."""
        if self.cfg.precision == "bfloat16":
            return torch.autocast(self.device.type, torch.bfloat16)
        return nullcontext()

    @contextmanager
    def training(self, *optimizers: Optimizer) -> Iterator[None]:
        """Training mode for what these optimizers train. Within one such block, another changes nothing.

        Afterwards all ranks take rank 0's batch statistics, as under torch's DDP.
        """
        if self._is_training:
            yield
            return
        if optimizers not in self._modes:
            trained = {parameter for optimizer in optimizers for parameter in optimizer.named.values()}
            self._modes[optimizers] = TrainingMode([optimizer.network for optimizer in optimizers], trained)
        self._is_training = True
        try:
            with self._modes[optimizers] as mode:
                yield
        finally:
            self._is_training = False
        self._broadcast(mode.buffers)

    def update_normalizer(self, rollout: Rollout) -> None:
        if self._updates_normalizer:
            vectors = {key: rollout.obs[key] for key in self.policy.normalizer.widths}
            self.policy.normalizer.update(take(vectors, slice(len(rollout)), self.device), self.group)

    def fit_normalizer(self, demos: Sampler) -> None:
        if (normalizer := self.policy.normalizer) is None:
            return
        has_history = self.demo_request(self.cfg).obs_steps > 1
        columns = defaultdict(list)
        for left in range(min(len(demos), _NORMALIZER_SAMPLES), 0, -_NORMALIZER_BATCH):
            obs = demos.sample(min(left, _NORMALIZER_BATCH)).obs
            for key in normalizer.widths:
                columns[key].append((obs[key][:, -1] if has_history else obs[key]).clone())
        normalizer.update({key: torch.cat(parts) for key, parts in columns.items()}, self.group)

    # What the trainer calls.

    @property
    def networks(self) -> dict[str, nn.Module]:
        """All but the policy."""
        public = {name: value for name, value in vars(self).items() if name != "policy" and name[0] != "_"}
        return {name: value for name, value in public.items() if isinstance(value, nn.Module)}

    @property
    def is_pretraining(self) -> bool:
        return self.cloning is not None and self.cloning.steps_left > 0

    @property
    def has_plain_actor(self) -> bool:
        """Whether `actor_cfg` describes the whole policy, so that it loads without this class."""
        return inspect.getattr_static(self, "build_policy") is vars(Algorithm)["build_policy"]

    def start(self) -> None:
        """Called once `__init__` has built the networks: all ranks get equal ones, in evaluation mode."""
        everything = nn.ModuleList([self.policy, *self.networks.values()]).to(self.device).eval()
        self._broadcast(lambda: [*everything.parameters(), *everything.buffers()])
        # Only now, since a critic's config may have frozen the encoder that it shares with the actor.
        if self.cfg.clone_cfg is not None:
            self.cloning = self.build_cloning(self.cfg.clone_cfg)
            self.needs_demos |= self.is_pretraining
        trained = {entry for optimizer in self.optimizers.values() for entry in optimizer.named.values()}
        if idle := [n for n, p in self.policy.named_parameters() if p.requires_grad and p not in trained]:
            logger.warning(
                "No optimizer trains %s (%d in all): param_cfg leaves them out.", idle[0], len(idle)
            )

    @torch.no_grad()
    def collect_actions(self, obs: TensorObs, state: State) -> tuple[Tensor, State, dict[str, Tensor]]:
        return self.acting(obs, state)

    def run_update(self, data: Any, demos: Sampler | None, progress: float = 0.0) -> Metrics:
        if demos is not None and self.runner == "offline" and not self.normalizer_frozen:
            self.fit_normalizer(demos)
            self.normalizer_frozen = True
        factor = (self.cfg.lr_schedule or CONSTANT)(progress)
        for optimizer in self.optimizers.values():
            optimizer.scale_lr(factor)
        data = self.augmented(data) if self.runner == "off_policy" else data
        metrics = self.update(data, self.augmented(demos), progress)
        if not isinstance(metrics, Mapping):
            raise InputError(
                f"{type(self).__name__}.update returns {metrics!r:.80}. Return a dict of metrics."
            )
        self.updates += 1
        return metrics

    def augmented(self, sampler: Any) -> Any:
        is_plain = sampler is None or self.cfg.obs_aug is None
        return sampler if is_plain else Augmented(sampler, self.cfg.obs_aug, self.spec)

    def check_updates(self) -> None:
        """Wait for the steps that are queued on the GPU, and raise a RunError if one has failed."""
        for step in self.gradient_steps:
            step.check()

    def check_state_is_saved(self) -> None:
        """Refuse what a checkpoint would lose without a word."""
        name, modules = type(self).__name__, nn.ModuleList([self.policy, *self.networks.values()])
        saved = {*modules.parameters(), *modules.buffers()}
        users = {f"the optimizer {key!r}": each.named.values() for key, each in self.optimizers.items()}
        for user, tensors in {**users, "polyak_update": self._targets}.items():
            if not saved.issuperset(tensors):
                raise InputError(
                    f"{name} has a network that {user} changes, but that no checkpoint would hold. Make it "
                    "an attribute whose name does not begin with _, and use nn.ModuleList for a list."
                )
        if taken := self._own_state().keys() & self.extra_state().keys():
            raise InputError(f"{name}.extra_state has the key {min(taken)!r}, which is pyrl's. Rename it.")

    def state_dict(self) -> dict[str, Any]:
        return {**self._own_state(), **self.extra_state()}

    def _own_state(self) -> dict[str, Any]:
        return {
            "policy": self.policy.state_dict(),
            "has_plain_actor": self.has_plain_actor,
            "networks": {name: network.state_dict() for name, network in self.networks.items()},
            "optimizers": {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()},
            "updates": self.updates,
            "normalizer_frozen": self.normalizer_frozen,
            "cloning": self.cloning and self.cloning.state_dict(),
            "cloned": self.is_cloned,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A checkpoint that holds a policy alone, as BC's does, starts any algorithm from that policy."""
        weights, networks = state.get("policy", {}), state.get("networks", {})
        if self.networks and not networks:
            load_weights(self.policy, self._with_statistics(weights), "the policy")
            return self.start_from_policy()
        load_weights(self.policy, weights, "the policy")
        self.refuse_other_networks(set(networks))
        for name, network in self.networks.items():
            load_weights(network, networks.get(name), f"the {name}")
        try:
            for name in self.optimizers.keys() & state["optimizers"].keys():
                self.optimizers[name].load_state_dict(state["optimizers"][name])
            self.updates, self.is_cloned = state["updates"], state.get("cloned", False)
            is_fitted = self.runner == "offline" and self.updates > 0
            self.normalizer_frozen = is_fitted or state.get("normalizer_frozen", False)
            if self.cloning is not None:
                self.cloning.load_state_dict(state.get("cloning"))
            self.load_extra_state(state)
        except KeyError as missing:
            raise InputError(
                f"The checkpoint lacks {missing}, which {type(self).__name__} needs. Give one of this agent."
            ) from None

    def refuse_other_networks(self, stored: set[str]) -> None:
        if extra := stored - self.networks.keys():
            raise InputError(
                f"The checkpoint holds {', '.join(sorted(extra))}, which this {type(self).__name__} agent "
                "lacks. Use the agent_cfg that it was trained with."
            )

    def start_from_policy(self) -> None:
        logger.info(
            "The checkpoint holds only a policy, so these start afresh: %s.", ", ".join(self.networks)
        )
        self.polyak_update(1.0)
        self.is_cloned = True
        if self.cloning is not None:
            self.cloning.steps_left = 0
            self.normalizer_frozen |= self.cloning.cfg.freeze_normalizer

    def begin_new_run(self) -> None:
        """Called when the checkpoint just loaded starts a new run, rather than continuing its own."""
        if self.cloning is not None and self.cloning.cfg.steps and not self.cloning.steps_left:
            logger.info("agent_cfg.clone_cfg has no effect: the checkpoint's policy is already trained.")
        normalizer = self.policy.normalizer
        if normalizer is not None and normalizer.stats.count > 0:
            if self._updates_normalizer:
                logger.info(
                    "The checkpoint's obs_norm statistics take in this run's observations, which moves its "
                    "policy. agent_cfg.freeze_normalizer=True keeps them as they are."
                )
            else:
                constant = name_some(normalizer.constant_entries())
                logger.info(
                    "The checkpoint's obs_norm statistics stay frozen.%s For another task or other data, set "
                    "agent_cfg.freeze_normalizer=False.",
                    f" These were constant, and saturate if they move: {constant}." if constant else "",
                )
        if self.runner == "offline":
            self.normalizer_frozen = not self._updates_normalizer

    @property
    def _updates_normalizer(self) -> bool:
        choice = self.cfg.freeze_normalizer
        return self.policy.normalizer is not None and not (
            self.normalizer_frozen if choice is None else choice
        )

    def _with_statistics(self, weights: Any) -> Any:
        """A policy that learned from raw observations goes on doing so, under mean 0 and variance 1."""
        own = {name: x for name, x in self.policy.state_dict().items() if name.startswith("normalizer.")}
        if not own or not isinstance(weights, Mapping) or own.keys() & weights.keys():
            return weights
        logger.warning(
            "The checkpoint's policy was trained without agent_cfg.obs_norm, so %s. Set obs_norm=False "
            "here, or True in both runs.",
            "normalising will upset it"
            if self.cfg.freeze_normalizer is False
            else f"that only clips observations to ±{OBS_CLIP:g}",
        )
        self.normalizer_frozen = True
        return {**own, **weights}

    def _plain_step(self, optimizers: Optimizer | Sequence[Optimizer]) -> GradientStep:
        key = (optimizers,) if isinstance(optimizers, Optimizer) else tuple(optimizers)
        if key not in self._plain_steps:
            self._plain_steps[key] = self.gradient_step(key)
        return self._plain_steps[key]

    def _prepare(self, loss: Loss) -> Loss:
        function = torch.compile(loss) if self.cfg.compile else loss

        def at_precision(*arguments: Any) -> Any:
            with self.autocast():
                result = function(*arguments)
            if not (isinstance(result, tuple) and len(result) == 2 and result[0].ndim == 0):
                raise InputError(
                    f"{getattr(loss, '__qualname__', loss)} must return (loss, metrics): a scalar tensor, "
                    "such as a mean over the samples, and a dict of scalar tensors."
                )
            return result

        return at_precision

    def _explore_at_precision(self, obs: TensorObs, state: State) -> Any:
        with self.autocast():
            return self.explore(obs, state)

    def _buffers(self) -> list[Tensor]:
        return list(nn.ModuleList([self.policy, *self.networks.values()]).buffers())

    def _broadcast(self, tensors: Callable[[], Sequence[Tensor]]) -> None:
        for tensor in tensors() if self.group.size > 1 else ():
            tensor.detach().copy_(self.group.broadcast_(tensor.detach().contiguous()))


def make_policy(algorithm: type[Algorithm], cfg: Any, spec: EnvSpec) -> Policy:
    """An untrained policy on the CPU, with its normalizer."""
    policy = algorithm.build_policy(cfg, spec)
    if not isinstance(policy, Policy):
        raise InputError(f"{algorithm.__name__}.build_policy returns {policy!r:.80}. Return a pyrl.Policy.")
    if cfg.obs_norm and not policy.normalizes_itself:
        policy.normalizer = ObsNormalizer(policy.learning_spec)
        if not policy.normalizer.widths:
            raise invalid("obs_norm", "is True, but this env's observation has no vector. Set it to False.")
    # An actor has been tried already, by the code that can name its keys.
    if type(policy) is not ActorPolicy:
        check_policy(policy)
    return policy


def _float_tensors(network: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*network.parameters(), *network.buffers()) if tensor.is_floating_point()]
