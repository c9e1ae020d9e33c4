"""Optimizers built from `optim_cfg`. State is stored by parameter name; settings come from the config."""

import logging
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import lr_scheduler

from pyrl.agents.common.fused_adam import FusedAdam
from pyrl.config.schema import Cfg, Fraction, NonNegative, check_arguments, check_value, invalid, key_path
from pyrl.errors import InputError, suggest

logger = logging.getLogger(__name__)

# These need a closure, sparse gradients, a validation score or objects that a config cannot hold.
_UNUSABLE = {"Optimizer", "LBFGS", "SparseAdam", "LRScheduler", "ReduceLROnPlateau"}
_UNUSABLE |= {"SequentialLR", "ChainedScheduler"}
_NUMBERS = {"lr": NonNegative, "weight_decay": NonNegative, "betas": tuple[Fraction, Fraction]}


class Optimizer:
    """Steps those trainable tensors of `network` that `param_cfg` does not exclude, and not `leave`."""

    def __init__(
        self,
        network: nn.Module,
        cfg: Cfg | None,
        key: str,
        leave: Collection[Tensor] = frozenset(),
        scheduler_cfg: Cfg | None = None,
        name: str = "",
    ) -> None:
        if cfg is None:
            raise invalid(key, "is missing. Add one, such as dict(type='Adam', lr=3e-4).")
        self.network, self.name = network, name
        self.where = key_path(key)
        self.kind, factory, options = _look_up(cfg, torch.optim, torch.optim.Optimizer, key)
        self._rules = _read_rules(options.pop("param_cfg", None) or {}, network, factory, f"{key}.param_cfg")
        options = _checked(factory, options, key)
        self.named = {
            name: parameter
            for name, parameter in network.named_parameters()
            if parameter.requires_grad and parameter not in leave and not self.excludes(name)
        }
        if not self.named:
            raise invalid(key, "has nothing to train. Exclude or freeze fewer tensors.")
        for pattern, own in self._rules:
            matched = {name for name, _ in network.named_parameters() if pattern.match(name)}
            if own and matched and not matched & self.named.keys():
                logger.warning(
                    "%s.param_cfg: %r has no effect: its tensors are frozen, left out, or shared and so "
                    "stepped by the critic's optimizer.",
                    *(self.where, pattern.pattern),
                )
        try:
            self._inner = self._build(factory, options, scheduled=scheduler_cfg is not None)
        except (ValueError, TypeError, RuntimeError) as error:
            raise invalid(key, f"is not accepted by {self.kind}: {error}.") from None
        self._base_rates = [group["lr"] for group in self._inner.param_groups]
        self._loads = 0
        self._scheduler = None
        if scheduler_cfg is not None:
            self._scheduler = _Scheduler(self._inner, scheduler_cfg, key.replace("optim_", "lr_scheduler_"))

    @property
    def lr(self) -> float:
        return self._inner.param_groups[0]["lr"]

    def excludes(self, name: str) -> bool:
        return any(options is None and pattern.match(name) for pattern, options in self._rules)

    def scale_lr(self, factor: float) -> None:
        """Set every learning rate to `factor` times the config's, unless a torch scheduler sets them."""
        if self._scheduler is None:
            for group, rate in zip(self._inner.param_groups, self._base_rates, strict=True):
                group["lr"] = rate * factor

    def step(self) -> None:
        if self._scheduler is not None:
            self._scheduler.advance_to(self._scheduler.steps + 1)
        self._inner.step()

    @property
    def can_skip(self) -> bool:
        """Whether it has `step_unless`, which leaves the decision to the GPU."""
        return isinstance(self._inner, FusedAdam)

    def prepare_to_skip(self) -> int:
        """Call it before `step_unless`, outside any CUDA graph. Returns how often a state was loaded."""
        self._inner.send_rates()
        return self._loads

    def step_unless(self, skip: Tensor) -> None:
        self._inner.step(skip.float())

    def state_tensors(self) -> list[Tensor]:
        return [value for state in self._inner.state.values() for value in state.values()]

    def state_dict(self) -> dict[str, Any]:
        state = self._inner.state
        return {
            "type": self.kind,
            "moments": {name: dict(state[p]) for name, p in self.named.items() if state.get(p)},
            "scheduler_steps": 0 if self._scheduler is None else self._scheduler.steps,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["type"] == self.kind:
            self.load_named_state(state["moments"])
        else:
            logger.warning("%s starts afresh: the checkpoint's optimizer was %s.", self.where, state["type"])
        if self._scheduler is not None:
            self._scheduler.advance_to(state["scheduler_steps"])

    def load_named_state(self, by_name: Mapping[str, Mapping[str, Any]]) -> None:
        """Tensors that have no entry start afresh, and entries for tensors not trained here are dropped."""
        self._inner.state.clear()
        self._loads += 1
        for name, parameter in self.named.items():
            if name in by_name:
                self._inner.state[parameter] = {
                    key: self._placed(value, parameter, key, name) for key, value in by_name[name].items()
                }

    def _placed(self, value: Any, parameter: Tensor, key: str, name: str) -> Any:
        if key == "step":
            beside = isinstance(self._inner, FusedAdam) or self._inner.defaults.get("fused")
            return torch.tensor(float(value), device=parameter.device if beside else "cpu")
        if not isinstance(value, Tensor):
            return value
        # The fused kernel checks no sizes, and a NaN here would reach the weights past every other check.
        if value.isnan().any() or (key.startswith("exp_avg") and value.numel() != parameter.numel()):
            raise InputError(
                f"The checkpoint's {key} of {name}, for {self.where}, is damaged. Use an earlier checkpoint."
            )
        if value.ndim and value.numel() == parameter.numel():
            return torch.empty_like(parameter).copy_(value.reshape(parameter.shape))
        return value.to(parameter.device if value.ndim else "cpu", copy=True)

    def _groups(self, shared: Cfg) -> list[dict[str, Any]]:
        """One group for each distinct set of options, since a group is stepped in one call."""
        groups: dict[str, dict[str, Any]] = {}
        for name, parameter in self.named.items():
            options = dict(shared)
            for pattern, own in self._rules:
                options |= own if own and pattern.match(name) else {}
            groups.setdefault(repr(options), {**options, "params": []})["params"].append(parameter)
        return list(groups.values())

    def _build(self, factory: Any, options: Cfg, scheduled: bool) -> Any:
        groups = self._groups(options)
        # A torch scheduler accepts only torch's own optimizers.
        if not scheduled and FusedAdam.covers(self.kind, groups):
            return FusedAdam(self.kind, groups)
        on_gpu = next(iter(self.named.values())).is_cuda
        fuse = on_gpu and self.kind in ("Adam", "AdamW") and not {"fused", "foreach"} & options.keys()
        return factory(groups, **options, **({"fused": True} if fuse else {}))


class _Scheduler:
    """A torch scheduler whose whole state is a count, so that a checkpoint holds plain data."""

    def __init__(self, optimizer: torch.optim.Optimizer, cfg: Cfg, key: str) -> None:
        kind, factory, options = _look_up(cfg, lr_scheduler, lr_scheduler.LRScheduler, key)
        try:
            self._inner = factory(optimizer, **check_arguments(factory, options, key, ["optimizer"]))
        except (ValueError, TypeError, KeyError) as error:
            raise invalid(key, f"is not accepted by {kind}: {error}.") from None
        self.steps = 0

    def advance_to(self, steps: int) -> None:
        with warnings.catch_warnings():
            # ManiSkill2-Learn steps the scheduler before the optimizer, which torch remarks on.
            warnings.filterwarnings("ignore", message=".*lr_scheduler.step")
            while self.steps < steps:
                self._inner.step()
                self.steps += 1


def _look_up(cfg: Cfg, module: Any, base: type, key: str) -> tuple[str, Any, dict[str, Any]]:
    known = {
        name: entry
        for name, entry in vars(module).items()
        if isinstance(entry, type) and issubclass(entry, base) and name[0] != "_" and name not in _UNUSABLE
    }
    options = dict(cfg)
    kind = options.pop("type", None)
    if not isinstance(kind, str) or kind not in known:
        raise invalid(
            f"{key}.type", f"is {kind!r}, but must name one in {module.__name__}. {suggest(kind, known)}"
        )
    return kind, known[kind], options


def _checked(factory: Any, options: Cfg, key: str) -> dict[str, Any]:
    """torch's own annotations admit tensors for these, and so any value at all."""
    checked = check_arguments(factory, options, key, ["params"])
    for name in checked.keys() & _NUMBERS.keys():
        checked[name] = check_value(checked[name], _NUMBERS[name], key_path(f"{key}.{name}"))
    return checked


def _read_rules(cfg: Any, network: nn.Module, factory: Any, key: str) -> list[tuple[re.Pattern, Cfg | None]]:
    rules: list[tuple[re.Pattern, Cfg | None]] = []
    for text, options in check_value(cfg, dict, key_path(key)).items():
        try:
            pattern = re.compile(text)
        except (re.error, TypeError) as error:
            raise invalid(key, f"has the key {text!r}, which is not a regular expression: {error}.") from None
        if not any(pattern.match(name) for name, _ in network.named_parameters()):
            logger.warning("%s: %r matches no tensor, and has no effect.", key_path(key), text)
        checked = None if options is None else _checked(factory, options, f"{key}.{text}")
        rules.append((pattern, checked))
    return rules
