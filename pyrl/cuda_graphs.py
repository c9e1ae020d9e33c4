"""Replays a function's kernels as one CUDA graph, which spares the Python that launches them one by one.

A graph repeats whatever the function did when it was captured. So it is compared with the function then,
and again every so often, and the function runs eagerly from the moment that they differ.
"""

import gc
import logging
import os
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

# The first calls compile kernels and create an optimizer's state, and some shapes never come again.
_EAGER_CALLS = 2
_CALLS_BETWEEN_CHECKS = 500
_MOST_GRAPHS, _MOST_SIGNATURES = 32, 128
# As a share of what a call changes. Kernels that add with atomics do not repeat exactly.
_TOLERANCE = 0.01


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any

    def replay(self, inputs: list[Tensor]) -> Any:
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given)
        self.graph.replay()
        return _map(Tensor.clone, self.outputs)


class Graphed:
    """Calls `function`, whose arguments and results are tensors, constants, and containers of those.

    Each set of shapes and constants gets a graph of its own. `state` lists all that the function changes in
    place. On the CPU, or with PYRL_CUDA_GRAPHS=0, it is simply called.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        device: torch.device,
        state: Callable[[], Iterable[Tensor]] = tuple,
    ) -> None:
        self._function, self._name, self._device, self._state = function, name, device, state
        self.is_on = device.type == "cuda" and os.environ.get("PYRL_CUDA_GRAPHS") != "0"
        self.graphs: dict[Hashable, _Graph] = {}
        self._calls: Counter[Hashable] = Counter()

    def __call__(self, *arguments: Any) -> Any:
        if not self.is_on:
            return self._function(*arguments)
        inputs: list[Tensor] = []
        key = _signature(arguments, inputs)
        try:
            self._calls[key] += 1
        except TypeError as error:
            return self._give_up(
                f"an argument is neither a tensor nor a constant ({error})", self._function(*arguments)
            )
        graph, calls = self.graphs.get(key), self._calls[key]
        if graph is not None and calls % _CALLS_BETWEEN_CHECKS:
            return graph.replay(inputs)
        if len(self._calls) > _MOST_SIGNATURES:
            # Counting on would keep every closure alive, with the tensors that it holds.
            cause = "its arguments keep changing, as when each call gets a new lambda in place of a method"
            return self._give_up(cause, self._function(*arguments))
        if graph is None and (calls <= _EAGER_CALLS or len(self.graphs) >= _MOST_GRAPHS):
            return self._function(*arguments)
        return self._call_and_check(arguments, inputs, key)

    def _call_and_check(self, arguments: Any, inputs: list[Tensor], key: Hashable) -> Any:
        """Whatever becomes of the graph, the result, the state and the random stream are the eager call's."""
        before = self._save()
        with _noting_syncs() as syncs:
            result = self._function(*arguments)
        after = self._save()
        try:
            if syncs:
                return self._give_up("it waits for the GPU, as .item() does", result)
            self._restore(before)
            if key not in self.graphs:
                self.graphs[key] = self._capture(arguments)
            replayed = _tensors(self.graphs[key].replay(inputs))
            wanted = _tensors(result)
            starts = [*map(torch.zeros_like, wanted), *before[0]]
            if not _agree([*replayed, *self._state()], [*wanted, *after[0]], starts):
                return self._give_up("its graph gives other results, as with NumPy's random numbers", result)
            return result
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            return self._give_up(f"it cannot be captured ({type(error).__name__}: {cause})", result)
        finally:
            self._restore(after)

    def _capture(self, arguments: Any) -> _Graph:
        own = _map(Tensor.clone, arguments)
        if not all(tensor.is_cuda for tensor in _tensors(own)):
            raise ValueError("an input is on the CPU")
        graph = torch.cuda.CUDAGraph()
        # Graphs of one function never run at once, so they can share their scratch memory.
        pool = next((other.graph.pool() for other in self.graphs.values()), None)
        try:
            with _capturing(graph, pool, self._device):
                outputs = self._function(*own)
        except Exception:
            # A capture that broke off leaves the random generator capturing, and a whole one ends that.
            with suppress(Exception), _capturing(torch.cuda.CUDAGraph(), None, self._device):
                torch.zeros(1, device=self._device)
            raise
        return _Graph(graph, _tensors(own), outputs)

    def _give_up(self, cause: str, result: Any) -> Any:
        logger.warning("%s runs without a CUDA graph, and so more slowly: %s.", self._name, cause)
        self.is_on, self.graphs, self._calls = False, {}, Counter()
        return result

    def _save(self) -> tuple[list[Tensor], Tensor]:
        return [tensor.detach().clone() for tensor in self._state()], torch.cuda.get_rng_state(self._device)

    def _restore(self, saved: tuple[list[Tensor], Tensor]) -> None:
        for tensor, values in zip(self._state(), saved[0], strict=True):
            tensor.detach().copy_(values)
        torch.cuda.set_rng_state(saved[1], self._device)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> Iterator[None]:
    """Not torch.cuda.graph, which empties the allocator's cache, and stays on its stream after an error."""
    torch.cuda.synchronize(device)
    collects = gc.isenabled()
    # Freeing an old graph in the middle would break the capture.
    gc.disable()
    try:
        with torch.cuda.stream(_capture_stream(device)):
            # Other threads go on fetching batches.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                yield
            finally:
                graph.capture_end()
    finally:
        if collects:
            gc.enable()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _noting_syncs() -> Iterator[list[warnings.WarningMessage]]:
    syncs: list[warnings.WarningMessage] = []
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield syncs
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    syncs += [entry for entry in caught if "called a synchronizing" in str(entry.message)]


@torch.no_grad()
def _agree(found: list[Tensor], wanted: list[Tensor], starts: list[Tensor]) -> bool:
    def distance(first: Tensor, second: Tensor) -> Tensor:
        return (first.double() - second.double()).nan_to_num(0, 0, 0).norm()

    checks = [
        (distance(ours, theirs) <= _TOLERANCE * distance(theirs, start))
        & (ours.isfinite() == theirs.isfinite()).all()
        for ours, theirs, start in zip(found, wanted, starts, strict=True)
    ]
    return not checks or bool(torch.stack(checks).all())


def _signature(value: Any, tensors: list[Tensor]) -> Hashable:
    """All about `value` but the numbers in its tensors, which are appended to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.dtype
    if isinstance(value, (list, tuple)):
        return tuple(_signature(item, tensors) for item in value)
    if isinstance(value, dict):
        return tuple((name, _signature(item, tensors)) for name, item in value.items())
    return _signature(vars(value), tensors) if is_dataclass(value) else value


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _signature(value, found)
    return found


def _map(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        return getattr(value, "_make", type(value))(_map(function, item) for item in value)
    if isinstance(value, dict):
        return {name: _map(function, item) for name, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return type(value)(*(_map(function, getattr(value, entry.name)) for entry in fields(value)))
    return value
