"""The cores that this job may really use, which on a cluster are far fewer than the machine has."""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path


def usable_cores(environment: Mapping[str, str] = os.environ, root: Path = Path("/")) -> int:
    """The tightest of the affinity mask, the cgroup's CPU quota and SLURM's allocation."""
    limits = [len(os.sched_getaffinity(0)), *_cgroup_quotas(root)]
    allocation = environment.get("SLURM_CPUS_PER_TASK") or environment.get("SLURM_CPUS_ON_NODE", "")
    if allocation.isdecimal():
        limits.append(int(allocation))
    return max(1, min(limits))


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
