"""`pyrl run` from top to bottom: check the config, find the start, plan, ready the data, run the ranks."""

from dataclasses import replace
from typing import TYPE_CHECKING

from pyrl.config.load import ConfigSource, config_name, load_config_and_files
from pyrl.engine.hooks.base import RunResult
from pyrl.engine.plan import make_plan
from pyrl.launch.check_config import check_config
from pyrl.launch.options import RunOptions
from pyrl.launch.session import Session, open_session

if TYPE_CHECKING:
    from pyrl.engine.job import Job
    from pyrl.launch.work_dir import WorkDir


def run(source: ConfigSource, options: RunOptions) -> RunResult:
    """Under torchrun every rank runs this, and `agree` stops them all if a step fails on one."""
    with open_session(options) as session:
        job, work_dir = checked_job(source, session)
        from pyrl.launch.check_job import has_ended
        from pyrl.launch.data import prepare_data, with_data
        from pyrl.launch.ending import log_ending
        from pyrl.launch.ranks import run_ranks

        if has_ended(job):
            return job.result(job.start.progress.step)

        session.agree(lambda: work_dir.check(job), leader_only=True)
        data = session.agree(
            lambda: prepare_data(job, len(session.placements), options.dry_run), repeats=False
        )
        if options.dry_run:
            return RunResult(job.plan.to_dict())

        folder, log_path = session.agree(lambda: work_dir.open(job), leader_only=True)
        session.log.write_to(log_path)
        job = with_data(replace(job, folder=folder), data)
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
    session.agree(lambda: check_job(job, has_children=plan.world_size > session.size))
    return job, work_dir
