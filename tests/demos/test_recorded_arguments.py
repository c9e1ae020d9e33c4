"""A recording's own task arguments hold wherever its scene is built again."""

import json
from contextlib import closing

import h5py
import numpy as np
import pytest

from pyrl.data.buffer_config import Augmentation, BufferConfig, Recording
from pyrl.data.formats.scanning import scan
from pyrl.data.formats.writing import write_raw_episode
from pyrl.demos.augment import augment
from pyrl.demos.convert import Conversion, conversion_hash, convert, read_sources, replay
from pyrl.demos.episode_recorder import EpisodeRecorder
from pyrl.demos.merge import merge
from pyrl.demos.prepare import prepare_demos, read_start_states
from pyrl.demos.record import record_raw
from pyrl.engine.hooks.curriculum import CurriculumConfig, ReverseCurriculum
from pyrl.errors import InputError
from pyrl.sim.make import make_env
from pyrl.sim.settings import EnvSettings
from pyrl.sim.vec.setup import WorkerSetup
from pyrl.sim.vec.stepper import Stepper
from pyrl.utils.processes import memory_file
from tests.data.demo_samples import CLONING, edit_sidecar

pytestmark = pytest.mark.maniskill2

CLOUD = dict(obs_mode="pointcloud", n_points=16, camera_backend="embree", reward_mode="sparse")


@pytest.fixture(scope="module")
def cabinets(tmp_path_factory):
    """The env_cfg of all cabinets, and a file for each drawer of one, laid out as the official set is."""
    from tests.sim.maniskill2.stand_ins import write_stand_ins

    folder = tmp_path_factory.mktemp("cabinets")
    env_cfg, paths = write_stand_ins(folder / "assets")["drawer"] | CLOUD, []
    for link in (0, 1):
        arguments = dict(model_ids=["1001"], fixed_target_link_idx=link)
        with closing(make_env(env_cfg | arguments)) as env:
            recorder, task = EpisodeRecorder(env, seed=3), env.native
            for step in range(4):
                task.cabinet.set_qpos(
                    np.eye(3)[task.target_joint_idx_q] * task.target_qpos * (step > 0) * 1.05
                )
                info = recorder.step(np.zeros(env.spec.action.shape)).info
        assert info["success"]
        paths.append(folder / "set" / "1001" / f"link_{link}" / "trajectory.h5")
        paths[-1].parent.mkdir(parents=True)
        with h5py.File(paths[-1], "w") as file:
            write_raw_episode(file.create_group("traj_0"), recorder.episode())
        kwargs = dict(arguments, control_mode=env_cfg["control_mode"], asset_root="/on/another/machine")
        flags = {key: bool(info[key]) for key in ("success", "open_enough", "cabinet_static")}
        document = dict(
            env_info=dict(env_id=env_cfg["env_name"], env_kwargs=kwargs),
            episodes=[dict(episode_id=0, episode_seed=3, info=flags)],
        )
        paths[-1].with_suffix(".json").write_text(json.dumps(document))
    return env_cfg, paths


@pytest.mark.slow
def test_each_file_is_converted_and_started_from_with_its_own_drawer(cabinets, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PYRL_DEMO_DIR", str(tmp_path))
    env_cfg, paths = cabinets
    env, memory = make_env(env_cfg), BufferConfig(buffer_filenames=str(paths[0].parents[2]))
    made = prepare_demos(memory, WorkerSetup(env_cfg), env.spec, CLONING, key="demos", num_procs=1)
    assert caplog.text.count("was made with fixed_target_link_idx") == 1
    targets = []
    for path in made:
        with h5py.File(path) as file:
            assert file["traj_0/rewards"][-1] == 1
            targets.append(file["traj_0/obs/state"][0][-3:])
    assert targets[0][2] - targets[1][2] == pytest.approx(0.4 * 0.8, abs=0.01)

    merge(tmp_path / "both.h5", made)
    with closing(ReverseCurriculum(CurriculumConfig(), read_start_states([tmp_path / "both.h5"]))) as plan:
        stepper, seen = Stepper([env], range(1), 1, memory_file("slots"), {}, plan.starts), {}
        for seed in range(4):
            stepper.reset([0], seed)
            seen[plan.starts.choose(int(stepper.buffers.seeds[0])).demo] = stepper.buffers.obs["state"][
                0, -3:
            ].copy()
    np.testing.assert_allclose([seen[0], seen[1]], targets, atol=1e-5)
    with pytest.raises(InputError, match="joins recordings whose tasks had different arguments"):
        convert(scan(tmp_path / "both.h5"), tmp_path / "out.h5", WorkerSetup(env_cfg), Conversion(), 1)


def test_an_episode_that_the_replay_contradicts_is_dropped_unless_a_person_marked_it(cabinets, caplog):
    env_cfg, paths = cabinets
    env, file = make_env(env_cfg | dict(model_ids=["1001"], fixed_target_link_idx=0)), scan(paths[1])
    (source,) = read_sources(file, file.episodes, keep_failed=False, with_states=True)
    assert replay(env, source) is None and "succeed in none of their states" in caplog.text
    assert not replay(env, source._replace(keep_failed=True)).success.any()
    source.entry.last_flags["open_enough"] = False
    try:
        assert replay(env, source).success[-1] and "taken for a person's" in caplog.text
    finally:
        source.entry.last_flags["open_enough"] = True


@pytest.mark.slow
def test_retracing_keeps_the_recorded_arguments_and_they_are_hashed(tmp_path):
    setup = WorkerSetup(dict(env_name="PickCube-v0", obs_mode="state", control_mode="pd_ee_delta_pose"))
    recorded = WorkerSetup(setup.env_cfg | dict(obj_init_rot_z=False))
    record_raw(raw := tmp_path / "raw.h5", recorded, Recording(num=1), num_procs=1)
    augment(scan(raw), tmp_path / "out.h5", setup, Augmentation(copies=2), num_procs=1)
    first, carried_over = read_start_states([tmp_path / "out.h5"])
    assert first.arguments == dict(obj_init_rot_z=False)
    np.testing.assert_allclose(carried_over.states[0][16:20], [1, 0, 0, 0], atol=1e-6)
    before = conversion_hash(scan(raw), setup, Conversion())
    edit_sidecar(raw, lambda document: document["env_info"]["env_kwargs"].update(obj_init_rot_z=True))
    assert conversion_hash(scan(raw), setup, Conversion()) != before


@pytest.mark.parametrize(
    ("own", "recorded", "used"),
    [
        (dict(goal=(1, 2)), dict(goal=[1, 2]), None),
        (dict(force=2, mass=3), dict(force=1), dict(force=1, mass=3)),
        (dict(model_ids=["7"], mass=3), {}, dict(mass=3)),
        (dict(model_ids=["7"]), None, None),
        (dict(asset_root="here"), dict(asset_root="/absent"), None),
        ({}, dict(asset_root="/absent", model_json="val.json"), dict(model_json="val.json")),
        (dict(asset_root="here"), dict(asset_root="/"), dict(asset_root="/")),
        ({}, dict(num_envs=1024, sim_backend="gpu", shader_dir="rt", camera_cfgs=dict(width=9)), None),
    ],
)
def test_which_arguments_hold(own, recorded, used):
    assert EnvSettings.from_cfg(dict(own, env_name="Any-v0")).options_as_recorded(recorded) == used
