"""Keeps the last finished iteration in memory, so that any ending can still save it."""

import copy
import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pyrl.agents.base import Agent
from pyrl.distributed import Group
from pyrl.engine.checkpoints import Checkpoint, RunProgress, encode_checkpoint, frozen_copy
from pyrl.engine.job import Job
from pyrl.engine.run_folder import RunFolder
from pyrl.utils.files import unused_name, write_bytes

logger = logging.getLogger(__name__)


class Snapshots:
    """All ranks call `take` together. Only rank 0 holds the result, and writing needs no other rank."""

    def __init__(
        self, job: Job, group: Group, agent: Agent, rank_state: Callable[[], dict[str, Any]]
    ) -> None:
        self._job, self._group, self._agent, self._rank_state = job, group, agent, rank_state
        self._folder = RunFolder(job.folder)
        self._latest: Checkpoint | None = None
        self._is_saved = True
        self._rescuing = threading.Lock()

    def take(self, progress: RunProgress) -> None:
        ranks = self._group.gather(self._rank_state())
        if self._group.is_leader:
            agent, ranks = frozen_copy([self._agent.state_dict(), ranks])
            checkpoint = Checkpoint(
                self._job.recipe.cfg, self._job.spec, agent, copy.deepcopy(progress), ranks
            )
            self._latest, self._is_saved = checkpoint, False

    def note(self, progress: RunProgress) -> None:
        """As `take`, where nothing has been learned since, and so nothing large need be copied."""
        if self._latest is not None:
            self._latest, self._is_saved = replace(self._latest, progress=copy.deepcopy(progress)), False

    def retire_final(self) -> None:
        """The run goes on, so model_final is no longer its end, and --evaluation must not prefer it."""
        start, final = self._job.start, self._folder.checkpoint("final")
        if self._group.is_leader and start.continues and final.exists():
            if start.source == final:
                self._folder.move(final, self._folder.checkpoint(start.progress.step))
            else:
                self._folder.move(final, unused_name(final.with_suffix(".old")))

    def save(self, label: int | str) -> None:
        if self._latest is None:
            return
        write_bytes(self._folder.claim(self._folder.checkpoint(label)), encode_checkpoint(self._latest))
        # The best one is taken before its iteration is logged, and a later one may replace it.
        self._is_saved = self._is_saved or label != "best"
        if keep := self._job.recipe.train.keep_checkpoints:
            self._folder.prune_checkpoints(keep)

    def rescue(self) -> None:
        with self._rescuing:
            if self._latest is not None and not self._is_saved:
                step = self._latest.progress.step
                self.save(step)
                logger.warning("Saved %s. --auto-resume continues from it.", self._folder.checkpoint(step))
