"""`pyrl run` from top to bottom: check the config, find the start, plan, ready the data, run the ranks."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

from pyrl.config.load import ConfigSource, config_name, load_config_and_files
from pyrl.engine.hooks.base import RunResult
from pyrl.engine.plan import make_plan
from pyrl.launch.check_config import check_config
from pyrl.launch.options import RunOptions
from pyrl.launch.session import Session, open_session
from pyrl.launch.teacher import teacher_stage, trains_a_teacher
from pyrl.utils.logs import muted

if TYPE_CHECKING:
    from pyrl.engine.job import Job
    from pyrl.launch.work_dir import WorkDir
    from pyrl.policies.base import Policy

logger = logging.getLogger(__name__)


def run(source: ConfigSource, options: RunOptions) -> RunResult:
    """Under torchrun every rank runs this, and `agree` stops them all if a step fails on one."""
    with open_session(options) as session:
        return _run(source, session)


def _run(source: ConfigSource, session: Session) -> RunResult:
    job, work_dir = checked_job(source, session)
    from pyrl.launch.check_job import has_ended
    from pyrl.launch.data import prepare_data, with_data
    from pyrl.launch.ending import log_ending
    from pyrl.launch.ranks import run_ranks

    if has_ended(job):
        return job.result(job.start.progress.step)

    dry_run = session.options.dry_run
    session.agree(lambda: work_dir.check(job), leader_only=True)
    data = session.agree(lambda: prepare_data(job, len(session.placements), dry_run), repeats=False)
    if dry_run:
        return RunResult(job.plan.to_dict())

    folder, log_path = session.agree(lambda: work_dir.open(job), leader_only=True)
    session.log.write_to(log_path)
    job = with_data(replace(job, folder=folder), data)
    if job.teacher is not None:
        logger.info("First the teacher is trained, in %s.", folder.teacher.path)
        with teacher_stage(job, session) as stage:
            _run(*stage)
        job = replace(job, teacher=folder.teacher.checkpoint("final"))
    result = run_ranks(job, session)
    log_ending(job, result)
    return result


def checked_job(source: ConfigSource, session: Session) -> tuple["Job", "WorkDir"]:
    options = session.options
    cfg, config_files = session.agree(lambda: load_config_and_files(source, options.cfg_options))
    config, spec = session.agree(lambda: check_config(cfg, session))
    # These need torch, which has loaded while the check built its envs.
    from pyrl.engine.job import Job
    from pyrl.launch.check_job import check_job
    from pyrl.launch.work_dir import WorkDir

    work_dir = WorkDir(options, config, config_name(source), config_files, session.cleanup)
    folder, start = session.agree(work_dir.find_start, leader_only=True)
    plan = make_plan(config, session.ranks(config.setup), start.progress.schedule_factor)
    test_name = options.test_name if options.evaluation else None
    job = Job(config, spec, plan, folder, start, test_name, options.reg_loss)
    if session.agree(lambda: trains_a_teacher(job)):
        # A real run says all this when the teacher's stage begins.
        with nullcontext() if options.dry_run else muted(), teacher_stage(job, session) as stage:
            logger.info("The teacher's stage, from teacher_cfg:")
            job = replace(job, teacher=_untrained_teacher(*stage))
            logger.info("The student's stage:")
    session.agree(lambda: check_job(job, has_children=plan.world_size > session.size))
    return job, work_dir


def _untrained_teacher(cfg: ConfigSource, session: Session) -> "Policy":
    """Checks the teacher's whole run. Its policy then shows whether the student will be able to use it."""
    from pyrl.agents.build import build_policy
    from pyrl.launch.data import prepare_data

    job, work_dir = checked_job(cfg, session)
    session.agree(lambda: work_dir.check(job), leader_only=True)
    session.agree(lambda: prepare_data(job, len(session.placements), dry_run=True))
    return build_policy(job.config.algorithm, job.config.agent, job.spec)
