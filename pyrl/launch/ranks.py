"""Starts the ranks and joins them, and stops them all, with a checkpoint, when one of them stops."""

import logging
import os
import pickle
import signal
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from pyrl.config.imports import CustomImports
from pyrl.config.load import custom_imports
from pyrl.data.formats.reading import unchanged
from pyrl.distributed import Group, LostRankError
from pyrl.engine.evaluator import evaluate_checkpoint
from pyrl.engine.hooks.base import METHODS, Hook, RunInfo, RunResult
from pyrl.engine.job import Job
from pyrl.engine.trainer import Trainer
from pyrl.errors import PyrlError, RunError, Stopped, blaming_user_classes
from pyrl.launch import watchdog
from pyrl.launch.session import Session, local_rank
from pyrl.launch.signals import StopGuard
from pyrl.sim.make import import_user_modules
from pyrl.sim.vec.worker import logged_warnings
from pyrl.utils.logs import logging_to_console, muted
from pyrl.utils.processes import Child, memory_file
from pyrl.utils.pulse import pulse

logger = logging.getLogger(__name__)

# Another machine may be converting demonstrations for hours. The watchdog is what notices a fault.
_COLLECTIVE_TIMEOUT = timedelta(hours=24)
# To meet the other ranks; and to build a batched env, whose first use downloads a library.
_SECONDS_TO_START = 600
_POLL_SECONDS = 0.05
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
        session.cleanup.enter_context(watchdog.watching_self(session.guard.fail))
    return _do_job(
        job, session.torchrun or Group(), session.guard, session.options.debug, session.options.hooks
    )


def _do_job(job: Job, group: Group, guard: StopGuard, debug: bool, hooks: Sequence[Hook]) -> RunResult:
    device = torch.device(job.plan.ranks[group.rank].device)
    # A debugger may hold a rank for any time.
    pulse.set_timeout(None if debug else job.config.train.stall_timeout)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with blaming_user_classes(RunError), torch.autograd.set_detect_anomaly(debug):
        try:
            if job.test_name is not None:
                return job.result(job.start.progress.step, evaluate_checkpoint(job, group, device))
            return _train(job, group, device, guard, hooks)
        except torch.cuda.OutOfMemoryError as error:
            raise RunError(
                f"{device} ran out of memory. Set agent_cfg.micro_batch_size to accumulate the gradient over "
                f"smaller batches, with the same result. ({str(error).partition('. ')[2][:200]})"
            ) from error


def _train(
    job: Job, group: Group, device: torch.device, guard: StopGuard, hooks: Sequence[Hook]
) -> RunResult:
    with ExitStack() as cleanup:
        with pulse.allowing(_SECONDS_TO_START), unchanged(job.data.stamps):
            trainer = Trainer(job, group, device, cleanup, hooks)
        guard.rescue = trainer.checkpointer.rescue
        try:
            return trainer.run()
        except BaseException:
            guard.hold()
            try:
                trainer.checkpointer.rescue()
            except PyrlError as error:
                logger.warning("The last iteration could not be saved. %s", error)
            raise


@contextmanager
def _joined(store: dist.Store, group: Group, on_gpus: bool) -> Iterator[None]:
    # NCCL connects at the first collective on a GPU, by when `_do_job` has chosen that GPU.
    backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    dist.init_process_group(
        backend, store=store, rank=group.rank, world_size=group.size, timeout=_COLLECTIVE_TIMEOUT
    )
    yield
    group.gather(None)
    # Only after success: with a dead peer this can block.
    dist.destroy_process_group()


def _wait_for_all(store: dist.Store, group: Group) -> None:
    """Until the ranks have met there is no heartbeat, and joining would wait as long as a collective does."""
    store.set(f"here/{group.rank}", "")
    waited = 0.0
    while absent := [rank for rank in range(group.size) if not store.check([f"here/{rank}"])]:
        if waited > _SECONDS_TO_START:
            raise LostRankError(
                f"Rank {absent[0]} did not start within {_SECONDS_TO_START} s. See its own log."
            )
        time.sleep(_POLL_SECONDS)
        waited += _POLL_SECONDS


@contextmanager
def join_torchrun(device: str, guard: StopGuard) -> Iterator[Group]:
    shared, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart of its workers.
    attempt = f"pyrl/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    store, group = dist.PrefixStore(attempt, shared), Group(rank, size)
    _wait_for_all(store, group)
    with (
        watchdog.heartbeat(f"{attempt}/heartbeat", group, guard.fail),
        _joined(store, group, device != "cpu" and torch.cuda.is_available()),
    ):
        yield group


def _run_children(job: Job, session: Session) -> RunResult:
    log, cpus, hooks = session.log, session.cpus(), () if job.test_name else session.options.hooks
    children: list[Child] = []
    monitors: dict[int, watchdog.RankMonitor] = {}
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
                pulse_fd = files.enter_context(watchdog.pulse_file())
                children.append(
                    Child(_rank_main, (rank, cpus[rank], pulse_fd), environment, (store, pulse_fd))
                )
                monitors[rank] = watchdog.RankMonitor(children[-1].pid, pulse_fd)
                monitors[rank].pulse.set_timeout(_SECONDS_TO_START)
            for child in children:
                child.send(arguments)
            while len(outcomes) < len(children) and all(isinstance(o, RunResult) for o in outcomes.values()):
                running = {rank: monitor for rank, monitor in monitors.items() if rank not in outcomes}
                if error := watchdog.check_ranks(running):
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
    for channel in wait(list(running), timeout=watchdog.CHECK_SECONDS):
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


def _rank_main(channel: Connection, rank: int, cpus: list[int], pulse_fd: int) -> None:
    os.sched_setaffinity(0, cpus)
    arguments: _RankArguments = channel.recv()
    outcome: Any
    try:
        with (
            logging_to_console(arguments.console_level, rank) as log,
            StopGuard() as guard,
            watchdog.showing_pulse(pulse_fd),
        ):
            log.write_to(arguments.log_path)
            logged_warnings.update(arguments.logged_warnings)
            with muted():
                import_user_modules(arguments.imports)
            job: Job = pickle.loads(arguments.job)
            group = Group(rank, job.plan.world_size)
            store = dist.FileStore(f"/proc/self/fd/{arguments.store_fd}", -1)
            _wait_for_all(store, group)
            with _joined(store, group, job.plan.ranks[rank].device != "cpu"):
                hooks = [_remote_hook(channel, *named) for named in enumerate(arguments.hook_names)]
                outcome = _do_job(job, group, guard, arguments.debug, hooks)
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
