"""Checks that the algorithm, the plan and the checkpoint fit together, and shows the plan."""

import logging
import pickle

from pyrl.agents.base import Algorithm, Context
from pyrl.engine.checkpoint import Checkpoint, require_plain
from pyrl.engine.job import Job
from pyrl.engine.plan import check_sizes_fit, plan_table
from pyrl.engine.restore import (
    changed_identity,
    changed_settings,
    warn_of_changes,
    warn_of_other_bounds,
)
from pyrl.engine.runners import why_no_saved_replay
from pyrl.errors import InputError, Problems
from pyrl.launch.idle_keys import report_idle_keys
from pyrl.policies.base import check_acting

logger = logging.getLogger(__name__)


def check_job(job: Job, has_children: bool = False) -> None:
    """`has_children` says that the ranks will be processes of their own."""
    start, is_test = job.start, job.test_name is not None
    if isinstance(start.checkpoint, Checkpoint):
        # A run that continues has had its whole config compared already.
        changes = (
            changed_identity(start.checkpoint, job.spec)
            if start.continues
            else changed_settings(start.checkpoint, job.config.written, job.spec, is_test)
        )
        warn_of_changes(changes, start.source)
        if job.config.setup is not None:
            warn_of_other_bounds(start.checkpoint, job.spec, start.source)
    if has_children:
        _check_importable(job)
    if is_test:
        _check_evaluation(job)
    report_idle_keys(job, None if is_test else _check_training(job))
    logger.info("%s", plan_table(job.config, job.plan))
    for note in () if is_test else job.plan.notes:
        logger.info("Note: %s", note)


def has_ended(job: Job) -> bool:
    """Whether the run that --auto-resume found has nothing left to do."""
    progress = job.start.progress
    has_ended = _continues_from_final(job) and progress.has_ended(job.plan.totals.total_steps)
    if has_ended:
        logger.info(
            "The run ended at step %s. Raise train_cfg.total_steps to extend it.", f"{progress.step:,}"
        )
    return has_ended


def _check_training(job: Job) -> Algorithm:
    """Builds the algorithm once on the CPU, since only that shows whether its networks fit the env."""
    if job.regression_loss:
        raise InputError("--reg-loss reports a checkpoint's loss on demonstrations. Add --evaluation.")
    problems = Problems()
    with problems.gather():
        check_sizes_fit(job.config, job.plan)
        _check_extension(job)
        _warn_of_cut_episodes(job)
    with problems.gather():
        algorithm = job.build_algorithm(Context(job.spec, has_demos=job.config.demos is not None))
        name = type(algorithm).__name__
        require_plain(algorithm.extra_state(), f"{name}.extra_state")
        algorithm.check_state_is_saved()
        if algorithm.runner != "offline":
            check_acting(algorithm.policy, algorithm.explore, f"{name}.explore", "actions", "state", "extras")
        if algorithm.needs_checkpoint and job.start.checkpoint is None:
            problems.add(
                f"{name} has no base policy. Clone one with agent_cfg.clone_cfg=dict(steps=10000), or name a "
                "checkpoint of its base_cfg with --resume-from."
            )
        replay = job.config.replay
        if algorithm.spec != job.spec and replay and (replay.buffer_filenames or replay.record):
            problems.add(f"replay_cfg cannot be filled from files for {name}. Remove those keys.")
        if algorithm.needs_demos and job.config.demos is None:
            problems.add(
                "This agent learns from demonstrations, but agent_cfg.demo_replay_cfg is missing. Add it."
            )
    problems.raise_if_any()
    return algorithm


def _check_evaluation(job: Job) -> None:
    config, start = job.config, job.start
    if job.regression_loss and config.demos is None:
        raise InputError("--reg-loss needs demonstrations. Add agent_cfg.demo_replay_cfg.")
    if config.evaluation is None and not job.regression_loss:
        raise InputError("--evaluation needs an eval_cfg. Add eval_cfg=dict(type='Evaluation', num=100).")
    if start.checkpoint is not None:
        job.build_policy()


def _warn_of_cut_episodes(job: Job) -> None:
    config, totals, horizon = job.config, job.plan.totals, job.spec.horizon
    if not (config.resumes_at_checkpoints and config.rollout and horizon):
        return
    envs = sum(rank.count_envs(config) for rank in job.plan.ranks)
    periods = {"n_checkpoint": totals.n_checkpoint, "n_eval": config.evaluation and totals.n_eval}
    for key, period in periods.items():
        if period and period < min(envs * horizon, totals.total_steps):
            logger.warning(
                "With train_cfg.exact_resume, train_cfg.%s cuts the episodes off after %d of their %d steps. "
                "Raise it to well above %s in total.",
                *(key, period // envs, horizon, f"{envs * horizon:,}"),
            )


def _check_extension(job: Job) -> None:
    """An interrupted run may finish without learning more. To extend a finished one for that is a mistake."""
    progress, totals = job.start.progress, job.plan.totals
    steps = totals.total_steps - progress.step
    is_extension = _continues_from_final(job) and not progress.has_ended(totals.total_steps)
    if is_extension and steps <= totals.warm_steps and (why := why_no_saved_replay(job)):
        raise InputError(
            f"{why} Refilling it for train_cfg.warm_steps ({totals.warm_steps:,} in total) uses up the "
            f"{steps:,} steps that are added, so nothing would be learned. Lower that, or raise total_steps."
        )


def _check_importable(job: Job) -> None:
    for found in (job.config.algorithm, *(kind for kind, _ in job.config.hooks)):
        try:
            if found.__module__ != "__main__" and pickle.dumps(found):
                continue
        except (pickle.PicklingError, AttributeError):
            pass
        raise InputError(
            f"Each of several ranks must import {found.__name__}, but it is not defined at the top of a "
            "module. Move it to one that custom_imports names."
        )


def _continues_from_final(job: Job) -> bool:
    return job.start.continues and job.start.source == job.folder.checkpoint("final")
