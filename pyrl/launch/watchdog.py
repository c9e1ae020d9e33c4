"""The watchdog: notices a rank that is stuck, frozen or unreachable, long before a collective would.

Several ranks are watched from outside, since a healthy one may hold the GIL for minutes: by their launcher,
or under torchrun each by a child. All time is counted in checks and not by the clock, so that suspending a
whole job raises no alarm.
"""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection

import psutil
import torch.distributed as dist

from pyrl.distributed import Group, LostRankError
from pyrl.errors import RunError
from pyrl.utils.background import background
from pyrl.utils.processes import STOP_SIGNALS, Child, handling, memory_file
from pyrl.utils.pulse import PULSE_BYTES, Pulse, pulse

CHECK_SECONDS = 1.0
_SILENT_CHECKS = 25
_CHECKS_TO_START = 120
# Longer than a StopGuard takes to end its process by force.
_SECONDS_BEFORE_KILL = 30
_BUSY_CPU_SECONDS = 0.05
_BUSY_DISK_BYTES = 1e6
_STACK_LINES = 12


@contextlib.contextmanager
def pulse_file() -> Iterator[int]:
    """A file in memory that holds a rank's pulse, and after that its stack, once it is asked for."""
    descriptor = memory_file("pyrl-pulse")
    try:
        os.write(descriptor, bytes(PULSE_BYTES))
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def showing_pulse(descriptor: int) -> Iterator[None]:
    pulse.use_file(descriptor)
    faulthandler.register(signal.SIGUSR2, descriptor, all_threads=False)
    try:
        yield
    finally:
        faulthandler.unregister(signal.SIGUSR2)
        pulse.use_file(-1)


class RankMonitor:
    """One rank as its watchdog sees it. `check` is called every CHECK_SECONDS."""

    def __init__(self, pid: int, descriptor: int) -> None:
        self.pulse = Pulse(descriptor)
        self._process, self._descriptor = psutil.Process(pid), descriptor
        self._beats = self._cpu_seconds = self._disk_bytes = self._stalled_seconds = 0.0
        self.stopped_checks = 0

    def check(self) -> bool:
        """Whether the rank is overdue. It may be waiting for a busy one, so a job is stuck once all are."""
        beats, self._beats = self._beats, self.pulse.beats
        if beats != self._beats:
            self._stalled_seconds = self.stopped_checks = 0
            return False
        with contextlib.suppress(psutil.Error):
            status, cpu_seconds, disk_bytes = self._process.status(), self._cpu_seconds, self._disk_bytes
            self.stopped_checks = self.stopped_checks + 1 if status == psutil.STATUS_STOPPED else 0
            family = (self._process, *self._process.children(recursive=True))
            self._cpu_seconds = sum(sum(member.cpu_times()[:4]) for member in family)
            # Using the CPU is no proof of health, since a deadlock on a GPU spins too. It earns double time.
            is_busy = (
                self._cpu_seconds - cpu_seconds > _BUSY_CPU_SECONDS or status == psutil.STATUS_DISK_SLEEP
            )
            self._stalled_seconds += CHECK_SECONDS / 2 if is_busy else CHECK_SECONDS
            # Reading demonstrations or saving a replay buffer is progress. Not every kernel counts it.
            if hasattr(self._process, "io_counters"):
                self._disk_bytes = sum(self._process.io_counters()[2:4])
            if self._disk_bytes - disk_bytes > _BUSY_DISK_BYTES:
                self._stalled_seconds = 0
        return self._stalled_seconds >= self.pulse.timeout

    def stack(self) -> str:
        with contextlib.suppress(psutil.Error):
            self._process.send_signal(signal.SIGUSR2)
        time.sleep(CHECK_SECONDS)
        text = os.pread(self._descriptor, 4000, PULSE_BYTES).decode(errors="replace")
        return "".join(f"\n{line}" for line in text.splitlines()[:_STACK_LINES])


def check_ranks(monitors: Mapping[int, RankMonitor]) -> RunError | None:
    """One check of ranks that are all on this machine."""
    overdue = [monitor.check() for monitor in monitors.values()]
    for rank, monitor in monitors.items():
        if monitor.stopped_checks >= _SILENT_CHECKS:
            return _lost(f"rank {rank}")
    if not (overdue and all(overdue)):
        return None
    return _stuck({rank: monitor.pulse.collectives for rank, monitor in monitors.items()}, monitors)


def _lost(who: str) -> LostRankError:
    return LostRankError(
        f"Lost contact with {who}: it froze, died or became unreachable {_SILENT_CHECKS} s ago. "
        "--auto-resume continues the run."
    )


def _stuck(collectives: Mapping[int, int], monitors: Mapping[int, RankMonitor]) -> RunError:
    """Ranks that merely wait have entered a collective that the stuck one has not."""
    behind = [rank for rank, count in collectives.items() if count == min(collectives.values())]
    who = f"Rank {behind[0]} is" if len(behind) == 1 else f"Ranks {', '.join(map(str, behind))} are"
    seconds = max(monitor.pulse.timeout for monitor in monitors.values())
    stack = next((monitors[rank].stack() for rank in behind if rank in monitors), "")
    return RunError(
        f"{who} stuck: the run has made no progress for over {seconds:g} s. --auto-resume continues it. "
        f"If one step really takes that long, raise train_cfg.stall_timeout.{stack}"
    )


@contextlib.contextmanager
def watching_self(on_alarm: Callable[[RunError], None]) -> Iterator[None]:
    """For a lone rank, which has no launcher above it."""
    done = threading.Event()

    def watch(monitor: RankMonitor) -> None:
        while not done.wait(CHECK_SECONDS):
            if error := check_ranks({0: monitor}):
                return on_alarm(error)

    with pulse_file() as file, showing_pulse(file), background(watch, RankMonitor(os.getpid(), file)):
        try:
            yield
        finally:
            done.set()


@contextlib.contextmanager
def heartbeat(prefix: str, group: Group, on_alarm: Callable[[RunError], None]) -> Iterator[None]:
    """For a rank under torchrun. Its child meets those of the others under `prefix` in torchrun's store."""

    def listen(child: Child) -> None:
        with contextlib.suppress(EOFError, OSError):
            on_alarm(child.channel.recv())

    with pulse_file() as file, showing_pulse(file), contextlib.ExitStack() as stack:
        child = Child(_heartbeat_main, (prefix, group.rank, group.size, file), {}, [file])
        stack.callback(child.end)
        # Until its first beat, the other ranks would give this one the time to start.
        try:
            if error := child.channel.recv():
                raise error
        except EOFError:
            raise RunError(f"The watchdog of rank {group.rank} {child.cause_of_death()}.") from None
        stack.enter_context(background(listen, child))
        stack.callback(child.signal, signal.SIGKILL)
        yield


@handling(STOP_SIGNALS, lambda *_: None)
def _heartbeat_main(channel: Connection, prefix: str, rank: int, size: int, descriptor: int) -> None:
    monitor, errors, heard = RankMonitor(os.getppid(), descriptor), [], threading.Event()

    def beat() -> None:
        # A store on a lost host raises or blocks. Both are silence.
        with contextlib.suppress(RuntimeError):
            store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)
            beats = dist.PrefixStore(prefix, store)
            beats.add(f"beat/{rank}", 1)
            channel.send(None)
            errors.append(_beat(beats, rank, size, monitor, heard))

    threading.Thread(target=beat, daemon=True).start()
    silent = 0
    while not errors and silent < _SILENT_CHECKS:
        time.sleep(CHECK_SECONDS)
        silent = 0 if heard.is_set() else silent + 1
        heard.clear()
    error = errors[0] if errors else _lost("the first host")
    channel.send(error)
    time.sleep(_SECONDS_BEFORE_KILL)
    print(f"Error: {error}", file=sys.stderr, flush=True)
    os.kill(os.getppid(), signal.SIGKILL)


def _beat(store: dist.Store, rank: int, size: int, monitor: RankMonitor, heard: threading.Event) -> RunError:
    """Each rank watches the next, and raises the alarm for all of them."""
    neighbour, last, unchanged, was_overdue = (rank + 1) % size, 0, 0, False
    while True:
        is_overdue = monitor.check()
        store.add(f"beat/{rank}", int(not monitor.stopped_checks))
        count = store.add(f"beat/{neighbour}", 0)
        last, unchanged = count, unchanged + 1 if count == last else 0
        if unchanged == (_SILENT_CHECKS if count else _CHECKS_TO_START):
            store.set("lost", str(neighbour))
        if store.check(["lost"]):
            return _lost(f"rank {int(store.get('lost'))}")
        store.set(f"collectives/{rank}", str(monitor.pulse.collectives))
        if store.add("overdue", is_overdue - was_overdue) == size:
            counts = {each: int(store.get(f"collectives/{each}")) for each in range(size)}
            return _stuck(counts, {rank: monitor})
        was_overdue = is_overdue
        heard.set()
        time.sleep(CHECK_SECONDS)
