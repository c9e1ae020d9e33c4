"""Runs several ranks on this machine, and stops them all when one of them stops."""

import logging
import os
import pickle
import signal
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch.distributed as dist

from pyrl.config.imports import CustomImports
from pyrl.config.load import custom_imports
from pyrl.distributed import Group, LostRankError
from pyrl.engine.job import Job, RunResult
from pyrl.errors import PyrlError, RunError, Stopped
from pyrl.launch.rank import do_job, joined
from pyrl.launch.seating import keep_to_own_cores
from pyrl.launch.signals import StopGuard
from pyrl.logs import RunLog, logging_to_console
from pyrl.processes import Child, describe_exit, memory_file
from pyrl.sim.imports import import_user_modules

_SECONDS_TO_SAVE = 18.0

_Outcome = RunResult | PyrlError | Stopped


@dataclass(frozen=True)
class _Orders:
    # Pickled apart, since it may hold classes that only the user's imports define.
    job: bytes
    imports: CustomImports
    # Files in memory, through which the ranks meet: one for the process group, one for the heartbeat.
    store_fds: tuple[int, ...]
    log_path: Path
    console_level: int
    already_said: set[str]
    debug: bool


def run_local_ranks(job: Job, log: RunLog, log_path: Path, debug: bool) -> RunResult:
    children: list[Child] = []
    outcomes: dict[int, _Outcome] = {}
    # Unlike a port or a named file, these cannot collide with another run's, nor outlive a kill.
    stores = memory_file("pyrl-store"), memory_file("pyrl-beats")
    imports = custom_imports(job.recipe.cfg)
    orders = _Orders(pickle.dumps(job), imports, stores, log_path, log.console_level, log.said, debug)
    environment = {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo")}
    try:
        for rank in range(job.plan.world_size):
            children.append(Child(_rank_main, (rank,), environment, stores))
        for child in children:
            child.send(orders)
        while len(outcomes) < len(children) and all(isinstance(o, RunResult) for o in outcomes.values()):
            _collect_outcomes(children, outcomes)
    finally:
        first = list(outcomes.values())
        _stop(children, outcomes)
        for descriptor in stores:
            os.close(descriptor)
    # Losing contact, and the stop that was sent from here, only follow from the real cause.
    causes = [o for o in outcomes.values() if isinstance(o, PyrlError) and not isinstance(o, LostRankError)]
    if failures := causes + [o for o in first if not isinstance(o, RunResult)]:
        raise failures[0]
    result = outcomes[0]
    assert isinstance(result, RunResult)
    return result


def _collect_outcomes(children: list[Child], outcomes: dict[int, _Outcome]) -> None:
    running = {child.channel: rank for rank, child in enumerate(children) if rank not in outcomes}
    for channel in wait(list(running), timeout=1.0):
        assert isinstance(channel, Connection)
        rank = running[channel]
        try:
            outcomes[rank] = channel.recv()
        except (EOFError, OSError):
            code = children[rank].end(patience=1.0)
            ending = f"Rank {rank} {describe_exit(code)}. --auto-resume continues the run."
            outcomes[rank] = Stopped(signal.SIGTERM) if code == -signal.SIGTERM else RunError(ending)


def _stop(children: list[Child], outcomes: dict[int, _Outcome]) -> None:
    for rank, child in enumerate(children):
        if rank not in outcomes:
            child.signal(signal.SIGTERM)
    deadline = time.monotonic() + _SECONDS_TO_SAVE
    while len(outcomes) < len(children) and time.monotonic() < deadline:
        _collect_outcomes(children, outcomes)
    for child in children:
        child.end()


def _rank_main(channel: Connection, rank: int) -> None:
    orders: _Orders = channel.recv()
    outcome: Any
    try:
        with logging_to_console(orders.console_level, rank) as log, StopGuard() as guard:
            log.skip(orders.already_said)
            log.write_to(orders.log_path)
            import_user_modules(orders.imports)
            job: Job = pickle.loads(orders.job)
            group = Group(rank, job.plan.world_size)
            keep_to_own_cores(rank, group.size)
            store, beats = (dist.FileStore(f"/proc/self/fd/{fd}", -1) for fd in orders.store_fds)
            with joined(store, beats, group, job.plan.ranks[rank].device != "cpu", guard):
                outcome = do_job(job, group, guard, orders.debug)
    except (PyrlError, Stopped) as error:
        if orders.debug:
            traceback.print_exc()
        outcome = error
    except Exception:
        outcome = RunError(f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}")
    logging.shutdown()
    channel.send(outcome)
    # Without tearing down the process group, which can block on a dead peer.
    os._exit(0)
