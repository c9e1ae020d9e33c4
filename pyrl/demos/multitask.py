"""Demonstrations for a run of several tasks: each task's are made as in a run of its own, and then joined."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from pyrl.data.buffer_config import BufferConfig
from pyrl.data.formats.contents import DemoFile
from pyrl.data.formats.reading import read_episodes
from pyrl.data.formats.writing import write_demos
from pyrl.demos.cache import cache_path, digest, is_made, make_once
from pyrl.errors import InputError
from pyrl.sim.multitask import with_task_id
from pyrl.sim.vec.setup import WorkerSetup
from pyrl.sim.vec.worker import Worker
from pyrl.spaces import EnvSpec

# Readies the files of one task.
Prepare = Callable[[BufferConfig, WorkerSetup, EnvSpec], list[Path]]


def prepare_tasks(
    section: BufferConfig,
    files: Sequence[DemoFile] | None,
    setup: WorkerSetup,
    spec: EnvSpec,
    prepare: Prepare,
    dry_run: bool,
) -> list[Path]:
    """`files` are those that the section names. Without them, each task's are recorded."""
    tasks, paths = setup.settings.tasks, []
    if files is not None:
        _check_files(files, tasks, setup.settings.env_name)
        paths = [file.path for file in files if file.task == setup.settings.env_name]
    for number, task in enumerate(tasks):
        own = None if files is None else [str(file.path) for file in files if file.task == task]
        if own == []:
            continue
        env_cfg = {key: value for key, value in setup.env_cfg.items() if key != "pad_tasks"}
        single = replace(setup, env_cfg=env_cfg | {"env_name": task})
        with closing(Worker(single, list)) as probe:
            own_spec = probe.spec
        for path in prepare(section.model_copy(update={"buffer_filenames": own}), single, own_spec):
            paths += _with_task_id(section.scan(path), own_spec, spec, number, dry_run)
    return paths


def _check_files(files: Sequence[DemoFile], tasks: Sequence[str], all_tasks: str) -> None:
    for file in files:
        if file.task not in (*tasks, all_tasks):
            found = f"is of {file.task}" if file.task else "does not record its task"
            raise InputError(
                f"{file.path} {found}, but env_cfg.env_name lists {', '.join(tasks)}. Name raw recordings "
                "of those tasks, or files that pyrl made from them."
            )
    covered = {file.task for file in files}
    if all_tasks not in covered and (missing := [task for task in tasks if task not in covered]):
        raise InputError(
            f"buffer_filenames has no demonstrations of {' or '.join(missing)}, which env_cfg.env_name "
            "lists. Name a file for each task."
        )


def _with_task_id(file: DemoFile, own_spec: EnvSpec, spec: EnvSpec, task: int, dry_run: bool) -> list[Path]:
    path = cache_path(f"{file.task}-task-{task}", digest(repr((file.path, file.stamp, spec, task))))
    if dry_run and not is_made(path):
        return []
    episodes = (
        replace(each, obs=with_task_id(each.obs, spec, task, (len(next(iter(each.obs.values()))),)))
        for each in read_episodes(file, own_spec.obs)
    )
    return [
        make_once(path, lambda output: write_demos(output, spec, episodes, file.origin or file.path.name))
    ]
