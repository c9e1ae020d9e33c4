"""Starts the ranks of this machine, and stops them all when one of them stops."""

import logging
import os
import pickle
import signal
import time
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from pyrl.config.imports import CustomImports
from pyrl.config.load import custom_imports
from pyrl.distributed import Group, LostRankError
from pyrl.engine.hooks.base import METHODS, Hook, RunInfo, RunResult
from pyrl.engine.job import Job
from pyrl.errors import PyrlError, RunError, Stopped, blaming_user_classes
from pyrl.launch.rank import SECONDS_TO_START, do_job, joined, wait_for_all
from pyrl.launch.session import Session, local_rank
from pyrl.launch.signals import StopGuard
from pyrl.launch.watchdog import (
    CHECK_SECONDS,
    RankMonitor,
    check_ranks,
    pulse_file,
    showing_pulse,
    watching_self,
)
from pyrl.sim.make import import_user_modules
from pyrl.sim.vec.worker import logged_warnings
from pyrl.utils.logs import logging_to_console, muted
from pyrl.utils.processes import Child, memory_file

logger = logging.getLogger(__name__)

_SECONDS_TO_SAVE = 18.0

_Outcome = RunResult | PyrlError | Stopped


@dataclass(frozen=True)
class _RankArguments:
    # Pickled apart, since it may hold classes that only the user's imports define.
    job: bytes
    imports: CustomImports
    # The class names of the hook objects that stay in the launcher.
    hook_names: list[str]
    # The file in memory through which the ranks meet.
    store_fd: int
    log_path: Path
    console_level: int
    debug: bool
    logged_warnings: set[str]


class _HookCall(NamedTuple):
    hook: int
    method: str
    arguments: tuple[Any, ...]


def run_ranks(job: Job, session: Session) -> RunResult:
    """A lone rank, or one that torchrun started, runs in this process. Several are its children."""
    logger.info("Seed %d. Results go to %s", job.start.progress.seed, job.folder.path)
    if job.plan.world_size > session.size:
        return _run_children(job, session)
    os.sched_setaffinity(0, session.cpus()[local_rank()])
    if session.torchrun is None:
        session.cleanup.enter_context(watching_self(session.guard.fail))
    return do_job(
        job, session.torchrun or Group(), session.guard, session.options.debug, session.options.hooks
    )


def _run_children(job: Job, session: Session) -> RunResult:
    log, cpus, hooks = session.log, session.cpus(), () if job.test_name else session.options.hooks
    children: list[Child] = []
    monitors: dict[int, RankMonitor] = {}
    outcomes: dict[int, _Outcome] = {}
    environment = {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo")}
    with ExitStack() as files:
        # Unlike a port or a named file, this cannot collide with another run's, nor outlive a kill.
        store = memory_file("pyrl-store")
        files.callback(os.close, store)
        for hook in hooks:
            files.enter_context(closing(hook))
        assert log.path is not None
        imports, names = custom_imports(job.config.written), [type(hook).__name__ for hook in hooks]
        arguments = _RankArguments(
            pickle.dumps(job),
            imports,
            names,
            store,
            log.path,
            log.console_level,
            session.options.debug,
            logged_warnings,
        )
        try:
            for rank in range(job.plan.world_size):
                pulse = files.enter_context(pulse_file())
                children.append(Child(_rank_main, (rank, cpus[rank], pulse), environment, (store, pulse)))
                monitors[rank] = RankMonitor(children[-1].pid, pulse)
                monitors[rank].pulse.set_timeout(SECONDS_TO_START)
            for child in children:
                child.send(arguments)
            while len(outcomes) < len(children) and all(isinstance(o, RunResult) for o in outcomes.values()):
                if error := check_ranks({rank: m for rank, m in monitors.items() if rank not in outcomes}):
                    raise error
                _serve(children, outcomes, hooks)
        finally:
            first = list(outcomes.values())
            _stop(children, outcomes, hooks)
    # Losing contact, and the stop that was sent from here, only follow from the real cause.
    causes = [o for o in outcomes.values() if isinstance(o, PyrlError) and not isinstance(o, LostRankError)]
    if failures := causes + [o for o in first if not isinstance(o, RunResult)]:
        raise failures[0]
    result = outcomes[0]
    assert isinstance(result, RunResult)
    return result


def _serve(children: list[Child], outcomes: dict[int, _Outcome], hooks: Sequence[Hook]) -> None:
    """Wait a moment for ranks to end, or to call a hook."""
    running = {child.channel: rank for rank, child in enumerate(children) if rank not in outcomes}
    for channel in wait(list(running), timeout=CHECK_SECONDS):
        assert isinstance(channel, Connection)
        rank = running[channel]
        try:
            message = channel.recv()
        except (EOFError, OSError):
            ending = f"Rank {rank} {children[rank].cause_of_death()}. --auto-resume continues the run."
            is_stop = children[rank].end() == -signal.SIGTERM
            message = Stopped(signal.SIGTERM) if is_stop else RunError(ending)
        if isinstance(message, _HookCall):
            _answer(channel, hooks[message.hook], message)
        else:
            outcomes[rank] = message


def _answer(channel: Connection, hook: Hook, call: _HookCall) -> None:
    """The arguments go back too, since a hook may add to the metrics."""
    try:
        with blaming_user_classes(RunError):
            answer = pickle.dumps((getattr(hook, call.method)(*call.arguments), call.arguments))
    except PyrlError as error:
        answer = pickle.dumps((error, ()))
    with suppress(OSError):
        channel.send_bytes(answer)


def _remote_hook(channel: Connection, index: int, name: str) -> Hook:
    """Stands in on rank 0 for a hook object of the launcher, whose caller expects that very object to run."""

    def call(method: str, *arguments: Any) -> Any:
        sent = tuple(
            replace(each, algorithm=None) if isinstance(each, RunInfo) else each for each in arguments
        )
        # Plain pickle, since the channel's own would put tensors into shared memory.
        channel.send_bytes(pickle.dumps(_HookCall(index, method, sent)))
        result, returned = channel.recv()
        if isinstance(result, PyrlError):
            raise result
        if method in ("after_episodes", "after_iteration"):
            arguments[-1].update(returned[-1])
        return result

    return type(
        name,
        (Hook,),
        {method: staticmethod(partial(call, method)) for method in METHODS if method != "close"},
    )()


def _stop(children: list[Child], outcomes: dict[int, _Outcome], hooks: Sequence[Hook]) -> None:
    for rank, child in enumerate(children):
        if rank not in outcomes:
            child.signal(signal.SIGTERM)
    deadline = time.monotonic() + _SECONDS_TO_SAVE
    while len(outcomes) < len(children) and time.monotonic() < deadline:
        _serve(children, outcomes, hooks)
    for child in children:
        child.end()


def _rank_main(channel: Connection, rank: int, cpus: list[int], pulse: int) -> None:
    os.sched_setaffinity(0, cpus)
    arguments: _RankArguments = channel.recv()
    outcome: Any
    try:
        with (
            logging_to_console(arguments.console_level, rank) as log,
            StopGuard() as guard,
            showing_pulse(pulse),
        ):
            log.write_to(arguments.log_path)
            logged_warnings.update(arguments.logged_warnings)
            with muted():
                import_user_modules(arguments.imports)
            job: Job = pickle.loads(arguments.job)
            group = Group(rank, job.plan.world_size)
            store = dist.FileStore(f"/proc/self/fd/{arguments.store_fd}", -1)
            wait_for_all(store, group)
            with joined(store, group, job.plan.ranks[rank].device != "cpu"):
                hooks = [_remote_hook(channel, *named) for named in enumerate(arguments.hook_names)]
                outcome = do_job(job, group, guard, arguments.debug, hooks)
    except (PyrlError, Stopped) as error:
        if arguments.debug:
            traceback.print_exc()
        outcome = error
    except (Exception, SystemExit):
        outcome = RunError(f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}")
    logging.shutdown()
    channel.send(outcome)
    # Without tearing down the process group, which can block on a dead peer.
    os._exit(0)
