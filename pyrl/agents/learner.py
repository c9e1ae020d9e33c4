"""What the built-in agents have in common: their place among the ranks, precision and checkpoints."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from pyrl.agents.base import Agent, AgentContext, Experience
from pyrl.agents.optimizers import Optimizer
from pyrl.agents.reference_moments import load_reference_moments
from pyrl.agents.schedules import build_schedule
from pyrl.config.arguments import invalid, key_path
from pyrl.config.values import Cfg
from pyrl.data.batches import Sampler, TensorObs
from pyrl.errors import InputError
from pyrl.networks.policy import build_policy
from pyrl.networks.reference_names import load_reference_policy, load_reference_weights, without_wrapper
from pyrl.networks.weights import load_weights

logger = logging.getLogger(__name__)

Precision = Literal["float32", "tf32", "bfloat16"]
Function = TypeVar("Function", bound=Callable[..., Any])

_MODAL_LAYERS = re.compile("BatchNorm|InstanceNorm|Dropout|RReLU|Attention|Transformer")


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
    ) -> None:
        self.spec, self.device, self.group = context.spec, context.device, context.group
        self.micro_batch_size = micro_batch_size
        self.policy = build_policy({"actor_cfg": actor_cfg, "obs_norm": obs_norm}, self.spec).to(self.device)
        self.networks: dict[str, nn.Module] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self.updates = 0
        self._lr_schedule = build_schedule(lr_schedule, "lr_schedule")
        self._precision = precision
        self._compile = compile
        if precision == "tf32" and self.device.type == "cuda":
            torch.set_float32_matmul_precision("high")
        elif precision == "tf32":
            logger.info("%s='tf32' has no effect on the CPU.", key_path("precision"))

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
        # Switching modes costs a small network more than its optimiser does, so most keep theirs.
        self._modal = [module for module in everything.modules() if _may_depend_on_mode(module)]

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
    def training(self) -> Iterator[None]:
        """Training mode. Afterwards all ranks take rank 0's batch statistics, as under torch's DDP."""
        for module in self._modal:
            module.training = True
        try:
            yield
        finally:
            for module in self._modal:
                module.training = False
        for module in self._modal:
            for buffer in module.buffers(recurse=False):
                self._broadcast(buffer)

    def follow_lr_schedule(self, progress: float) -> None:
        factor = self._lr_schedule(progress)
        for optimizer in self.optimizers.values():
            optimizer.scale_lr(factor)

    def explore(self, obs: TensorObs) -> tuple[Tensor, dict[str, Tensor]]:
        with self.autocast():
            return self.policy.choose(obs, sample=True), {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "policy": self.policy.state_dict(),
            "networks": {name: network.state_dict() for name, network in self.networks.items()},
            "optimizers": {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()},
            "updates": self.updates,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A checkpoint that holds a policy alone, as BC's does, starts any agent from that policy."""
        load_weights(self.policy, state.get("policy"), "the policy")  # type: ignore[arg-type]
        networks = state.get("networks", {})
        if self.networks and not networks:
            return self._start_from_policy()
        self._refuse_others(set(networks))
        for name, network in self.networks.items():
            load_weights(network, networks.get(name), f"the {name}")
        try:
            for name in self.optimizers.keys() & state["optimizers"].keys():
                self.optimizers[name].load_state_dict(state["optimizers"][name])
            self.updates = state["updates"]
            self._load_progress(state)
        except KeyError as missing:
            raise InputError(
                f"The checkpoint lacks {missing}, which {type(self).__name__} needs. Give one of this agent."
            ) from None

    def load_reference_state(self, state: Mapping[str, Any], partial: bool = False) -> None:
        state = without_wrapper(state)
        load_reference_policy(self.policy, state, partial)
        if self.networks and not partial and not any(key.startswith("critic.") for key in state):
            return self._start_from_policy()
        self._refuse_others({key.split(".")[0] for key in state if "." in key} - {"actor", "obs_rms"})
        state = self._load_reference_progress(state)
        for name, network in self.networks.items():
            load_reference_weights(network, state, name, partial)
        for name, optimizer in self.optimizers.items():
            load_reference_moments(optimizer, state, name)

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


def _may_depend_on_mode(module: nn.Module) -> bool:
    """True of the layers that are known to, and of a user's own classes."""
    kind = type(module)
    return bool(_MODAL_LAYERS.search(kind.__name__)) or not kind.__module__.startswith(("torch.", "pyrl."))


def qualified(prefix: str, optimizer: Optimizer) -> dict[str, nn.Parameter]:
    return {f"{prefix}.{name}": parameter for name, parameter in optimizer.named.items()}
