"""Translates a Minari data set, once, into a file that holds what an env of its spaces would give."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from pyrl.data.formats.contents import FORMAT_VERSION
from pyrl.data.formats.hdf5 import list_arrays, open_hdf5
from pyrl.data.formats.minari import HDF5_STEPS, METADATA, SPACES, needs_translation, task_of
from pyrl.data.formats.sidecar import read_json
from pyrl.data.formats.writing import Episode, write_demos
from pyrl.demos.cache import cache_path, digest, is_made, make_once
from pyrl.errors import InputError
from pyrl.sim.gymnasium_spaces import ActionConverter, ObservationConverter
from pyrl.utils.progress import progress_bar
from pyrl.version import __version__

logger = logging.getLogger(__name__)

# Minari checks little, so a damaged set shows as any of these.
_DAMAGE = (AssertionError, IndexError, KeyError, OSError, TypeError, ValueError)


def readable(path: Path) -> Path:
    """`path`, or the cached translation of a Minari set that cannot be read as it is."""
    if not needs_translation(path):
        return path
    return make_once(_translation(path), partial(_translate, path))


def awaits_translation(path: Path) -> bool:
    return needs_translation(path) and not is_made(_translation(path))


def _translation(path: Path) -> Path:
    data = path.resolve().parent
    # Minari rewrites the metadata whenever episodes are added.
    stamps = [(file.stat().st_size, file.stat().st_mtime_ns) for file in (path, data / METADATA)]
    key = repr((str(data), stamps, FORMAT_VERSION, __version__))
    return cache_path(f"minari-{data.parent.name}", digest(key))


def _translate(path: Path, output: Path) -> None:
    data, metadata = path.parent, read_json(path.with_name(METADATA))
    if missing := [key for key in SPACES if not metadata.get(key)]:
        # Minari would find the spaces by importing and running whatever the metadata names.
        raise InputError(f"{data / METADATA} lacks its {missing[0]}. Download or record the set again.")
    if (data / HDF5_STEPS).exists():
        with open_hdf5(data / HDF5_STEPS) as file:
            # Refuses links and absurd sizes, which Minari would follow and allocate.
            list_arrays(file)
    logger.info("Translating the Minari data set %s into %s.", data.parent, output)
    episodes = _episodes(data)
    first, actions = next(episodes, (None, None))
    if first is None or actions is None:
        raise InputError(f"The Minari data set {data.parent} holds no episodes. Record it again.")
    task = task_of(metadata, path)
    first_obs = {key: rows[0] for key, rows in first.obs.items()}
    spec = actions.describe(first_obs, None, {"env_name": task} if task else {})
    rest = (episode for episode, _ in episodes)
    write_demos(output, spec, chain([first], rest), origin=f"Minari data set {data.parent.name}")


def _episodes(data: Path) -> Iterator[tuple[Episode, ActionConverter]]:
    where = f"The Minari data set {data.parent}"
    try:
        from minari.dataset.minari_storage import MinariStorage

        storage = MinariStorage.read(data)
        convert, actions = (
            ObservationConverter(storage.observation_space),
            ActionConverter(storage.action_space),
        )
        numbers = range(storage.total_episodes)
        with progress_bar("Translating", len(numbers)) as bar:
            for number in numbers:
                where = f"Episode {number} of the Minari data set {data.parent}"
                [stored], [about] = storage.get_episodes([number]), storage.get_episode_metadata([number])
                if len(stored["rewards"]):
                    yield _as_ours(stored, about.get("seed"), convert, actions), actions
                bar.advance()
    except ImportError as error:
        raise InputError(
            f"{where} is in a form that only Minari reads: {error}. Install pyrl with its minari extra."
        ) from error
    except InputError as error:
        raise InputError(f"{where} cannot be learned from. {error}") from error
    except _DAMAGE as error:
        raise InputError(
            f"{where} cannot be read: {type(error).__name__}: {error}. Download or record it again."
        ) from error


def _as_ours(
    stored: Mapping[str, Any], seed: Any, convert: ObservationConverter, actions: ActionConverter
) -> Episode:
    steps, infos = len(stored["rewards"]), stored.get("infos") or {}
    seen = [convert(_row(stored["observations"], step)) for step in range(steps + 1)]
    success = infos.get("success", infos.get("is_success"))
    return Episode(
        obs={key: np.stack([obs[key] for obs in seen]) for key in seen[0]},
        actions=np.stack([actions.from_native(_row(stored["actions"], step)) for step in range(steps)]),
        rewards=np.ravel(stored["rewards"]),
        dones=np.ravel(stored["terminations"]),
        # The first info is the reset's.
        success=None if success is None else np.ravel(success)[-steps:],
        seed=seed if isinstance(seed, int) and 0 <= seed < 2**32 else None,
    )


def _row(columns: Any, step: int) -> Any:
    if isinstance(columns, Mapping):
        return {key: _row(column, step) for key, column in columns.items()}
    return tuple(_row(column, step) for column in columns) if isinstance(columns, tuple) else columns[step]
