"""Writes a policy as a file that runs without pyrl: ONNX, or a torch.export program."""

import copy
import importlib.util
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from string import digits
from typing import Any

import torch
from torch import Tensor, nn

from pyrl.errors import InputError, RunError
from pyrl.networks.inputs import TensorObs
from pyrl.networks.pointnet.model import PointLayers
from pyrl.policies.base import Policy, State
from pyrl.policies.raw_inputs import FIRST_VIEW, RawInputs
from pyrl.policies.user_obs import per_point_keys
from pyrl.spaces import ArraySpec, EnvSpec
from pyrl.utils.files import atomic_path

FORMATS = {".onnx": "onnx", ".pt2": "torch.export"}
OUTPUT = "actions"

# Tracing would take a size of 1 for a constant.
_EXAMPLE_SIZES = {"batch": 2, "points": 11, "height": 13, "width": 17}


class _Step(nn.Module):
    """A file keeps nothing between calls, so a policy's state goes in and comes out as its `memory`."""

    def __init__(self, policy: Policy, preprocess: RawInputs | None) -> None:
        super().__init__()
        self.policy, self.preprocess = policy, preprocess
        self.remembers = preprocess is not None and FIRST_VIEW in preprocess.initial_state(1)

    def forward(self, obs: TensorObs, memory: State | None = None) -> Tensor | tuple[Tensor, State]:
        state, seen = dict(memory or {}), {}
        if self.preprocess is not None:
            obs, seen = self.preprocess(obs, {FIRST_VIEW: state.pop(FIRST_VIEW)} if self.remembers else {})
        if memory is None:
            return self.policy(obs)
        actions, following = self.policy.step(obs, state, True)
        following = following | seen
        # In the order of the inputs, and as tensors of their own, since ONNX gives each value one name.
        return actions.clone(), {name: following[name].clone() for name in memory}


def export_policy(policy: Policy, spec: EnvSpec, path: Path, raw: RawInputs | None = None) -> Path:
    """Write the deterministic policy to `path`. Returns the JSON description that is written beside it.

    With `raw`, the file takes raw observations, and preprocesses them itself.
    """
    check_export_path(path)
    if raw is not None:
        raw.check({key: _example(entry) for key, entry in raw.inputs.items()})
    inputs = _describe_inputs(policy.inputs) if raw is None else raw.inputs
    state = policy.initial_state(1) | ({} if raw is None else raw.initial_state(1))
    described = _describe(inputs, _describe_memory(state), spec, path) | {"raw": raw is not None}
    with atomic_path(description_path(path)) as description, atomic_path(path) as partial:
        description.write_text(json.dumps(described, indent=2) + "\n", encoding="utf-8")
        with _explain_failure(path), _quiet_exporters():
            _write(_Step(_traceable_copy(policy), raw), described, partial)
    return description_path(path)


def description_path(path: Path) -> Path:
    return Path(f"{path}.json")


def check_export_path(path: Path) -> None:
    """Refuse a target that cannot be written, before any checkpoint is loaded."""
    if path.suffix not in FORMATS:
        raise InputError(f"Cannot tell which format {path} should have. End its name with .onnx or .pt2.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to export to.")
    if path.suffix == ".onnx" and not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise InputError(f"Writing {path} needs ONNX. Run `pip install onnx onnxscript`, or export to .pt2.")
    if path.suffix == ".onnx" and torch.__version__ < "2.6":
        raise InputError(
            f"Writing {path} needs torch 2.6 or later, but this is {torch.__version__}. Upgrade it."
        )


def _traceable_copy(policy: Policy) -> Policy:
    """The tuned PointNet loops over chunks, which a graph of free sizes cannot hold."""
    policy = copy.deepcopy(policy).cpu().eval().requires_grad_(False)
    for module in policy.modules():
        if isinstance(module, PointLayers):
            module.tuned = False
    return policy


def _write(step: nn.Module, described: dict[str, Any], path: Path) -> None:
    inputs, memory = described["inputs"], described.get("memory", {})
    free = {size for entry in inputs.values() for size in entry["shape"] if isinstance(size, str)}
    axes = {name: torch.export.Dim(name) for name in free}
    arguments = [entries for entries in (inputs, memory) if entries]
    example = tuple({key: _example(entry) for key, entry in entries.items()} for entries in arguments)
    free_axes = tuple(
        {
            key: {axis: axes[size] for axis, size in enumerate(entry["shape"]) if size in axes}
            for key, entry in entries.items()
        }
        for entries in arguments
    )
    program = torch.export.export(step, example, dynamic_shapes=free_axes, strict=False)
    if path.suffix == ".pt2":
        torch.export.save(program, path)
    else:
        torch.onnx.export(
            program,
            example,
            path,
            input_names=[*inputs, *(entry["input"] for entry in memory.values())],
            output_names=[OUTPUT, *(entry["output"] for entry in memory.values())],
            dynamic_shapes=free_axes,
            dynamo=True,
            external_data=False,
            verbose=False,
        )


def _example(entry: dict[str, Any]) -> Tensor:
    shape = [
        _EXAMPLE_SIZES[size.rstrip(digits)] if isinstance(size, str) else size for size in entry["shape"]
    ]
    return torch.zeros(shape, dtype=getattr(torch, entry["dtype"]))


def _describe_inputs(arrays: dict[str, ArraySpec]) -> dict[str, Any]:
    """The inputs in the shapes and units that `Policy.act` takes."""
    point_keys = per_point_keys(arrays)
    inputs: dict[str, Any] = {}
    for key, array in arrays.items():
        shape = ["batch", "points", *array.shape[1:]] if key in point_keys else ["batch", *array.shape]
        as_float = array.dtype.startswith("float") or (key == "rgb" and key in point_keys)
        inputs[key] = {"shape": shape, "dtype": "float32" if as_float else array.dtype}
    if "rgb" in inputs:
        inputs["rgb"]["range"] = [0, 255] if inputs["rgb"]["dtype"] == "uint8" else [0, 1]
    return inputs


def _describe_memory(state: State) -> dict[str, Any]:
    """An `initial` value is one env's. A single number stands for a whole array of it."""
    memory = {}
    for name, value in state.items():
        values = value[0].detach().cpu()
        memory[name] = {
            "input": f"memory.{name}",
            "output": f"next_memory.{name}",
            "shape": ["batch", *values.shape],
            "dtype": str(values.dtype).removeprefix("torch."),
            "initial": (distinct[0] if len(distinct := values.unique()) == 1 else values).tolist(),
        }
    return memory


def _describe(inputs: dict[str, Any], memory: dict[str, Any], spec: EnvSpec, path: Path) -> dict[str, Any]:
    output: dict[str, Any] = {
        "name": OUTPUT,
        "shape": ["batch", *spec.action.shape],
        "dtype": spec.action.dtype,
    }
    if spec.num_choices is None:
        # JSON has no infinity.
        for name, bounds in (("low", spec.action_low), ("high", spec.action_high)):
            output[name] = [float(bound) if abs(bound) < float("inf") else None for bound in bounds]
    else:
        output["num_choices"] = spec.num_choices
    described = {"format": FORMATS[path.suffix], "inputs": inputs, "output": output, "env": spec.identity}
    return described | ({"memory": memory} if memory else {})


@contextmanager
def _explain_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise RunError(
            f"Could not export {path}. A network must be traceable by torch.export, with no branch on a "
            f"tensor's values and no fixed batch size.\n{type(error).__name__}: {error!s:.1000}"
        ) from error


@contextmanager
def _quiet_exporters() -> Iterator[None]:
    """They report on torchvision, on their own deprecations and on every optimisation pass."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)
