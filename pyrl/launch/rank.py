"""The life of one rank: joining the others, doing the job, and saving what it can when that ends early."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from pyrl.data.formats.reading import unchanged
from pyrl.distributed import Group, LostRankError
from pyrl.engine.evaluator import evaluate_checkpoint
from pyrl.engine.hooks.base import Hook, RunResult
from pyrl.engine.job import Job
from pyrl.engine.trainer import Trainer
from pyrl.errors import PyrlError, RunError, blaming_user_classes
from pyrl.launch.signals import StopGuard
from pyrl.launch.watchdog import heartbeat
from pyrl.utils.pulse import pulse

logger = logging.getLogger(__name__)

# Another machine may be converting demonstrations for hours. The watchdog is what notices a fault.
COLLECTIVE_TIMEOUT = timedelta(hours=24)
# To meet the other ranks; and to build a batched env, whose first use downloads a library.
SECONDS_TO_START = 600
_POLL_SECONDS = 0.05


@contextlib.contextmanager
def joined(store: dist.Store, group: Group, on_gpus: bool) -> Iterator[None]:
    # NCCL connects at the first collective on a GPU, by when `do_job` has chosen that GPU.
    backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    dist.init_process_group(
        backend, store=store, rank=group.rank, world_size=group.size, timeout=COLLECTIVE_TIMEOUT
    )
    yield
    group.gather(None)
    # Only after success: with a dead peer this can block.
    dist.destroy_process_group()


def wait_for_all(store: dist.Store, group: Group) -> None:
    """Until the ranks have met there is no heartbeat, and joining would wait as long as a collective does."""
    store.set(f"here/{group.rank}", "")
    waited = 0.0
    while absent := [rank for rank in range(group.size) if not store.check([f"here/{rank}"])]:
        if waited > SECONDS_TO_START:
            raise LostRankError(
                f"Rank {absent[0]} did not start within {SECONDS_TO_START} s. See its own log."
            )
        time.sleep(_POLL_SECONDS)
        waited += _POLL_SECONDS


@contextlib.contextmanager
def join_torchrun(device: str, guard: StopGuard) -> Iterator[Group]:
    shared, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart of its workers.
    attempt = f"pyrl/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    store, group = dist.PrefixStore(attempt, shared), Group(rank, size)
    wait_for_all(store, group)
    with (
        heartbeat(f"{attempt}/heartbeat", group, guard.fail),
        joined(store, group, device != "cpu" and torch.cuda.is_available()),
    ):
        yield group


def do_job(job: Job, group: Group, guard: StopGuard, debug: bool, hooks: Sequence[Hook]) -> RunResult:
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
    with contextlib.ExitStack() as cleanup:
        with pulse.allowing(SECONDS_TO_START), unchanged(job.data.stamps):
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
