"""Writes a run's checkpoints from a snapshot in memory, so that any ending can still save one."""

import copy
import logging
import math
import threading
import time
from dataclasses import replace

from pyrl.agents.base import Algorithm
from pyrl.data.demo_stream import DemoStream
from pyrl.distributed import Group
from pyrl.engine.checkpoint import Checkpoint, RunProgress, encode_checkpoint, frozen_copy, require_plain
from pyrl.engine.hooks.base import HookList
from pyrl.engine.job import Job
from pyrl.utils.files import unused_name, write_bytes

logger = logging.getLogger(__name__)

# A smaller model is copied after every iteration. A larger one only so often that it takes 2% of the time.
_LARGE_PARAMETERS = 2_000_000
_SECONDS_PER_SECOND_OF_COPYING = 50


class Checkpointer:
    """All ranks call `snapshot` together. Only rank 0 holds the result, and writing needs no other rank."""

    def __init__(
        self, job: Job, group: Group, algorithm: Algorithm, demos: DemoStream | None, hooks: HookList
    ) -> None:
        self._job, self._folder, self._group = job, job.folder, group
        self._algorithm, self._demos, self._hooks = algorithm, demos, hooks
        networks = [algorithm.policy, *algorithm.networks.values()]
        self._is_large = sum(p.numel() for net in networks for p in net.parameters()) > _LARGE_PARAMETERS
        self._latest: Checkpoint | None = None
        self._is_saved, self._is_current, self._next_copy_at = True, False, -math.inf
        self._rescuing = threading.Lock()
        self._saved_step = job.start.progress.step

    def snapshot(self, progress: RunProgress, is_needed: bool = False) -> None:
        """For whenever something has been learned. With `is_needed`, even a large model is copied."""
        ranks = self._group.gather({} if self._demos is None else {"demos": self._demos.state_dict()})
        started = time.monotonic()
        self._is_current = self._group.is_leader and (is_needed or started >= self._next_copy_at)
        if self._is_current:
            require_plain(self._algorithm.extra_state(), f"{type(self._algorithm).__name__}.extra_state")
            agent, ranks = frozen_copy([self._algorithm.state_dict(), ranks])
            checkpoint = Checkpoint(self._job.config.written, self._job.spec, agent, progress, ranks)
            self._keep(checkpoint, progress)
            if self._is_large:
                self._next_copy_at = started + _SECONDS_PER_SECOND_OF_COPYING * (time.monotonic() - started)

    def note(self, progress: RunProgress) -> None:
        """As `snapshot`, where nothing has been learned since, and so nothing large need be copied."""
        if self._latest is not None and self._is_current:
            self._keep(self._latest, progress)

    def retire_final(self) -> None:
        """The run goes on, so model_final is no longer its end, and --evaluation must not prefer it."""
        start, final = self._job.start, self._folder.checkpoint("final")
        if self._group.is_leader and start.continues and final.exists():
            if start.source == final:
                self._folder.move(final, self._folder.checkpoint(start.progress.step))
            else:
                self._folder.move(final, unused_name(final.with_suffix(".old")))

    def save(self, label: int | str, tells_hooks: bool = True) -> None:
        if self._latest is None:
            return
        path = self._folder.claim(self._folder.checkpoint(label))
        write_bytes(path, encode_checkpoint(self._latest))
        # The best one is taken before its iteration is logged, and a later one may replace it.
        if label != "best":
            self._is_saved, self._saved_step = True, self._latest.progress.step
        if keep := self._job.config.train.keep_checkpoints:
            self._folder.prune_checkpoints(keep)
        if tells_hooks:
            self._hooks.call("after_checkpoint", self._latest.progress.step, path)

    def rescue(self) -> None:
        """For a run that is ending early, from any thread. No hook runs, since one may be the cause."""
        with self._rescuing:
            if self._latest is None or self._is_saved:
                return
            step = self._latest.progress.step
            if self._job.config.resumes_at_checkpoints and step != self._saved_step:
                self._is_saved = True
                logger.warning(
                    "--auto-resume continues from step %s, the last checkpoint (train_cfg.exact_resume).",
                    f"{self._saved_step:,}",
                )
            else:
                self.save(step, tells_hooks=False)
                logger.warning("Saved %s. --auto-resume continues from it.", self._folder.checkpoint(step))

    def _keep(self, checkpoint: Checkpoint, progress: RunProgress) -> None:
        states = self._hooks.state_dict()
        for name, state in states.items():
            require_plain(state, f"{name}.state_dict")
        self._latest = replace(checkpoint, progress=copy.deepcopy(progress), hooks=frozen_copy(states))
        self._is_saved = False
