"""Runs numbered pieces of work in child processes."""

import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from pyrl.errors import PyrlError, RunError
from pyrl.utils.processes import Child

T = TypeVar("T")

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def in_processes(
    work: Callable[[int], T], numbers: Sequence[int], num_procs: int
) -> Generator[T, None, None]:
    """`map(work, numbers)`, in order. One process is this one. Close the generator to end the others."""
    if (num_procs := min(num_procs, len(numbers))) <= 1:
        yield from map(work, numbers)
        return
    with ExitStack() as stack:
        children: dict[Any, Child] = {}
        for _ in range(num_procs):
            child = Child(_serve, (), _ONE_THREAD)
            stack.callback(child.end)
            children[child.channel] = child
        waiting, results = list(reversed(numbers)), {}
        given = dict.fromkeys(children, 0)
        for child in children.values():
            child.send(work)
        for number in numbers:
            while number not in results:
                for channel, child in children.items():
                    # A second one keeps the child busy while the caller is. The last go to whoever is free.
                    while waiting and given[channel] < 1 + (len(waiting) > num_procs):
                        child.send(waiting.pop())
                        given[channel] += 1
                for channel in wait(list(children)):
                    try:
                        done, result = children[channel].channel.recv()
                    except (EOFError, ConnectionError):
                        raise RunError(
                            f"A worker process {children[channel].cause_of_death()}. Run the command again "
                            "to carry on, perhaps with a lower --num-procs."
                        ) from None
                    given[channel] -= 1
                    results[done] = result
            # Raised in its turn, so that the message is the same for any number of processes.
            if isinstance(result := results.pop(number), PyrlError):
                raise result
            yield result


def _serve(channel: Connection) -> None:
    work = channel.recv()
    while True:
        number = channel.recv()
        try:
            result = work(number)
        except PyrlError as error:
            result = error
        except Exception:
            result = RunError(f"A worker process failed:\n{traceback.format_exc()}")
        channel.send((number, result))
