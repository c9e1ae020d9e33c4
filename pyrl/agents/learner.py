"""What the built-in agents have in common: their place among the ranks, precision and checkpoints."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from pyrl.agents.base import Agent, AgentContext, Experience
from pyrl.agents.common.batches import take
from pyrl.agents.common.gradients import GradientStep
from pyrl.agents.common.modes import TrainingMode
from pyrl.agents.common.optimizers import Optimizer
from pyrl.agents.common.schedules import build_schedule
from pyrl.compat.optimizers import load_reference_moments
from pyrl.compat.weights import load_reference_policy, load_reference_weights, without_wrapper
from pyrl.config.schema import Cfg, invalid, key_path, no_effect
from pyrl.cuda_graphs import Graphed
from pyrl.data.batch import Sampler, TensorObs
from pyrl.errors import InputError
from pyrl.networks.running_stats import OBS_CLIP
from pyrl.networks.weights import load_weights, name_some
from pyrl.policies.actor import build_policy

logger = logging.getLogger(__name__)

Precision = Literal["float32", "tf32", "bfloat16"]
Function = TypeVar("Function", bound=Callable[..., Any])

# A head's tensors that hold its spread, and the keys that set them.
_SPREAD_KEYS = {"log_std": "init_log_std", "noise_std": "noise_std"}


class Learner(Agent):
    """A subclass fills `networks` and `optimizers`, under ManiSkill2-Learn's names, then calls `_start`."""

    def __init__(
        self,
        context: AgentContext,
        actor_cfg: Cfg,
        obs_norm: bool,
        micro_batch_size: int | None,
        lr_schedule: Cfg | None,
        precision: Precision,
        compile: bool,
        freeze_normalizer: bool | None = None,
    ) -> None:
        self.spec, self.device, self.group = context.spec, context.device, context.group
        self.micro_batch_size = micro_batch_size
        self.policy = build_policy({"actor_cfg": actor_cfg, "obs_norm": obs_norm}, self.spec).to(self.device)
        self.networks: dict[str, nn.Module] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self.updates = 0
        self.gradient_steps: list[GradientStep] = []
        self.acting = Graphed(self._sample_actions, "Acting", self.device, self._buffers)
        self._lr_schedule = build_schedule(lr_schedule, "lr_schedule")
        self._precision = precision
        self._compile = compile
        self._actor_cfg = actor_cfg
        self._first_head = {
            name: x.detach().clone() for name, x in self.policy.actor.head.state_dict().items()
        }
        self._modes: dict[tuple[Optimizer, ...], TrainingMode] = {}
        # The user's choice, and what holds without one.
        self._freeze_normalizer, self._normalizer_frozen = freeze_normalizer, False
        if not obs_norm:
            no_effect("freeze_normalizer", "clone_cfg.freeze_normalizer", because="obs_norm is False")
        if precision == "tf32" and self.device.type == "cuda":
            torch.set_float32_matmul_precision("high")

    def _start(self) -> None:
        """Give every rank the same weights, and leave the networks in evaluation mode."""
        everything = nn.ModuleList([self.policy, *self.networks.values()]).eval()
        for tensor in (*everything.parameters(), *everything.buffers()):
            self._broadcast(tensor)
        trained = {entry for optimizer in self.optimizers.values() for entry in optimizer.named.values()}
        if idle := [n for n, p in self.policy.named_parameters() if p.requires_grad and p not in trained]:
            logger.warning(
                "No optimiser trains %s (%d in all): param_cfg leaves them out.", idle[0], len(idle)
            )

    def _broadcast(self, tensor: Tensor) -> None:
        if self.group.size > 1:
            tensor.detach().copy_(self.group.broadcast_(tensor.detach().contiguous()))

    def _add_optimizer(self, name: str, network: Any, **options: Any) -> Optimizer:
        if network.lr_scheduler_cfg is not None and "scheduler_cfg" not in options:
            logger.warning(
                "%s has no effect: only BC reads it, as in ManiSkill2-Learn. Use %s.",
                *(key_path(f"{name}_cfg.lr_scheduler_cfg"), key_path("lr_schedule")),
            )
        self.optimizers[name] = Optimizer(network, network.optim_cfg, f"{name}_cfg.optim_cfg", **options)
        return self.optimizers[name]

    def _require_stochastic_head(self, reason: str) -> None:
        head = self.policy.actor.head
        if not getattr(head, "stochastic", True):
            raise invalid(
                "actor_cfg.head_cfg.type",
                f"is {type(head).__name__}, which is deterministic, but {reason} needs log-probabilities. "
                "Use GaussianHead or TanhGaussianHead.",
            )

    def _demos_of(self, experience: Experience) -> Sampler:
        if experience.demos is None:
            raise InputError(f"{type(self).__name__} needs demonstrations. Set agent_cfg.demo_replay_cfg.")
        return experience.demos

    def autocast(self) -> AbstractContextManager[Any]:
        """For forward passes. Heads return to float32, so log-probabilities keep their precision."""
        if self._precision == "bfloat16":
            return torch.autocast(self.device.type, torch.bfloat16)
        return nullcontext()

    def prepared(self, loss: Function) -> Function:
        """`loss` as the config asks: at its precision, and perhaps compiled."""
        function: Any = torch.compile(loss) if self._compile else loss

        def at_precision(*arguments: Any) -> Any:
            with self.autocast():
                return function(*arguments)

        return at_precision if self._precision == "bfloat16" else function  # type: ignore[return-value]

    @contextmanager
    def training(self, *optimizers: Optimizer) -> Iterator[None]:
        """Training mode for what these optimisers train, or all of the agent's.

        Afterwards all ranks take rank 0's batch statistics, as under torch's DDP.
        """
        optimizers = optimizers or tuple(self.optimizers.values())
        if optimizers not in self._modes:
            trained = {parameter for optimizer in optimizers for parameter in optimizer.named.values()}
            self._modes[optimizers] = TrainingMode([optimizer.network for optimizer in optimizers], trained)
        with self._modes[optimizers] as mode:
            yield
        for buffer in mode.buffers() if self.group.size > 1 else ():
            self._broadcast(buffer)

    @property
    def _updates_normalizer(self) -> bool:
        frozen = self._normalizer_frozen if self._freeze_normalizer is None else self._freeze_normalizer
        return self.policy.normalizer is not None and not frozen

    def _update_normalizer(self, obs: TensorObs, rows: slice) -> None:
        normalizer = self.policy.normalizer
        if normalizer is not None and self._updates_normalizer:
            vectors = {key: obs[key] for key in normalizer.widths}
            normalizer.update(take(vectors, rows, self.device), self.group)

    def follow_lr_schedule(self, progress: float) -> None:
        factor = self._lr_schedule(progress)
        for optimizer in self.optimizers.values():
            optimizer.scale_lr(factor)

    def gradient_step(
        self,
        parts: Mapping[str, Mapping[str, nn.Parameter]],
        optimizers: Sequence[Optimizer],
        max_norm: float | None = None,
        rms_clip: float | None = None,
    ) -> GradientStep:
        """A step of these optimisers over all ranks, which runs as CUDA graphs on a GPU."""
        step = GradientStep(parts, optimizers, self.group, max_norm, rms_clip, self._buffers)
        self.gradient_steps.append(step)
        return step

    def check_updates(self) -> None:
        for step in self.gradient_steps:
            step.check()

    def _buffers(self) -> list[Tensor]:
        return list(nn.ModuleList([self.policy, *self.networks.values()]).buffers())

    @torch.no_grad()
    def explore(self, obs: TensorObs) -> tuple[Tensor, dict[str, Tensor]]:
        return self.acting(obs)

    def _sample_actions(self, obs: TensorObs) -> tuple[Tensor, dict[str, Tensor]]:
        with self.autocast():
            return self.policy.choose(obs, sample=True), {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "policy": self.policy.state_dict(),
            "networks": {name: network.state_dict() for name, network in self.networks.items()},
            "optimizers": {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()},
            "updates": self.updates,
            "normalizer_frozen": self._normalizer_frozen,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A checkpoint that holds a policy alone, as BC's does, starts any agent from that policy."""
        weights, networks = state.get("policy"), state.get("networks", {})
        if self.networks and not networks:
            load_weights(self.policy, self._with_statistics(weights), "the policy")
            return self._start_from_policy()
        load_weights(self.policy, weights, "the policy")  # type: ignore[arg-type]
        self._refuse_others(set(networks))
        for name, network in self.networks.items():
            load_weights(network, networks.get(name), f"the {name}")
        try:
            for name in self.optimizers.keys() & state["optimizers"].keys():
                self.optimizers[name].load_state_dict(state["optimizers"][name])
            self.updates = state["updates"]
            self._normalizer_frozen = state.get("normalizer_frozen", False)
            self._load_progress(state)
        except KeyError as missing:
            raise InputError(
                f"The checkpoint lacks {missing}, which {type(self).__name__} needs. Give one of this agent."
            ) from None

    def load_reference_state(self, state: Mapping[str, Any], partial: bool = False) -> None:
        state = without_wrapper(state)
        load_reference_policy(self.policy, state, partial)
        # A clone is still one without its spread, which is dropped so that the config's is used.
        spread = {f"actor.head.{name}" for name in _SPREAD_KEYS.keys() & self._first_head.keys()}
        is_whole = not partial or ("actor.head.lb" in state and bool(spread - state.keys()))
        if self.networks and is_whole and not any(key.startswith("critic.") for key in state):
            return self._start_from_policy()
        self._refuse_others({key.split(".")[0] for key in state if "." in key} - {"actor", "obs_rms"})
        state = self._load_reference_progress(state)
        for name, network in self.networks.items():
            load_reference_weights(network, state, name, partial)
        for name, optimizer in self.optimizers.items():
            load_reference_moments(optimizer, state, name)

    def begin_new_run(self) -> None:
        head = self.policy.actor.head.state_dict()
        replaced = [
            name for name in _SPREAD_KEYS if name in head and head[name].ne(self._first_head[name]).any()
        ]
        no_effect(
            *(f"agent_cfg.actor_cfg.head_cfg.{_SPREAD_KEYS[name]}" for name in replaced),
            because="the checkpoint's spread is used. To use the config's, add --resume-keys-map "
            "'actor.head.(log|noise)_std=None'",
            cfg={"agent_cfg": {"actor_cfg": self._actor_cfg}},
        )
        normalizer = self.policy.normalizer
        if normalizer is None or normalizer.stats.count == 0:
            return
        if self._updates_normalizer:
            logger.info(
                "The checkpoint's obs_norm statistics take in this run's observations, which moves its "
                "policy. agent_cfg.freeze_normalizer=True keeps them as they are."
            )
        else:
            constant = normalizer.constant_entries()
            logger.info(
                "The checkpoint's obs_norm statistics stay frozen.%s For another task or other data, set "
                "agent_cfg.freeze_normalizer=False.",
                f" These were constant, and saturate if they move: {name_some(constant)}."
                if constant
                else "",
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
            if self._freeze_normalizer is False
            else f"that only clips observations to ±{OBS_CLIP:g}",
        )
        self._normalizer_frozen = True
        return {**own, **weights}

    def _refuse_others(self, stored_networks: set[str]) -> None:
        if extra := stored_networks - self.networks.keys():
            raise InputError(
                f"The checkpoint holds {', '.join(sorted(extra))}, which this {type(self).__name__} agent "
                "lacks. Use the agent_cfg that it was trained with."
            )

    def _start_from_policy(self) -> None:
        logger.info(
            "The checkpoint holds only a policy, so these start afresh: %s.", ", ".join(self.networks)
        )

    def _load_progress(self, state: Mapping[str, Any]) -> None:
        """Restore what a subclass adds to `state_dict`."""

    def _load_reference_progress(self, state: dict[str, Any]) -> dict[str, Any]:
        """Take what is neither a network nor an optimiser. Returns the state, renamed where needed."""
        return state


def qualified(prefix: str, optimizer: Optimizer) -> dict[str, nn.Parameter]:
    return {f"{prefix}.{name}": parameter for name, parameter in optimizer.named.items()}
