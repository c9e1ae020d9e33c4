"""How busy a rank's cores and card are, and how much memory it holds with its simulators."""

import contextlib
import os
import statistics
import threading
import time

import psutil
import pynvml

_SECONDS_BETWEEN_GPU_SAMPLES = 0.25


class LoadMeter:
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
            with contextlib.suppress(psutil.Error):
                # The first four count the process and the children that it has seen end.
                seconds += sum(process.cpu_times()[:4])
                memory += process.memory_info().rss
                files += process.num_fds()
        return seconds, memory, files

    def _sample_gpu(self, uuid: str) -> None:
        # NVML reports only the last fraction of a second, which at the end of an update is always busy.
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            card = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            while not self._closed.wait(_SECONDS_BETWEEN_GPU_SAMPLES):
                percent = pynvml.nvmlDeviceGetUtilizationRates(card).gpu
                self._gpu_samples.append((percent, pynvml.nvmlDeviceGetMemoryInfo(card).used))
