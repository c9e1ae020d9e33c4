"""The cores that this job may really use, which on a cluster are far fewer than the machine has."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pyrl.engine.plan import split


def usable_cores(environment: Mapping[str, str] = os.environ, root: Path = Path("/")) -> int:
    """The tightest of the affinity mask, the cgroup's CPU quota and SLURM's allocation."""
    limits = [len(os.sched_getaffinity(0)), *_cgroup_quotas(root)]
    allocation = environment.get("SLURM_CPUS_PER_TASK") or environment.get("SLURM_CPUS_ON_NODE", "")
    if allocation.isdecimal():
        limits.append(int(allocation))
    return max(1, min(limits))


def cpu_shares(gpu_nodes: Sequence[int], root: Path = Path("/")) -> list[list[int]]:
    """The CPUs of each rank, given its GPU's NUMA node: whole cores, and that node's as far as they reach."""

    def position(cpu: int) -> tuple[int, int, int]:
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = next((int(link.name[4:]) for link in folder.glob("node[0-9]*")), 0)
        # Hyperthreads of one core are usually numbered far apart, as in "3,67".
        first_sibling = _read(folder / "topology/thread_siblings_list").replace("-", ",").partition(",")[0]
        return node, int(first_sibling or cpu), cpu

    cpus = sorted(os.sched_getaffinity(0), key=position)
    shares = [cpus] * len(gpu_nodes)
    if len(gpu_nodes) <= len(cpus):
        sizes = split(len(cpus), len(gpu_nodes))
        for rank in sorted(range(len(gpu_nodes)), key=gpu_nodes.__getitem__):
            shares[rank], cpus = cpus[: sizes[rank]], cpus[sizes[rank] :]
    return shares


def _cgroup_quotas(root: Path) -> Iterator[int]:
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A quota on any ancestor binds too; in a container, only the top folder may exist.
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = mount / controllers / level
            version_1 = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
            quota, period = _read(folder / "cpu.max").split() or version_1
            if quota.isdecimal() and period.isdecimal():
                yield math.ceil(int(quota) / int(period))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
