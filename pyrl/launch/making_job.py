"""Joins a checked config, a plan and a checkpoint into a job, and readies its demonstrations."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from pyrl.agents.base import AgentContext
from pyrl.config.schema import format_bytes
from pyrl.data.batch import TRANSITION_FIELDS, SampleSpec
from pyrl.data.buffer_config import BufferConfig
from pyrl.data.formats.contents import stamp
from pyrl.demos.prepare import prepare_demos, read_start_states
from pyrl.engine.checkpoints import Checkpoint
from pyrl.engine.idle_keys import report_idle_in_job
from pyrl.engine.job import Job, Start
from pyrl.engine.regimes import why_no_saved_replay
from pyrl.engine.restoring import (
    changed_identity,
    changed_settings,
    restore_agent,
    restore_policy,
    warn_of_changes,
    warn_of_other_bounds,
)
from pyrl.engine.run_folder import RunFolder
from pyrl.errors import InputError, Problems
from pyrl.launch.cores import usable_cores
from pyrl.launch.options import RunOptions
from pyrl.launch.plan import check_sizes_fit, make_plan
from pyrl.launch.preflight import Checked
from pyrl.launch.seating import Seat
from pyrl.policies.actor import build_policy

logger = logging.getLogger(__name__)

# A rank with torch loaded, before it holds data.
_RANK_BYTES = 500e6


def make_job(
    checked: Checked, options: RunOptions, seats: Sequence[Seat], folder: RunFolder, start: Start
) -> tuple[Job, tuple[str, ...]]:
    """Also returns the fields that are read from demonstrations; none if they are not used."""
    recipe = checked.recipe
    plan = make_plan(recipe, seats, start.progress.schedule_factor)
    start = replace(start, progress=replace(start.progress, schedule_factor=plan.schedule_factor))
    job = Job(recipe, plan, checked.spec, folder.path, start, checked.setup, checked.eval_setup)
    if isinstance(start.checkpoint, Checkpoint):
        # A run that continues has had its whole config compared already.
        changes = (
            changed_identity(start.checkpoint, job.spec)
            if start.continues
            else changed_settings(start.checkpoint, recipe.cfg, job.spec, options.evaluation)
        )
        warn_of_changes(changes, start.source)
        warn_of_other_bounds(start.checkpoint, job.spec, start.source)
    if options.evaluation:
        return _evaluation_job(job, options)
    if options.reg_loss:
        raise InputError("--reg-loss reports a checkpoint's loss on demonstrations. Add --evaluation.")
    problems = Problems()
    with problems.gather():
        check_sizes_fit(recipe, plan)
        _check_extension(job)
    with problems.gather():
        agent = recipe.build_agent(AgentContext(job.spec), plan.ranks[0].batch_size)
        restore_agent(agent, start)
        if agent.needs_demos and recipe.demos is None:
            problems.add(
                "This agent learns from demonstrations, but agent_cfg.demo_replay_cfg is missing. Add it."
            )
    problems.raise_if_any()
    report_idle_in_job(job, agent)
    return job, agent.demo_fields


def _evaluation_job(job: Job, options: RunOptions) -> tuple[Job, tuple[str, ...]]:
    if options.reg_loss and job.recipe.demos is None:
        raise InputError("--reg-loss needs demonstrations. Add agent_cfg.demo_replay_cfg.")
    if job.recipe.evaluation is None and not options.reg_loss:
        raise InputError("--evaluation needs an eval_cfg. Add eval_cfg=dict(type='Evaluation', num=100).")
    report_idle_in_job(job, None)
    if job.start.checkpoint is not None:
        restore_policy(
            build_policy(job.recipe.cfg["agent_cfg"], job.spec), job.start.checkpoint, job.start.source
        )
    job = replace(job, test_name=options.test_name, regression_loss=options.reg_loss)
    return job, ("obs", "actions") if options.reg_loss else ()


def _check_extension(job: Job) -> None:
    """An interrupted run may finish without learning more. To extend a finished one for that is a mistake."""
    start, totals = job.start, job.plan.totals
    steps = totals.total_steps - start.progress.step
    is_extension = start.continues and start.source == RunFolder(job.folder).checkpoint("final")
    if is_extension and 0 < steps <= totals.warm_steps and (why := why_no_saved_replay(job)):
        raise InputError(
            f"{why} Refilling it for train_cfg.warm_steps ({totals.warm_steps:,} in total) uses up the "
            f"{steps:,} steps that are added, so nothing would be learned. Lower that, or raise total_steps."
        )


def with_demos(job: Job, fields: tuple[str, ...], dry_run: bool) -> Job:
    """Check the files, recording or converting them first where that is needed."""
    recipe, replay, cores = job.recipe, job.recipe.replay, usable_cores()
    stamps: dict[Path, tuple[int, ...]] = {}

    def prepare(memory: BufferConfig, wanted: tuple[str, ...], key: str) -> list[Path]:
        paths = prepare_demos(
            memory, job.setup, job.spec, SampleSpec(wanted), key=key, num_procs=cores, dry_run=dry_run
        )
        stamps.update({path: stamp(path) for path in paths if path not in stamps})
        return paths

    if recipe.demos is not None and fields:
        files = prepare(recipe.demos, fields, recipe.demo_key)
        job = replace(job, demo_files=files)
        if recipe.train.curriculum and job.test_name is None and files and not read_start_states(files):
            raise InputError(
                f"train_cfg.curriculum_cfg starts episodes from simulator states, but {files[0]} has none. "
                "Use raw ManiSkill demonstrations, or files that pyrl converted or recorded."
            )
    if (
        recipe.regime == "off_policy"
        and job.test_name is None
        and replay
        and (replay.buffer_filenames or replay.record)
    ):
        job = replace(job, replay_files=prepare(replay, TRANSITION_FIELDS, "replay_cfg"))
    return replace(job, file_stamps=stamps)


def estimate_memory(job: Job, fields: tuple[str, ...], local_ranks: int) -> None:
    rank, recipe = job.plan.ranks[0], job.recipe
    envs = rank.num_envs or rank.num_procs * (recipe.rollout.envs_per_proc if recipe.rollout else 0)
    row_bytes = job.spec.obs_nbytes + job.spec.action.nbytes
    each = job.setup.backend.process_bytes if job.setup else 0
    parts = {
        "processes": _RANK_BYTES + rank.num_procs * each,
        "rollout": (rank.n_steps + 3 * envs) * row_bytes,
        "replay buffer": rank.capacity * row_bytes,
        "demonstrations": recipe.demos.window_bytes(job.demo_files, job.spec, SampleSpec(fields))
        if recipe.demos and job.demo_files
        else 0,
    }
    total, installed = sum(parts.values()) * local_ranks, psutil.virtual_memory().total
    detail = ", ".join(f"{name} {format_bytes(size * local_ranks)}" for name, size in parts.items() if size)
    logger.info("Estimated memory: %s of %s (%s).", format_bytes(total), format_bytes(installed), detail)
    if total > installed:
        logger.warning("That is more than this machine has. Lower the size behind the largest part.")
