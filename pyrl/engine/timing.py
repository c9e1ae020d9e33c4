"""Where a rank's wall time goes, and how busy its hardware is."""

import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil
import pynvml
import torch

from pyrl.distributed import Group
from pyrl.engine.metrics import PHASES, Row, mean_metrics
from pyrl.engine.plan import RankPlan
from pyrl.sim.vec.base import VecEnv

_SECONDS_BETWEEN_GPU_SAMPLES = 0.25


class Timer:
    """Every second counts towards exactly one of `PHASES`."""

    def __init__(self, rank: RankPlan, group: Group, demo_wait: Callable[[], float]) -> None:
        self._group, self._device, self._demo_wait = group, torch.device(rank.device), demo_wait
        self._load = LoadMeter(rank.cores, rank.gpu)
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._measured_at = time.perf_counter()

    def restart(self) -> None:
        self._measured_at = time.perf_counter()

    def measure(self, steps: int) -> Row:
        """The times and the load since the last call, over all ranks, in which `steps` were taken."""
        own = {f"time/{phase}": seconds for phase, seconds in self._seconds.items()} | self._load.read()
        self._seconds = dict.fromkeys(PHASES, 0.0)
        shares, now = self._group.gather(own), time.perf_counter()
        means, seconds, self._measured_at = mean_metrics(shares), now - self._measured_at, now
        return {
            "steps_per_second": steps / max(seconds - means["time/evaluation"], 1e-9),
            "time/iteration": seconds,
            **means,
            **{key: sum(share[key] for share in shares) for key in ("load/memory_mb", "load/open_files")},
        }

    def close(self) -> None:
        self._load.close()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._seconds[name] += time.perf_counter() - started

    @contextmanager
    def collecting(self, vec_env: VecEnv) -> Iterator[None]:
        """Waiting is put down to physics and camera as far as the average simulator was at work."""
        before = vec_env.seconds()
        with self.phase("acting"):
            yield
        waited, physics, camera = (now - then for now, then in zip(vec_env.seconds(), before, strict=True))
        # Work that was done while this process was acting cost no wall time.
        visible = min(1.0, waited / (physics + camera)) if physics + camera > 0 else 0.0
        idle = max(0.0, waited - visible * (physics + camera))
        self._move("acting", physics=visible * physics, camera=visible * camera, slowest_simulator=idle)

    @contextmanager
    def learning(self) -> Iterator[None]:
        demo_wait, collectives = self._demo_wait(), self._group.seconds
        with self.phase("update"):
            yield
        self._move(
            "update", demo_wait=self._demo_wait() - demo_wait, all_reduce=self._group.seconds - collectives
        )

    def _move(self, source: str, **parts: float) -> None:
        for phase, seconds in parts.items():
            self._seconds[source] -= seconds
            self._seconds[phase] += seconds


class LoadMeter:
    """How busy a rank's cores and GPU are, and how much memory it holds with its simulators."""

    def __init__(self, cores: float, gpu: str | None) -> None:
        self._cores = cores
        self._process = psutil.Process()
        self._gpu_samples: list[tuple[float, float]] = []
        self._closed = threading.Event()
        if gpu is not None:
            threading.Thread(target=self._sample_gpu, args=(gpu,), daemon=True).start()
        self._cpus = os.sched_getaffinity(0)
        self._cpu_seconds, self._idle_seconds = self._usage()[0], self._idle()
        self._read_at = time.perf_counter()

    def read(self) -> dict[str, float]:
        """Utilisation in percent since the last reading."""
        (cpu_seconds, memory, files), idle_seconds, now = self._usage(), self._idle(), time.perf_counter()
        core_seconds = (now - self._read_at) * self._cores
        busy = max(0.0, cpu_seconds - self._cpu_seconds) / core_seconds
        # What the rank neither used nor could have used.
        taken = max(0.0, 1 - busy - (idle_seconds - self._idle_seconds) / core_seconds)
        self._cpu_seconds, self._idle_seconds, self._read_at = cpu_seconds, idle_seconds, now
        load = {"load/cpu_percent": 100 * busy, "load/cpu_others_percent": 100 * taken}
        load |= {"load/memory_mb": memory / 1e6, "load/open_files": files}
        samples, self._gpu_samples = self._gpu_samples, []
        if samples:
            load["load/gpu_percent"] = statistics.fmean(percent for percent, _ in samples)
            load["load/gpu_memory_mb"] = max(used for _, used in samples) / 1e6
        return load

    def close(self) -> None:
        self._closed.set()

    def _idle(self) -> float:
        times = psutil.cpu_times(percpu=True)
        # A container may number its CPUs afresh.
        own = [times[cpu] for cpu in self._cpus] if max(self._cpus) < len(times) else times
        return sum(cpu.idle + cpu.iowait for cpu in own)

    def _usage(self) -> tuple[float, int, int]:
        seconds, memory, files = 0.0, 0, 0
        for process in (self._process, *self._process.children()):
            with suppress(psutil.Error):
                # The first four count the process and the children that it has seen end.
                seconds += sum(process.cpu_times()[:4])
                memory += process.memory_info().rss
                files += process.num_fds()
        return seconds, memory, files

    def _sample_gpu(self, uuid: str) -> None:
        # NVML reports only the last fraction of a second, which at the end of an update is always busy.
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            while not self._closed.wait(_SECONDS_BETWEEN_GPU_SAMPLES):
                percent = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
                self._gpu_samples.append((percent, pynvml.nvmlDeviceGetMemoryInfo(handle).used))


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Hands a rank's cores to the learner while its simulators wait, and takes them back after."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
