"""Builds a file from episodes made in parallel. Each lands in a part of its own, so work can be resumed."""

import json
import logging
import shutil
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import h5py
from filelock import FileLock, Timeout

from pyrl.config.schema import format_bytes
from pyrl.data.formats.writing import Episode, create_hdf5, write_episode, write_header
from pyrl.demos.cache import fingerprint
from pyrl.errors import InputError, RunError
from pyrl.sim.env import Env
from pyrl.sim.settings import EnvSettings
from pyrl.sim.vec.jobs import run_jobs
from pyrl.sim.vec.setup import WorkerSetup
from pyrl.spaces import EnvSpec
from pyrl.utils.files import PARTIAL_PREFIX, move_into_place, write_text
from pyrl.utils.progress import progress_bar

logger = logging.getLogger(__name__)

WARN_BELOW_SUCCESS = 0.8
_EPISODES_FOR_AN_ESTIMATE = 3
_SPARE_ROOM = 1.1
_KEPT_UNOBSERVED = ("env_name", "camera_backend", "horizon", "time_horizon_factor", "unwrapped", "fix_seed")

# Makes the episode for an item, which has a `seed`, or gives None for one that is dropped.
# It runs in a simulator process.
Maker = Callable[[Env, Any], Episode | None]
Writer = Callable[[h5py.Group, Episode], None]


@dataclass(frozen=True)
class Tally:
    kept: int
    dropped: int
    steps: int
    # Those of dropped episodes too.
    simulator_steps: int = 0


class _Job(NamedTuple):
    make: Maker
    write: Writer
    item: Any
    part: Path


def demo_setup(setup: WorkerSetup, **overrides: Any) -> WorkerSetup:
    """The same env, but one that reports terminations, since files keep them."""
    env_cfg = {**setup.env_cfg, "ignore_dones": False, **overrides}
    return replace(setup, env_cfg=env_cfg)


def unobserved(setup: WorkerSetup) -> WorkerSetup:
    """The same task with no camera and no wrapper, for work that only needs its physics."""
    settings = EnvSettings.from_cfg(setup.env_cfg)
    own = {key: value for key, value in setup.env_cfg.items() if key in _KEPT_UNOBSERVED}
    return replace(setup, env_cfg={**own, **settings.simulator_options, "obs_mode": "state"})


def settings_hash(setup: WorkerSetup, *more: Any) -> str:
    """Changes with anything that changes the episodes."""
    return fingerprint(demo_setup(setup).env_cfg, *more)


class Parts:
    def __init__(self, folder: Path, output: Path) -> None:
        self.kept: list[Path] = []
        self.dropped = 0
        self.simulator_steps = 0
        self._folder = folder
        self._output = output
        self._bytes = 0
        self._parts_at_start = len(list(folder.glob("[0-9]*")))
        if self._parts_at_start:
            logger.info("Carrying on with %s: %d episodes are done.", output, self._parts_at_start)

    def make(
        self,
        description: str,
        setup: WorkerSetup,
        make: Maker,
        items: Iterable[Any],
        *,
        total: int,
        num_procs: int,
        write: Writer = write_episode,
        replace_dropped: bool = False,
    ) -> Generator[None, None, None]:
        """Work through `items`, yielding after each. With `replace_dropped`, until `total` are kept."""
        jobs = (_Job(make, write, item, self._folder / f"{n}.h5") for n, item in enumerate(items))
        results = run_jobs(setup, _run, jobs, min(num_procs, total), lambda job: job.item.seed)
        with closing(results), progress_bar(description, total) as bar:
            for result in results:
                if isinstance(result, RunError):
                    raise result
                part, steps = result
                self.simulator_steps += steps
                if part is None:
                    self.dropped += 1
                else:
                    self.kept.append(part)
                    self._bytes += part.stat().st_size
                done = len(self.kept) if replace_dropped else self.tried
                bar.advance(int(part is not None or not replace_dropped), f"{self.dropped} dropped")
                if part is not None and len(self.kept) >= _EPISODES_FOR_AN_ESTIMATE:
                    self._check_room(total - done)
                yield
                if done == total:
                    return

    def join(self, origin: str, raw: bool = False) -> Tally:
        """Move the kept parts into the output, uncompressing nothing."""
        steps = 0
        # Where there is room, the parts stay to the end, so that an interruption here loses none.
        cramped = shutil.disk_usage(self._folder).free < self._bytes * _SPARE_ROOM
        # Among the parts, so that what a killed process leaves is cleared with them.
        staged = self._folder / "joined.h5"
        with create_hdf5(staged, shown_as=self._output) as joined:
            write_header(joined, None if raw else self.spec, origin)
            for number, path in enumerate(self.kept):
                with h5py.File(path, "r") as part:
                    joined.copy(part["episode"], f"traj_{number}")
                    steps += len(part["episode/actions"])
                if cramped:
                    path.unlink()
        move_into_place(staged, self._output)
        return Tally(len(self.kept), self.dropped, steps, self.simulator_steps)

    @property
    def tried(self) -> int:
        return len(self.kept) + self.dropped

    @property
    def spec(self) -> EnvSpec:
        with h5py.File(self.kept[0], "r") as part:
            return EnvSpec.from_dict(json.loads(part.attrs["spec"]))

    def _check_room(self, remaining: int) -> None:
        each = self._bytes / len(self.kept)
        whole = format_bytes(self._bytes + each * remaining)
        if len(self.kept) == _EPISODES_FOR_AN_ESTIMATE:
            logger.info("%s will take about %s.", self._output, whole)
        # Parts from an interrupted attempt are on the disk already.
        ahead = self._parts_at_start - self.tried
        needed = each * (remaining - max(0, ahead)) * _SPARE_ROOM
        free = shutil.disk_usage(self._folder).free
        if needed > free:
            raise _no_room(self._output, self._bytes + each * remaining, free)


class Room:
    """Estimates the size of an output from its first episodes, and stops if the disk is too small."""

    def __init__(self, output: Path, folder: Path, total: int, done_before: int) -> None:
        self._output, self._folder, self._total, self._done_before = output, folder, total, done_before
        self._done = self._bytes = 0

    def after(self, size: int, copies: int = 1) -> bool:
        """Count an episode. Returns whether there is room for so many copies of those to come."""
        self._done, self._bytes = self._done + 1, self._bytes + size
        if self._done < _EPISODES_FOR_AN_ESTIMATE:
            return True
        each = self._bytes / self._done
        needed = each * (self._total - max(self._done, self._done_before)) * _SPARE_ROOM
        if needed > (free := shutil.disk_usage(self._folder).free):
            raise _no_room(self._output, each * self._total, free)
        return copies * each * (self._total - self._done) * _SPARE_ROOM <= free


def _no_room(output: Path, size: float, free: int) -> RunError:
    return RunError(
        f"{output} will take about {format_bytes(size)}, but its disk has only {format_bytes(free)} free. "
        "Free some space and run the command again to carry on, or write to another disk."
    )


@contextmanager
def parts_for(output: Path, fingerprint: str) -> Iterator[Parts]:
    with parts_folder(output, fingerprint) as folder:
        yield Parts(folder, output)


@contextmanager
def parts_folder(output: Path, fingerprint: str) -> Iterator[Path]:
    """The parts stay after an interruption, for a later attempt with the same `fingerprint`."""
    root = output.with_name(f".{output.name}.parts")
    folder = root / fingerprint
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{output} cannot be written: {error.strerror}. Choose another path.") from error
    try:
        lock = FileLock(root / "lock", timeout=0).acquire()
    except Timeout:
        raise InputError(
            f"Another process is writing {output}. Wait for it, or choose another name."
        ) from None
    with lock:
        for leftover in folder.glob(f"{PARTIAL_PREFIX}*"):
            leftover.unlink()
        try:
            yield folder
        except InputError:
            # A mistyped second attempt must not cost an interrupted one its parts.
            others = any(path.is_dir() and path != folder for path in root.iterdir())
            shutil.rmtree(folder if others else root, ignore_errors=True)
            raise
        shutil.rmtree(root, ignore_errors=True)


def _run(env: Env, job: _Job) -> tuple[Path | None, int] | RunError:
    """The part, if the episode is kept, and the simulator steps that it took.

    A full disk is handed back, not raised: replacing the simulator would not cure it.
    """
    marker = job.part.with_suffix(".dropped")
    if marker.exists():
        return None, int(marker.read_text(encoding="utf-8") or 0)
    if job.part.exists():
        with h5py.File(job.part, "r") as part:
            return job.part, int(part.attrs.get("simulator_steps", 0))
    spec, before = env.spec, env.total_steps
    episode = job.make(env, job.item)
    steps = env.total_steps - before
    try:
        if episode is None:
            write_text(marker, str(steps))
            return None, steps
        with create_hdf5(job.part) as part:
            write_header(part, spec, origin="")
            part.attrs["simulator_steps"] = steps
            job.write(part.create_group("episode"), episode)
    except RunError as error:
        return error
    return job.part, steps
