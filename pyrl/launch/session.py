"""The process that a run was started in: its log, its signals, and its place among the ranks."""

import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from pyrl.engine.plan import RankPlan, split
from pyrl.errors import InputError, PyrlError, Stopped, blaming_user_classes
from pyrl.launch.cores import cpu_shares, usable_cores
from pyrl.launch.devices import Placement, local_placements
from pyrl.launch.options import RunOptions
from pyrl.launch.signals import StopGuard
from pyrl.sim.vec.setup import WorkerSetup
from pyrl.utils.logs import RunLog, logging_to_console, muted
from pyrl.utils.streams import forgiving_output

if TYPE_CHECKING:
    from pyrl.distributed import Group

T = TypeVar("T")

logger = logging.getLogger(__name__)

_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")


@dataclass
class Session:
    options: RunOptions
    log: RunLog
    guard: StopGuard
    # Unwinds when the run ends.
    cleanup: ExitStack
    # Set if torchrun or srun started this process, which is then one rank itself.
    torchrun: "Group | None" = None
    # The ranks on this machine.
    placements: list[Placement] = field(default_factory=list)

    @property
    def size(self) -> int:
        """How many processes like this one the run has."""
        return 1 if self.torchrun is None else self.torchrun.size

    def agree(self, work: Callable[[], T], leader_only: bool = False, repeats: bool = True) -> T:
        """One step of the launch. With `leader_only`, rank 0 takes it and all get the result.

        A step that `repeats` on every rank is logged by the first of each machine alone.
        """
        work = blaming_user_classes(InputError)(work)
        if self.torchrun is None:
            return work()
        with muted() if repeats and local_rank() and not leader_only else nullcontext():
            return self.torchrun.agree(work, leader_only=leader_only)

    def ranks(self, setup: WorkerSetup | None) -> list[RankPlan]:
        """What each rank of the whole run has to work with."""
        count, ranks = len(self.placements), []
        cores = [usable_cores()] * count if _has_own_cores() else split(usable_cores(), count)
        for placement, share in zip(self.placements, cores, strict=True):
            gpu = placement.gpu.token if placement.gpu else None
            sim_gpus = tuple(each.token for each in placement.sim_gpus)
            max_procs = setup.on_gpus(sim_gpus).max_procs() if setup else None
            ranks.append(
                RankPlan(
                    placement.device, cores=max(1, share), gpu=gpu, sim_gpus=sim_gpus, max_procs=max_procs
                )
            )
        return ranks if self.torchrun is None else self.torchrun.gather(ranks[local_rank()])

    def cpus(self) -> list[list[int]]:
        """Each local rank's affinity. Simulators inherit it, so ranks do not take one another's cores."""
        if _has_own_cores():
            return cpu_shares([0]) * len(self.placements)
        return cpu_shares([placement.gpu.numa_node if placement.gpu else 0 for placement in self.placements])


@contextmanager
def open_session(options: RunOptions) -> Iterator[Session]:
    # So that GPU ids mean what nvidia-smi shows.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    # OpenMP's threads spin for milliseconds between operations, which on shared cores starves the one that
    # they wait for. This is its own setting for too few cores, and must be made before torch loads.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    with (
        forgiving_output(),
        logging_to_console(rank=global_rank()) as log,
        StopGuard() as guard,
        ExitStack() as stack,
    ):
        session, local_ranks = Session(options, log, guard, stack), None
        try:
            if under_torchrun():
                from pyrl.launch.ranks import join_torchrun

                # Joined first, so that what is wrong on one machine stops all of them.
                session.torchrun = stack.enter_context(join_torchrun(options.device, guard))
                local_ranks = _count_local_ranks(session.torchrun)
            session.placements = session.agree(lambda: local_placements(options, local_ranks))
            yield session
        except (PyrlError, Stopped) as error:
            # The caller shows it; the run's own log should end with it too.
            logger.error("%s", error, extra={"console": False})
            raise


def under_torchrun() -> bool:
    return all(name in os.environ for name in _TORCHRUN_VARIABLES)


def global_rank() -> int:
    return int(os.environ["RANK"]) if under_torchrun() else 0


def local_rank() -> int:
    return int(os.environ["LOCAL_RANK"]) if under_torchrun() else 0


def _count_local_ranks(group: "Group") -> int:
    """Of the ranks that torchrun or srun started, those on this machine. Only torchrun says how many."""
    if not os.environ["LOCAL_RANK"].isdecimal():
        raise InputError(f"LOCAL_RANK is {os.environ['LOCAL_RANK']!r}. Set it to a number, counted from 0.")
    places = group.gather((socket.gethostname(), local_rank()))
    seen = 1 + max(index for host, index in places if host == socket.gethostname())
    stated = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(stated) if stated.isdecimal() and int(stated) > local_rank() else seen


def _has_own_cores() -> bool:
    """Where each rank is a task of srun, SLURM has already divided the cores."""
    is_task = (
        os.environ.get("SLURM_NTASKS") == os.environ.get("WORLD_SIZE") and "SLURM_CPUS_PER_TASK" in os.environ
    )
    return under_torchrun() and is_task
