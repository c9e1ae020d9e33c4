"""Runs several ranks on this machine, and stops them all when one of them stops."""

import logging
import os
import pickle
import signal
import time
import traceback
from contextlib import ExitStack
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
from pyrl.launch.heartbeat import CHECK_SECONDS, RankMonitor, check_ranks, pulse_file, showing_pulse
from pyrl.launch.rank import SECONDS_TO_START, do_job, joined, wait_for_all
from pyrl.launch.signals import StopGuard
from pyrl.sim.make import import_user_modules
from pyrl.utils.logs import RunLog, logging_to_console
from pyrl.utils.processes import Child, memory_file

_SECONDS_TO_SAVE = 18.0

_Outcome = RunResult | PyrlError | Stopped


@dataclass(frozen=True)
class _Orders:
    # Pickled apart, since it may hold classes that only the user's imports define.
    job: bytes
    imports: CustomImports
    # The file in memory through which the ranks meet.
    store_fd: int
    log_path: Path
    console_level: int
    already_said: set[str]
    debug: bool


def run_local_ranks(job: Job, cpus: list[list[int]], log: RunLog, log_path: Path, debug: bool) -> RunResult:
    children: list[Child] = []
    monitors: dict[int, RankMonitor] = {}
    outcomes: dict[int, _Outcome] = {}
    environment = {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo")}
    with ExitStack() as files:
        # Unlike a port or a named file, this cannot collide with another run's, nor outlive a kill.
        store = memory_file("pyrl-store")
        files.callback(os.close, store)
        imports = custom_imports(job.recipe.cfg)
        orders = _Orders(pickle.dumps(job), imports, store, log_path, log.console_level, log.said, debug)
        try:
            for rank in range(job.plan.world_size):
                pulse = files.enter_context(pulse_file())
                children.append(Child(_rank_main, (rank, cpus[rank], pulse), environment, (store, pulse)))
                monitors[rank] = RankMonitor(children[-1].pid, pulse)
                monitors[rank].pulse.set_timeout(SECONDS_TO_START)
            for child in children:
                child.send(orders)
            while len(outcomes) < len(children) and all(isinstance(o, RunResult) for o in outcomes.values()):
                if error := check_ranks({rank: m for rank, m in monitors.items() if rank not in outcomes}):
                    raise error
                _collect_outcomes(children, outcomes)
        finally:
            first = list(outcomes.values())
            _stop(children, outcomes)
    # Losing contact, and the stop that was sent from here, only follow from the real cause.
    causes = [o for o in outcomes.values() if isinstance(o, PyrlError) and not isinstance(o, LostRankError)]
    if failures := causes + [o for o in first if not isinstance(o, RunResult)]:
        raise failures[0]
    result = outcomes[0]
    assert isinstance(result, RunResult)
    return result


def _collect_outcomes(children: list[Child], outcomes: dict[int, _Outcome]) -> None:
    running = {child.channel: rank for rank, child in enumerate(children) if rank not in outcomes}
    for channel in wait(list(running), timeout=CHECK_SECONDS):
        assert isinstance(channel, Connection)
        rank = running[channel]
        try:
            outcomes[rank] = channel.recv()
        except (EOFError, OSError):
            ending = f"Rank {rank} {children[rank].cause_of_death()}. --auto-resume continues the run."
            is_stop = children[rank].end() == -signal.SIGTERM
            outcomes[rank] = Stopped(signal.SIGTERM) if is_stop else RunError(ending)


def _stop(children: list[Child], outcomes: dict[int, _Outcome]) -> None:
    for rank, child in enumerate(children):
        if rank not in outcomes:
            child.signal(signal.SIGTERM)
    deadline = time.monotonic() + _SECONDS_TO_SAVE
    while len(outcomes) < len(children) and time.monotonic() < deadline:
        _collect_outcomes(children, outcomes)
    for child in children:
        child.end()


def _rank_main(channel: Connection, rank: int, cpus: list[int], pulse: int) -> None:
    os.sched_setaffinity(0, cpus)
    orders: _Orders = channel.recv()
    outcome: Any
    try:
        with (
            logging_to_console(orders.console_level, rank) as log,
            StopGuard() as guard,
            showing_pulse(pulse),
        ):
            log.skip(orders.already_said)
            log.write_to(orders.log_path)
            import_user_modules(orders.imports)
            job: Job = pickle.loads(orders.job)
            group = Group(rank, job.plan.world_size)
            store = dist.FileStore(f"/proc/self/fd/{orders.store_fd}", -1)
            wait_for_all(store, group)
            with joined(store, group, job.plan.ranks[rank].device != "cpu"):
                outcome = do_job(job, group, guard, orders.debug)
    except (PyrlError, Stopped) as error:
        if orders.debug:
            traceback.print_exc()
        outcome = error
    except (Exception, SystemExit):
        outcome = RunError(f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}")
    logging.shutdown()
    channel.send(outcome)
    # Without tearing down the process group, which can block on a dead peer.
    os._exit(0)
