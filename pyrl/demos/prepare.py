"""From a config's demonstration section to checked, training-ready files."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pyrl.data.buffer_config import BufferConfig, Recording
from pyrl.data.formats.agreement import (
    Doubts,
    check_agreement,
    check_learnable,
    check_success,
    doubts,
    mismatches,
    warn_of,
    warn_of_repeats,
    widest_bounds,
    with_bounds,
)
from pyrl.data.formats.contents import DemoFile, is_cached
from pyrl.data.formats.layouts import column_name
from pyrl.data.formats.reading import EpisodeReader, open_scanned, require_unchanged
from pyrl.data.formats.scanning import scan
from pyrl.data.formats.search import find_files
from pyrl.demos.augment import (
    RETRACED,
    augment,
    augmentation_hash,
    check_retraceable,
    copies_for,
    require_retracing,
    sources_of,
)
from pyrl.demos.cache import cache_path, is_made, make_once, source_of
from pyrl.demos.convert import Conversion, check_convertible, conversion_hash, convert, replay_doubts
from pyrl.demos.from_minari import awaits_translation, readable
from pyrl.demos.importing import cached_import, import_data_set, needs_import, open_source, processes_for
from pyrl.demos.multitask import prepare_tasks
from pyrl.demos.parts import settings_hash
from pyrl.demos.record import cached_raw_file, record_ready, with_defaults
from pyrl.errors import InputError, Problems, suggest
from pyrl.sim.demo_starts import StartStates
from pyrl.sim.experts.base import find_expert
from pyrl.sim.vec.setup import WorkerSetup
from pyrl.spaces import Array, EnvSpec

if TYPE_CHECKING:
    from pyrl.data.batch import SampleSpec

logger = logging.getLogger(__name__)

# A set with more observations than this is checked only as it is streamed.
_READ_IN_ADVANCE_BYTES = 32 * 10**6


def prepare_demos(
    section: BufferConfig,
    setup: WorkerSetup | None,
    spec: EnvSpec | None,
    sample_spec: "SampleSpec",
    *,
    key: str,
    num_procs: int,
    dry_run: bool = False,
) -> list[Path]:
    """Find, record or convert the files of the section `key`, and check them against `spec`.

    Without a simulator (`setup` is None), files must be usable as they are. A dry run leaves out
    of its result the files that it would have had to make.
    """
    fields, recording = sample_spec.fields, section.record
    if setup is not None and spec is not None and len(setup.settings.tasks) > 1:
        named = section.buffer_filenames and find_files(section.buffer_filenames, f"{key}.buffer_filenames")
        one_task = partial(
            prepare_demos, sample_spec=sample_spec, key=key, num_procs=num_procs, dry_run=dry_run
        )
        wanted = sample_spec.narrow(spec)
        ready = [_ready(path, section, wanted, fields, num_procs, False) for path in named or ()]
        scanned = [section.scan(path) for path in ready if path] or None
        paths = prepare_tasks(section, scanned, setup, spec, one_task, dry_run)
        for path in paths:
            check_agreement(section.scan(path), spec, fields)
        return paths
    _check_keys(section, fields, key)
    if section.augment is not None:
        if setup is None:
            raise InputError(
                f"{key}.augment needs a simulator. Give the config an env_cfg, or set it to None."
            )
        require_retracing(setup.env_cfg["env_name"])
    if section.buffer_filenames is not None:
        named = find_files(section.buffer_filenames, f"{key}.buffer_filenames")
        paths = _from_files(named, section, setup, spec, sample_spec, key, num_procs, dry_run)
    elif recording is not None and setup is not None and spec is not None:
        if recording.expert == "planner" or section.augment is not None:
            raw = cached_raw_file(setup, recording, num_procs, dry_run)
            paths = _from_files(
                [raw] if raw else [], section, setup, spec, sample_spec, key, num_procs, dry_run
            )
        else:
            paths = _from_expert(recording, setup, spec, fields, num_procs, dry_run)
    else:
        remedy = ", or have a scripted expert make them with record=dict(num=100)" if setup else ""
        raise InputError(f"{key}.buffer_filenames is missing. Name the demonstration files{remedy}.")
    if paths:
        files = [section.scan(path) for path in paths]
        warn_of_repeats(files)
        # Raises if the sizes do not go together.
        section.window_bytes(paths, spec or _spec_of(files), sample_spec)
    return paths


def spec_from_demos(files: Sequence[Path], keys_map: Mapping[str, str] | None = None) -> EnvSpec:
    """The spec of an environment that is not at hand, from the observations and actions of its files."""
    return _spec_of([scan(readable(path), keys_map) for path in files])


def spec_without_env(section: BufferConfig, key: str, agent_keys: Sequence[str] | None) -> EnvSpec:
    """What a run with no env checks its networks against, before anything long is done.

    The action bounds of a set are -1 and 1 until it is imported, and `widest_bounds` has seen the result.
    """
    paths = find_files(section.buffer_filenames or [], f"{key}.buffer_filenames")
    selection, specs, files = section.selection(section.obs_keys or agent_keys), [], []
    for path in paths:
        if not needs_import(path, selection):
            files.append(section.scan(readable(path)))
            continue
        selected = open_source(path, selection, quietly=True)
        # The import gives the other notes. It is told which entries to read, so it cannot give these.
        for note in selected.absences:
            logger.warning("%s %s", path, note)
        if not selected.obs:
            raise InputError(f"{path} has no observations. Name the entries that are, in {key}.obs_keys.")
        cached = cached_import(selected)
        # The number of discrete choices shapes the network, and only the data can tell it.
        if not selected.action.shape and not is_made(cached):
            make_once(cached, partial(import_data_set, selected, num_procs=1))
        if is_made(cached):
            files.append(scan(cached))
        else:
            specs.append(selected.spec())
    spec = _spec_of(files) if files else specs[0]
    for name in section.obs_keys or ():
        if name not in spec.obs:
            raise InputError(
                f"{key}.obs_keys names {name!r}, which {paths[0]} lacks. {suggest(name, spec.obs)}"
            )
    return replace(
        spec, obs={k: entry for k, entry in spec.obs.items() if k in (section.obs_keys or spec.obs)}
    )


def read_start_states(files: Sequence[Path]) -> list[StartStates]:
    """The episodes that record both their seed and every state, leaving out those known to have failed."""
    found = []
    for file in map(scan, files):
        with open_scanned(file) as handle:
            for episode in file.episodes:
                if episode.seed is not None and episode.success is not False:
                    states = EpisodeReader(handle, file, episode).states()
                    if states is not None and len(states) > episode.length:
                        options = dict(episode.reset_options)
                        found.append(StartStates(episode.seed, states, options, episode.arguments))
    return found


def _check_keys(section: BufferConfig, fields: tuple[str, ...], key: str) -> None:
    if section.sampling.with_replacement:
        logger.info("%s.sampling_cfg.with_replacement has no effect: each step comes once a pass.", key)
    if section.keys is not None:
        listed = [section.keys] if isinstance(section.keys, str) else section.keys
        kept = {(section.keys_map or {}).get(name, name) for name in listed}
        # The next observation is taken from the observations.
        if missing := sorted(set(fields) - kept - {"next_obs"}):
            raise InputError(f"{key}.keys leaves out {' and '.join(missing)}, which the agent needs. Add it.")


def _from_expert(
    recording: Recording,
    setup: WorkerSetup,
    spec: EnvSpec,
    fields: tuple[str, ...],
    num_procs: int,
    dry_run: bool,
) -> list[Path]:
    task = setup.env_cfg["env_name"]
    # A learner of dynamics is given the actions as executed, and noise would only make those worse.
    recording = with_defaults(recording, task, noisy="next_obs" not in fields)
    fingerprint = settings_hash(setup, spec.to_dict(), dict(recording), source_of(find_expert(task)))
    label = "-".join(str(part) for part in (task, spec.identity.get("obs_mode"), recording.num) if part)
    path = cache_path(label, fingerprint)
    if dry_run and not is_made(path):
        logger.info("Training would record %d scripted demonstrations into %s.", recording.num, path)
        return []
    make_once(path, lambda output: record_ready(output, setup, recording, num_procs))
    check_agreement(scan(path), spec, fields)
    return [path]


def _from_files(
    paths: Sequence[Path],
    section: BufferConfig,
    setup: WorkerSetup | None,
    spec: EnvSpec | None,
    sample_spec: "SampleSpec",
    key: str,
    num_procs: int,
    dry_run: bool,
) -> list[Path]:
    problems, fields = Problems(), sample_spec.fields
    files = []
    for path in paths:
        with problems.gather():
            if ready_path := _ready(
                path, section, spec and sample_spec.narrow(spec), fields, num_procs, dry_run
            ):
                files.append(section.scan(ready_path))
    problems.raise_if_any()
    if not files:
        return []
    if not section.allow_failed:
        check_success(files, f"Name other files, or set {key}.allow_failed=True to learn from failures.")
    spec = widest_bounds(spec, files) if spec and not setup else spec or _spec_of(files)
    wanted = sample_spec.narrow(spec)
    _mention_idle_renames(section, files, key)
    if setup is not None and section.augment is not None:
        # Retracing shortens episodes, so this is known before its long work.
        longest = max((episode.length for file in files for episode in file.episodes), default=0)
        sample_spec.require_episode_of(longest, [file.path for file in files])
        return _retraced(files, section, setup, spec, sample_spec, num_procs, dry_run)
    raw = [file for file in files if setup and file.layout.is_raw and mismatches(file, wanted, fields)]
    raw_paths = {file.path for file in raw}
    steps = sum(file.steps for file in files if file.path not in raw_paths)
    for file in files:
        with problems.gather():
            if file.path in raw_paths:
                check_convertible(file, spec.identity)
            else:
                check_agreement(file, wanted, fields)
                if steps * wanted.obs_nbytes <= _READ_IN_ADVANCE_BYTES:
                    _read_observations(file, wanted)
    problems.raise_if_any()
    warn_of(
        [file for file in files if file.path not in raw_paths],
        lambda file: _doubts(file, setup, spec, fields),
    )
    if setup:
        warn_of(raw, partial(replay_doubts, env_cfg=setup.env_cfg))
    ready = {file.path: file.path for file in files if file.path not in raw_paths}
    conversion = Conversion(max_episodes=section.num_samples, keep_failed=section.allow_failed)
    for file in raw:
        assert setup is not None
        path = cache_path(file.path.stem, conversion_hash(file, setup, conversion, spec.to_dict()))
        if dry_run and not is_made(path):
            logger.info("Training would convert the raw file %s into %s.", file.path, path)
            continue
        ready[file.path] = make_once(
            path, partial(convert, file, setup=setup, conversion=conversion, num_procs=num_procs)
        )
        _check_replayed(section.scan(path), file, spec, fields)
    # Those conversions may have taken hours.
    require_unchanged({file.path: file.stamp for file in files})
    # A shell's pattern may name both a raw file and its conversion.
    return list({ready[f.path].resolve(): ready[f.path] for f in files if f.path in ready}.values())


def _ready(
    path: Path,
    section: BufferConfig,
    spec: EnvSpec | None,
    fields: tuple[str, ...],
    num_procs: int,
    dry_run: bool,
) -> Path | None:
    """The file itself, or its import or translation. None if a dry run would have had to make that."""
    if dry_run and awaits_translation(path):
        logger.info("Training would translate the Minari data set in %s.", path.parent)
        return None
    if not needs_import(path, selection := section.selection(spec.obs if spec else None)):
        return readable(path)
    selected = open_source(path, selection)
    if spec is not None and (reasons := mismatches(selected.describe(), spec, fields)):
        raise InputError(f"{path} does not fit this run: {reasons[0]}. Change the config, or its keys_map.")
    cached = cached_import(selected)
    if dry_run and not is_made(cached):
        logger.info("Training would import %s into %s.", path, cached)
        return None
    return make_once(
        cached, lambda output: import_data_set(selected, output, processes_for(selected, num_procs))
    )


def _retraced(
    files: Sequence[DemoFile],
    section: BufferConfig,
    setup: WorkerSetup,
    spec: EnvSpec,
    sample_spec: "SampleSpec",
    num_procs: int,
    dry_run: bool,
) -> list[Path]:
    augmentation, limit, problems = section.augment, section.num_samples, Problems()
    wanted, fields = sample_spec.narrow(spec), sample_spec.fields
    assert augmentation is not None
    # Retracing what `pyrl demos augment` made would follow its noise, and lose the recording's clean path.
    done = [f for f in files if (f.origin or "").startswith(RETRACED) and not mismatches(f, wanted, fields)]
    paths = [file.path for file in done]
    for path in paths:
        logger.info("%s is retraced already, so it is used whole and as it is.", path)
    warn_of(done, lambda file: _doubts(file, setup, spec, fields))
    files = [file for file in files if file.path not in paths]
    files = [file for file in files if sources_of(file, limit)] or files
    for file in files:
        with problems.gather():
            check_retraceable(file, setup.env_cfg, limit)
    problems.raise_if_any()
    warn_of(files, partial(replay_doubts, env_cfg=setup.env_cfg))
    copies = copies_for(augmentation, sum(len(sources_of(file, limit)) for file in files))
    augmentation = augmentation.model_copy(update={"copies": copies, "tries": None})
    retrace = partial(augment, setup=setup, augmentation=augmentation, num_procs=num_procs, limit=limit)
    for file in files:
        fingerprint = augmentation_hash(file, setup, augmentation, limit, spec.to_dict())
        path = cache_path(f"{file.path.stem}-retraced", fingerprint)
        if dry_run and not is_made(path):
            logger.info("Training would retrace %s into %s, with copies=%d.", file.path, path, copies)
            continue
        paths.append(make_once(path, partial(retrace, file)))
        _check_replayed(made := scan(path), file, spec, fields)
        logger.debug("%s was %s.", path, made.origin)
    return paths


def _doubts(file: DemoFile, setup: WorkerSetup | None, spec: EnvSpec, fields: tuple[str, ...]) -> Doubts:
    """About a file that is used as it is."""
    yield from doubts(file, spec)
    if failed := sum(episode.success is False for episode in file.episodes):
        yield (
            "failed",
            f"is used whole: {failed} of its {len(file.episodes)} episodes failed, and are learned from too.",
        )
    if "next_obs" in fields and file.successor is None:
        but = ", unless it is an ending" if any(episode.ends_itself for episode in file.episodes) else ""
        yield "next_obs", f"has no next_obs, so the last step of each episode is left out{but}."
    env_cfg, neutral = setup.env_cfg if setup else {}, {"reward_scale": 1, "use_cost": False}
    changed = [f"{key}={env_cfg[key]}" for key in neutral if env_cfg.get(key, neutral[key]) != neutral[key]]
    if changed and "rewards" in fields:
        keys = " and ".join(changed)
        yield (
            "rewards",
            f"has rewards that are used as stored, and pyrl cannot check that they follow env_cfg's {keys}.",
        )


def _check_replayed(made: DemoFile, source: DemoFile, spec: EnvSpec, fields: tuple[str, ...]) -> None:
    if reasons := mismatches(made, spec, fields):
        raise InputError(
            f"{source.path} does not fit this run once it is replayed with its task's arguments, "
            f"{source.episodes[0].arguments!r:.300}: {reasons[0]}. Give env_cfg those arguments."
        )


def _read_observations(file: DemoFile, spec: EnvSpec) -> None:
    """Reading refuses NaN and damaged chunks, which would otherwise stop the run later."""
    with open_scanned(file) as handle:
        for episode in file.episodes:
            reader = EpisodeReader(handle, file, episode)
            for key, entry in spec.obs.items():
                reader.rows(f"obs/{key}", entry.dtype)


def _spec_of(files: Sequence[DemoFile]) -> EnvSpec:
    first = files[0]
    if first.spec is not None:
        return widest_bounds(first.spec, files)
    check_learnable(first, ())
    if not first.obs:
        if first.task is None:
            raise InputError(
                f"{first.path} has no entry named obs or observations. If one of its entries holds them, "
                'rename that with keys_map, as in dict(states="obs").'
            )
        raise InputError(
            f"{first.path} holds no observations, so it needs its simulator ({first.task}) to be converted. "
            "Install that simulator, and give the config an env_cfg."
        )
    image = first.obs["rgb"].shape if "rgb" in first.obs else ()
    if len(image) == 3 and image[2] == 3 != image[0]:
        raise InputError(
            f"{first.path} has obs/rgb of shape {image}, with its channels last, which a network "
            f"would take for {image[0]} channels. Store the images with their channels first."
        )
    if len(first.action.shape) > 1 or (not first.action.shape and first.action.dtype != "int64"):
        raise InputError(
            f"{first.path} has actions of shape {first.action.shape}, where pyrl needs a vector."
        )
    largest = np.max([_largest_action(file) for file in files if file.action == first.action], axis=0)
    return with_bounds(EnvSpec(dict(first.obs), identity=dict(first.identity)), largest, first.path)


def _largest_action(file: DemoFile) -> Array:
    with open_scanned(file) as handle:
        readers = (EpisodeReader(handle, file, episode) for episode in file.episodes)
        return np.max([np.abs(reader.rows("actions", "float64")).max(0) for reader in readers], axis=0)


def _mention_idle_renames(section: BufferConfig, files: Sequence[DemoFile], key: str) -> None:
    paths = {path for file in files for path in file.episodes[0].columns.values()}
    # An import has spoken of those that it could not use.
    for old in () if any(is_cached(file.path) for file in files) else section.keys_map or ():
        if all(column_name(path, {old: ""}) == column_name(path, {}) for path in paths):
            logger.info("%s.keys_map.%s has no effect: no episode has an entry of that name.", key, old)
