"""Readies the files that a job reads, and estimates the memory that it will take."""

import logging
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil

from pyrl.config.schema import format_bytes
from pyrl.data.batch import TRANSITION_FIELDS, SampleSpec
from pyrl.data.buffer_config import BufferConfig
from pyrl.data.formats.agreement import widest_bounds
from pyrl.data.formats.contents import stamp
from pyrl.demos.prepare import prepare_demos, read_start_states
from pyrl.engine.checkpoint import Checkpoint
from pyrl.engine.job import DataFiles, Job
from pyrl.engine.restore import warn_of_other_bounds
from pyrl.errors import InputError
from pyrl.launch.cores import usable_cores

logger = logging.getLogger(__name__)

# A rank with torch loaded, before it holds data.
_RANK_BYTES = 500e6


def prepare_data(job: Job, local_ranks: int, dry_run: bool) -> DataFiles:
    """Check the files, recording or converting them first where that is needed."""
    config, replay, data = job.config, job.config.replay, DataFiles()

    def prepare(section: BufferConfig, wanted: SampleSpec, key: str) -> list[Path]:
        paths = prepare_demos(
            section, config.setup, job.spec, wanted, key=key, num_procs=usable_cores(), dry_run=dry_run
        )
        data.stamps.update({path: stamp(path) for path in paths if path not in data.stamps})
        return paths

    if config.demos is not None and (job.test_name is None or job.regression_loss):
        data.demos.extend(prepare(config.demos, job.sample_spec, config.demo_key))
    if job.test_name is not None:
        return data
    if config.train.curriculum_cfg and data.demos and not read_start_states(data.demos):
        raise InputError(
            f"train_cfg.curriculum_cfg starts episodes from simulator states, but {data.demos[0]} has none. "
            "Use raw ManiSkill demonstrations or files that pyrl converted or recorded, or set it to None."
        )
    if config.runner == "off_policy" and replay and (replay.buffer_filenames or replay.record):
        data.replay.extend(prepare(replay, SampleSpec(TRANSITION_FIELDS), "replay_cfg"))
    _warn_of_short_episodes(job, data.demos)
    _estimate_memory(job, data.demos, local_ranks)
    return data


def _warn_of_short_episodes(job: Job, paths: list[Path]) -> None:
    """Retraced episodes waste no time, so RL earns no sparse reward in fewer steps than they take."""
    demos, horizon = job.config.demos, job.spec.horizon
    is_sparse = job.config.runner != "offline" and job.spec.identity.get("reward_mode") == "sparse"
    if is_sparse and horizon and paths and demos and demos.augment:
        length = median(episode.length for path in paths for episode in demos.scan(path).episodes)
        if length > horizon:
            logger.warning(
                "Training episodes end after %d steps, but a typical retraced episode takes %d, so RL will "
                "seldom be rewarded. Raise env_cfg.horizon or env_cfg.time_horizon_factor.",
                *(horizon, length),
            )


def with_data(job: Job, data: DataFiles) -> Job:
    """With no env, the action bounds come from the data, some of which may only now have been imported."""
    demos, spec = job.config.demos, job.spec
    if job.config.setup is None and demos is not None:
        spec = widest_bounds(spec, [demos.scan(path) for path in data.demos])
        if isinstance(job.start.checkpoint, Checkpoint):
            warn_of_other_bounds(job.start.checkpoint, spec, job.start.source)
    return replace(job, spec=spec, data=data)


def memory_of_a_rank(job: Job, demos: list[Path]) -> dict[str, float]:
    rank, config = job.plan.ranks[0], job.config
    envs = rank.count_envs(config)
    step_bytes = job.spec.obs_nbytes + job.spec.action.nbytes
    return {
        "processes": _RANK_BYTES
        + rank.num_procs * (config.setup.backend.process_bytes if config.setup else 0),
        "rollout": (rank.n_steps + 3 * envs) * step_bytes,
        "replay buffer": rank.capacity * step_bytes,
        "demonstrations": config.demos.window_bytes(demos, job.spec, job.sample_spec)
        if config.demos and demos
        else 0,
    }


def _estimate_memory(job: Job, demos: list[Path], local_ranks: int) -> None:
    parts = memory_of_a_rank(job, demos)
    total, installed = sum(parts.values()) * local_ranks, psutil.virtual_memory().total
    detail = ", ".join(f"{name} {format_bytes(size * local_ranks)}" for name, size in parts.items() if size)
    logger.info("Estimated memory: %s of %s (%s).", format_bytes(total), format_bytes(installed), detail)
    if total > installed:
        logger.warning("That is more than this machine has. Lower the size behind the largest part.")
