"""Notices a rank that has gone silent, which a collective would take hours to do."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch.distributed as dist

from pyrl.background import background
from pyrl.distributed import Group, LostRankError

_BEAT_SECONDS = 1.0
_SILENT_BEATS = 25


@contextlib.contextmanager
def heartbeat(store: dist.Store, group: Group, on_silence: Callable[[LostRankError], None]) -> Iterator[None]:
    """Each rank watches the next, and raises the alarm for all of them."""
    neighbour = (group.rank + 1) % group.size
    done, heard = threading.Event(), threading.Event()

    def alarm(who: str) -> None:
        done.set()
        cause = f"Lost contact with {who}: it froze, died or became unreachable {_SILENT_BEATS} s ago."
        on_silence(LostRankError(f"{cause} --auto-resume continues the run."))

    def beat() -> None:
        last, unchanged = None, 0
        # A store on a lost host raises or blocks. Both are silence.
        with contextlib.suppress(RuntimeError):
            while not done.wait(_BEAT_SECONDS):
                store.add(f"beat/{group.rank}", 1)
                count = store.add(f"beat/{neighbour}", 0)
                last, unchanged = count, unchanged + 1 if count == last else 0
                if unchanged == _SILENT_BEATS:
                    store.set("lost", str(neighbour))
                if store.check(["lost"]):
                    return alarm(f"rank {int(store.get('lost'))}")
                heard.set()

    def listen() -> None:
        # Counted in beats, not by the clock, so that suspending a whole job raises no alarm.
        silent = 0
        while not done.wait(_BEAT_SECONDS):
            silent = 0 if heard.is_set() else silent + 1
            heard.clear()
            if silent == _SILENT_BEATS:
                return alarm("the first host")

    with background(beat), background(listen):
        try:
            yield
        finally:
            done.set()
