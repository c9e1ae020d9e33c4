"""Converting and recording in real processes, on a toy task that can be told to fail."""

import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from pyrl.config.imports import CustomImports
from pyrl.data.buffer_config import BufferConfig, Recording
from pyrl.data.formats.hdf5 import list_arrays, open_hdf5
from pyrl.data.formats.scanning import scan
from pyrl.demos.cache import cache_path, make_once
from pyrl.demos.convert import Conversion, convert
from pyrl.demos.parts import parts_for
from pyrl.demos.prepare import prepare_demos
from pyrl.demos.record import record_ready
from pyrl.errors import InputError, RunError
from pyrl.sim.make import make_env
from pyrl.sim.settings import EnvSettings
from pyrl.sim.vec.setup import RolloutConfig, WorkerSetup
from tests.data.demo_samples import CLONING, TRANSITIONS, edit_sidecar, in_order
from tests.demos.toy_task import NAME, towards_goal, write_raw
from tests.runs import REPOSITORY, descendants, survivors, wait_until, write_config

IMPORTS = CustomImports(["tests.demos.toy_task"], paths=[str(REPOSITORY)])
SEEDS = list(range(1, 9))


def setup_for(**env_options):
    return WorkerSetup({"env_name": NAME, "points": 4, **env_options}, IMPORTS)


def played(diary):
    return [int(line) for line in diary.read_text().split()] if diary.exists() else []


def command(raw, output, **env_options):
    changes = {"custom_imports.imports": IMPORTS.modules, "env_cfg": setup_for(**env_options).env_cfg}
    config = write_config(output.parent, changes)
    return [
        sys.executable,
        "-m",
        "pyrl",
        "demos",
        "convert",
        raw,
        output,
        "--config",
        config,
        "--num-procs",
        "1",
    ]


def episodes_in(path):
    """Every array of a file. Its header also has the task's arguments, by which these tests cause faults."""
    with open_hdf5(path) as file:
        return {array.path: file[array.path][()].tobytes() for array in list_arrays(file)}


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    return write_raw(tmp_path_factory.mktemp("raw") / "raw.h5", SEEDS, spoiled=[3])


@pytest.fixture(scope="module")
def undisturbed(raw, tmp_path_factory):
    output = tmp_path_factory.mktemp("undisturbed") / "out.h5"
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in raw.parent.iterdir()}
    tally = convert(scan(raw), output, setup_for(), Conversion(), num_procs=1)
    return SimpleNamespace(path=output, content=output.read_bytes(), tally=tally, inputs=before)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PYRL_DEMO_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_kept_and_dropped_episodes_are_counted_and_keep_their_order(undisturbed):
    file = scan(undisturbed.path)
    assert (undisturbed.tally.kept, undisturbed.tally.dropped, undisturbed.tally.steps) == (7, 1, file.steps)
    assert [episode.seed for episode in file.episodes] == [1, 2, 4, 5, 6, 7, 8]
    batch = in_order(undisturbed.path, TRANSITIONS)
    np.testing.assert_allclose(batch.actions, [towards_goal(state) for state in batch.obs["state"].numpy()])
    after = batch.next_obs["state"]
    np.testing.assert_allclose(batch.rewards, -(after[:, :2] - after[:, 2:4]).norm(dim=1), atol=1e-6)
    assert batch.dones.sum() == 7


def test_the_input_is_untouched_and_nothing_is_left_behind(raw, undisturbed):
    assert {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in raw.parent.iterdir()} == undisturbed.inputs
    assert list(undisturbed.path.parent.iterdir()) == [undisturbed.path]


def test_any_number_of_processes_gives_the_same_bytes(raw, undisturbed, tmp_path):
    convert(scan(raw), tmp_path / "out.h5", setup_for(), Conversion(), num_procs=3)
    assert (tmp_path / "out.h5").read_bytes() == undisturbed.content


@pytest.mark.parametrize(
    ("fault", "told"),
    [("raise", "the gripper fell off"), ("segfault", "SIGSEGV"), ("freeze", "in strike")],
)
def test_a_failing_simulator_is_replaced_and_the_file_is_the_same(
    raw, undisturbed, tmp_path, caplog, fault, told
):
    setup = setup_for(fault=fault, fault_at=8, fault_file=str(tmp_path / "struck"))
    setup = replace(setup, rollout=RolloutConfig(timeout=2.0)) if fault == "freeze" else setup
    convert(scan(raw), tmp_path / "out.h5", setup, Conversion(), num_procs=1)
    assert told in caplog.text and "Simulator 0" in caplog.text and "(seed " in caplog.text
    assert episodes_in(tmp_path / "out.h5") == episodes_in(undisturbed.path)


@pytest.mark.slow
def test_the_deadline_holds_for_a_step_and_not_for_an_episode(tmp_path, caplog):
    setup = replace(setup_for(delay=1.5), rollout=RolloutConfig(timeout=3.0))
    tally = convert(scan(write_raw(tmp_path / "raw.h5", [4])), tmp_path / "out.h5", setup, Conversion(), 1)
    assert tally.steps == 3 and "froze" not in caplog.text


def test_repeated_failure_stops_with_the_simulators_own_error_and_no_output(raw, tmp_path):
    setup = replace(setup_for(fault="raise", fault_at=1), rollout=RolloutConfig(max_restarts=1))
    with pytest.raises(RunError, match="RuntimeError: the gripper fell off$"):
        convert(scan(raw), tmp_path / "out.h5", setup, Conversion(), num_procs=1)
    assert not (tmp_path / "out.h5").exists()


def test_a_conversion_that_keeps_nothing_is_an_error(tmp_path):
    file = scan(write_raw(tmp_path / "raw.h5", [1, 2], spoiled=[1, 2]))
    with pytest.raises(InputError, match="raw.h5 has no successful episode after conversion"):
        convert(file, tmp_path / "out.h5", setup_for(), Conversion(), num_procs=1)
    assert {path.name for path in tmp_path.iterdir()} == {"raw.h5", "raw.json"}


def test_a_killed_conversion_carries_on(raw, undisturbed, tmp_path):
    diary, output = tmp_path / "diary", tmp_path / "out.h5"
    options = dict(diary=str(diary), fault="freeze", fault_at=20, fault_file=str(tmp_path / "struck"))
    with subprocess.Popen(command(raw, output, **options), cwd=REPOSITORY) as process:
        try:
            wait_until((tmp_path / "struck").exists)
            children = descendants(process)
            with pytest.raises(InputError, match="Another process is writing"):
                convert(scan(raw), output, setup_for(**options), Conversion(), num_procs=1)
        finally:
            process.send_signal(signal.SIGKILL)
    *finished, interrupted = played(diary)
    assert finished and not survivors(children) and not output.exists()
    convert(scan(raw), output, setup_for(**options), Conversion(), num_procs=1)
    assert played(diary) == [*finished, interrupted, *SEEDS[len(finished) :]]
    assert episodes_in(output) == episodes_in(undisturbed.path)


def test_too_small_a_disk_stops_it_after_the_first_episodes(raw, undisturbed, tmp_path, monkeypatch):
    setup = setup_for(diary=str(tmp_path / "diary"))
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"take about .* kB.* only 1 kB free"):
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        convert(scan(raw), tmp_path / "out.h5", setup, Conversion(), num_procs=1)
    assert len(played(tmp_path / "diary")) < len(SEEDS) and not (tmp_path / "out.h5").exists()


@pytest.mark.slow
@pytest.mark.parametrize("blocks", [4, 40], ids=["a part", "the joined file"])
def test_a_disk_that_fills_up_gives_a_plain_message(raw, tmp_path, blocks):
    limited = ["sh", "-c", f'ulimit -f {blocks}; exec "$@"', "sh", *command(raw, tmp_path / "out.h5")]
    outcome = subprocess.run(limited, cwd=REPOSITORY, capture_output=True, text=True)
    assert outcome.returncode == 1 and "the disk is full" in outcome.stderr, outcome.stderr
    assert "Traceback" not in outcome.stderr and not (tmp_path / "out.h5").exists()


def test_runs_that_start_together_convert_once(raw, undisturbed, tmp_path, cache):
    setup = setup_for(diary=str(tmp_path / "diary"))
    spec = make_env(setup.env_cfg).spec

    def prepare(names, **options):
        memory = BufferConfig(buffer_filenames=names)
        return prepare_demos(memory, setup, spec, CLONING, key="demos", num_procs=1, **options)

    assert prepare(str(raw), dry_run=True) == [] and not cache.exists()
    # File locks belong to an open file, so threads contend for them as processes do.
    with ThreadPoolExecutor(4) as runs:
        results = list(runs.map(prepare, [str(raw)] * 4))
    (converted,) = cache.glob("*.h5")
    assert results == [[converted]] * 4 and episodes_in(converted) == episodes_in(undisturbed.path)
    assert prepare([str(raw), str(cache)]) == [converted]
    assert played(tmp_path / "diary") == SEEDS


def test_a_raw_file_of_another_task_is_refused_before_any_simulator(raw, tmp_path):
    with pytest.raises(InputError, match=f"env_name is '{NAME}', but env_cfg.env_name is 'Other-v0'"):
        convert(scan(raw), tmp_path / "out.h5", WorkerSetup({"env_name": "Other-v0"}), Conversion(), 1)


def test_a_users_expert_is_recorded_on_first_use_and_cached(tmp_path, cache, undisturbed):
    setup = setup_for(diary=str(tmp_path / "diary"))
    spec = make_env(setup.env_cfg).spec

    def prepare(dry_run=False, **keys):
        memory = BufferConfig(**{"record": dict(num=3, seed=5, noise=0.1), **keys})
        return prepare_demos(memory, setup, spec, CLONING, key="demos", num_procs=2, dry_run=dry_run)

    (path,) = prepare()
    assert prepare() == [path] and path.parent == cache and scan(path).origin.startswith("scripted")
    assert [episode.seed for episode in scan(path).episodes] == [5, 6, 7]
    assert played(tmp_path / "diary").count(5) == 1
    assert prepare(dry_run=True, record=dict(num=4, seed=5, noise=0.1)) == []
    assert prepare(buffer_filenames=str(undisturbed.path)) == [undisturbed.path]
    # Cloning gets the expert's clean actions, and a learner of dynamics those that were executed.
    clean, executed = in_order(path), in_order(path, TRANSITIONS)
    np.testing.assert_allclose(clean.actions, [towards_goal(state) for state in clean.obs["state"].numpy()])
    moved = (executed.next_obs["state"] - executed.obs["state"])[:, :2]
    np.testing.assert_allclose(moved, 0.25 * executed.actions, atol=1e-6)
    assert (clean.actions != executed.actions).any()


def test_an_expert_that_mostly_fails_is_not_passed_over_in_silence(tmp_path, caplog):
    tally = record_ready(tmp_path / "out.h5", setup_for(horizon=2), Recording(num=3), num_procs=1)
    assert tally.kept == 3 and tally.dropped > 3 and "lengthen env_cfg.horizon" in caplog.text


def test_a_mistyped_attempt_leaves_the_parts_of_an_interrupted_one(tmp_path):
    part = tmp_path / ".out.h5.parts" / "first" / "0.h5"
    part.parent.mkdir(parents=True)
    part.touch()
    with pytest.raises(InputError), parts_for(tmp_path / "out.h5", "second"):
        raise InputError("no such control_mode")
    assert part.exists() and not (part.parent.parent / "second").exists()


def prepared(setup, **keys):
    spec = make_env(setup.env_cfg).spec
    return prepare_demos(BufferConfig(**keys), setup, spec, CLONING, key="demos", num_procs=1)


def test_a_cache_beside_its_source_doubles_no_episode(cache):
    write_raw(cache / "raw.h5", [1, 2])
    for horizon in (12, 11):
        (path,) = prepared(setup_for(horizon=horizon), buffer_filenames=str(cache))
        assert len(scan(path).episodes) == 2
    assert len(list(cache.glob("*.h5"))) == 3


def test_a_truncated_cache_file_is_made_again(cache, caplog):
    (path,) = prepared(setup_for(), record=dict(num=2))
    whole = path.read_bytes()
    path.write_bytes(whole[:3000])
    assert prepared(setup_for(), record=dict(num=2)) == [path]
    assert path.read_bytes() == whole and "made again" in caplog.text


def test_a_cached_recording_whose_json_is_lost_is_made_again(cache):
    path = make_once(cache_path("raw", "0" * 12), write_raw)
    path.with_suffix(".json").unlink()
    assert len(scan(make_once(path, write_raw)).episodes) == 8


def test_a_file_keeps_the_tasks_arguments_and_they_are_compared(tmp_path, caplog):
    path = tmp_path / "out.h5"
    record_ready(path, setup_for(), Recording(num=1), num_procs=1)
    prepared(setup_for(), buffer_filenames=str(path))
    assert "was made with" not in caplog.text
    prepared(setup_for(delay=0.0), buffer_filenames=str(path))
    assert "out.h5 was made with the task's default delay, and env_cfg has delay=0.0" in caplog.text


def test_a_recording_cannot_set_pyrls_own_keys_and_a_wrong_argument_is_blamed_on_it(tmp_path):
    path = write_raw(tmp_path / "raw.h5", [1])
    arguments = dict(extra_wrappers=dict(type="Absent"), num_envs=1024, points="many")
    edit_sidecar(path, lambda document: document["env_info"].update(env_kwargs=arguments))
    options = EnvSettings.from_cfg(setup_for().env_cfg).options_as_recorded(scan(path).episodes[0].arguments)
    assert options == dict(points="many")
    with pytest.raises(
        InputError, match="raw.h5 is replayed with the arguments of its .*fixed in .*raw.json"
    ):
        convert(scan(path), tmp_path / "out.h5", setup_for(), Conversion(), num_procs=1)
