"""Adam and AdamW as a direct call of torch's fused kernel.

torch.optim gives the same numbers, but imports torch's compiler on first use, which takes seconds,
and on a small network spends longer in Python than in the kernel.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_DEFAULT_WEIGHT_DECAY = {"Adam": 0.0, "AdamW": 0.01}
_DEFAULTS: dict[str, Any] = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}


class FusedAdam:
    """Has the `param_groups`, `state` and `step` of a torch optimizer."""

    def __init__(self, kind: str, groups: list[dict[str, Any]]) -> None:
        self._kernel = torch._fused_adam_ if kind == "Adam" else torch._fused_adamw_
        defaults: dict[str, Any] = _DEFAULTS | {"weight_decay": _DEFAULT_WEIGHT_DECAY[kind]}
        self.param_groups = [defaults | group for group in groups]
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        for group in self.param_groups:
            if not (group["eps"] > 0 and max(group["betas"]) < 1):
                raise ValueError("eps must be above 0, and betas below 1")

    @staticmethod
    def covers(kind: str, groups: list[dict[str, Any]]) -> bool:
        plain = all(group.keys() <= {"params", "weight_decay", *_DEFAULTS} for group in groups)
        # The kernel for the CPU came with torch 2.4.
        return kind in _DEFAULT_WEIGHT_DECAY and plain and torch.__version__ >= "2.4"

    def send_rates(self) -> None:
        """A CUDA graph would keep a learning rate that is a number, so `skip` steps read it from a tensor."""
        for group in self.param_groups:
            if "sent_lr" not in group:
                group["lr_tensor"] = torch.zeros((), dtype=torch.float32, device=group["params"][0].device)
            if group.get("sent_lr") != group["lr"]:
                group["lr_tensor"].fill_(group["lr"])
                group["sent_lr"] = group["lr"]

    @torch.no_grad()
    def step(self, skip: Tensor | None = None) -> None:
        """Where `skip`, a float32 on the parameters' device, is 1, nothing changes."""
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                self._step(parameters, group, skip)

    def _step(self, parameters: list[Any], group: dict[str, Any], skip: Tensor | None) -> None:
        states = [self.state[parameter] or self._start(parameter) for parameter in parameters]
        steps = [state["step"] for state in states]
        if skip is None:
            torch._foreach_add_(steps, 1)
        else:
            torch._foreach_add_(steps, [1 - skip] * len(steps))
        self._kernel(
            parameters,
            [parameter.grad for parameter in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            steps,
            lr=group["lr" if skip is None else "lr_tensor"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
            found_inf=skip,
        )

    def _start(self, parameter: Tensor) -> dict[str, Any]:
        self.state[parameter] = {
            "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
        return self.state[parameter]
