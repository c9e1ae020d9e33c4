"""`teacher_cfg`: an earlier stage, which trains the teacher as an ordinary run in its student's folder."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pyrl.config.load import SHARED_WITH_TEACHER, TEACHER
from pyrl.config.overrides import merge
from pyrl.config.schema import Cfg, check_value, no_effect
from pyrl.errors import InputError
from pyrl.launch.session import Session
from pyrl.spaces import task_arguments

if TYPE_CHECKING:
    from pyrl.engine.job import Job


def trains_a_teacher(job: "Job") -> bool:
    config = job.config
    if config.written.get(TEACHER) is None or job.test_name is not None:
        return False
    if not hasattr(config.agent, "teacher"):
        raise InputError(
            f"{TEACHER} trains a teacher, but {config.algorithm.__name__} learns from none. Remove it, or "
            "use DAgger."
        )
    if config.agent.teacher is not None:
        no_effect(TEACHER, because="agent_cfg.teacher names a trained one", cfg=config.written)
    return config.agent.teacher is None


@contextmanager
def teacher_stage(job: "Job", session: Session) -> Iterator[tuple[Cfg, Session]]:
    """The teacher's config and session. Its errors say that they are the teacher's."""
    options = replace(
        session.options,
        cfg_options=(),
        work_dir=job.folder.teacher.path,
        with_agent_type=False,
        agent_type_first=False,
        dev=False,
        resume_from=None,
        resume_keys_map=(),
        seed=job.start.progress.seed,
        hooks=(),
    )
    log_path, level = session.log.path, session.log.console_level
    # A rank narrows its cores to its share, which the student's rank would then divide again.
    cpus, rescue = os.sched_getaffinity(0), session.guard.rescue
    cfg = _teacher_config(job)
    try:
        with ExitStack() as cleanup:
            yield cfg, replace(session, options=options, cleanup=cleanup)
    except InputError as error:
        raise InputError(f"In {TEACHER}: {error}") from error
    finally:
        session.log.path, session.log.console_level = log_path, level
        os.sched_setaffinity(0, cpus)
        session.guard.rescue = rescue


def _teacher_config(job: "Job") -> Cfg:
    """The task is written once, for the student."""
    student, setup = job.config.written, job.config.setup
    own = check_value(student[TEACHER], dict, TEACHER)
    shared: dict[str, Any] = {key: student[key] for key in ("custom_imports", "log_level") if key in student}
    if setup is not None:
        shared["env_cfg"] = task_arguments(setup.settings.simulator_options, with_looks=False) | {
            key: value for key, value in student["env_cfg"].items() if key in SHARED_WITH_TEACHER
        }
    return merge(shared, own)
