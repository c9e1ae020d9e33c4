"""Training from a data set: with no env, held-out episodes choose the best checkpoint."""

import shutil
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

import pyrl
from pyrl.data.batch import SampleSpec
from pyrl.data.buffer_config import BufferConfig
from pyrl.data.formats.writing import Episode, write_demos
from pyrl.demos.prepare import prepare_demos
from pyrl.spaces import ArraySpec, EnvSpec
from tests.data.data_set_samples import CAMERA, pictures, states, write_calvin, write_lerobot
from tests.data.demo_samples import counting_spec, labels, write_arrays, write_ours
from tests.runs import REPOSITORY, assert_same_agent, checkpoint, rows

TINY_CNN = dict(type="ResNet", depth=10, base_channels=4, num_stages=1)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PYRL_DEMO_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def chunked(path, steps, demos=(), **agent):
    buffer = dict(type="ReplayMemory", buffer_filenames=str(path), **dict(demos))
    return dict(
        agent_cfg=dict(type="ChunkedBC", action_steps=4, batch_size=16, demo_replay_cfg=buffer) | agent,
        train_cfg=dict(total_steps=steps, n_log=steps // 2, n_eval=steps // 2),
        log_cfg=dict(tensorboard=False),
    )


@pytest.mark.parametrize("capacity", [-1, 40])
def test_the_held_out_episodes_are_the_same_for_any_seed_and_are_never_learned_from(tmp_path, capacity):
    path, section = write_ours(tmp_path / "a.h5", [5] * 20), BufferConfig(held_out=0.2, capacity=capacity)

    def served(seed, held_out):
        stream = section.open_stream([path], counting_spec(), SampleSpec(), seed=seed, held_out=held_out)
        with closing(stream):
            first = labels(stream.sample(len(stream)))
            stream.rewind()
            assert labels(stream.sample(len(stream))) == first
        return set(first)

    held, learned = served(0, True), served(0, False)
    assert (len(held), len(learned), len({label // 1000 for label in held})) == (20, 80, 4)
    assert not held & learned and served(1, True) == held


def test_the_lowest_held_out_loss_chooses_model_best_and_a_resume_is_exact(tmp_path):
    # Actions that are mostly noise, so that the loss on other episodes falls and then rises.
    rng, episodes = np.random.default_rng(0), []
    for state in rng.normal(size=(6, 12, 4)).astype(np.float32):
        episodes.append(
            Episode({"state": state}, state[:, :1] + rng.normal(size=(12, 1)).astype("f4"), None, None)
        )
    write_demos(tmp_path / "a.h5", EnvSpec({"state": ArraySpec((4,), "float32")}, (-9.0,), (9.0,)), episodes)
    cfg = chunked(tmp_path / "a.h5", 100, action_steps=1, lr_schedule=None, ema_decay=None)
    cfg["train_cfg"] = dict(total_steps=100)
    pyrl.run(cfg, work_dir=tmp_path / "run", seed=0)
    losses = {row["step"]: row["held_out/loss"] for row in rows(tmp_path / "run") if "held_out/loss" in row}
    assert list(losses) == list(range(5, 101, 5))
    assert checkpoint(tmp_path / "run", "best")["progress"]["step"] == min(losses, key=losses.get) < 100
    for total in (40, 100):
        pyrl.run(
            cfg | dict(train_cfg=dict(total_steps=total)), work_dir=tmp_path / "two", seed=0, auto_resume=True
        )
    assert_same_agent(tmp_path / "run", tmp_path / "two")


@pytest.mark.data_sets
def test_a_policy_from_lerobot_video_loads_with_the_sets_own_names_and_units(tmp_path, cache):
    cfg = chunked(
        write_lerobot(tmp_path / "set"), 60, dict(held_out=0), visual_nn_cfg=TINY_CNN, ema_decay=None
    )
    pyrl.run(cfg, dry_run=True, work_dir=tmp_path / "run")
    assert not cache.exists()
    pyrl.run(cfg, work_dir=tmp_path / "run", seed=0)
    policy = pyrl.load_policy(tmp_path / "run/models/model_final.ckpt")
    obs = {"observation.state": states(2, 1), CAMERA: pictures(2, 1)}
    assert policy.inputs.keys() == obs.keys() and policy.spec.action_high == (204, 5)
    assert abs(policy.act(obs)[0, 0] - 200) < 25
    assert len(list(cache.glob("*.h5"))) == 1


@pytest.mark.data_sets
def test_a_camera_with_no_files_is_left_out_with_one_warning(tmp_path, capfd):
    shutil.rmtree(write_lerobot(tmp_path / "set") / "videos")
    pyrl.run(chunked(tmp_path / "set", 2), dry_run=True, work_dir=tmp_path / "run")
    assert capfd.readouterr().err.count(f"lists {CAMERA}, but has no file of it") == 1


def test_a_visuomotor_network_stacks_a_robomimic_files_images_and_joins_its_vectors(tmp_path):
    obs = {"front": pictures(0, 4, (32, 32)), "wrist": pictures(1, 4, (32, 32)), "wide": pictures(0, 4)}
    obs |= {"hand": states(0, 4), "joints": states(1, 4), "object": states(2, 4)}
    columns = {"actions": np.zeros((4, 2)), **{f"obs/{key}": values for key, values in obs.items()}}
    path = write_arrays(
        tmp_path / "a.hdf5", {f"data/demo_{n}/{k}": v for n in (0, 1) for k, v in columns.items()}
    )
    used = ["front", "hand", "joints", "wrist"]
    changes = {"env_cfg": None, "eval_cfg": None, "train_cfg.total_steps": 2, "log_cfg.tensorboard": False}
    changes["agent_cfg"] = dict(batch_size=4, demo_replay_cfg=dict(buffer_filenames=str(path), obs_keys=used))
    pyrl.run("bc/liftcube_rgbd", cfg_options=changes, work_dir=tmp_path / "run")
    policy = pyrl.load_policy(tmp_path / "run/models/model_best.ckpt")
    assert sorted(policy.inputs) == used and policy.actor.encoder.in_channel == 6
    features = {key: policy.act(obs | {key: obs[key] // 2 + 9}) for key in obs}
    assert sorted(key for key in obs if not np.array_equal(features[key], policy.act(obs))) == used


@pytest.mark.data_sets
@pytest.mark.parametrize(
    ("name", "keys", "episodes"),
    [
        ("zarr_pusht", ["state", "keypoint"], 20),
        ("rlds_bridge", ["state", "image_0"], -1),
        ("lerobot_gr1", ["observation.state"], -1),
    ],
)
def test_a_chunked_policy_learns_from_each_real_sample(samples, tmp_path, name, keys, episodes):
    cfg = chunked(samples / name, 40, dict(num_samples=episodes), obs_keys=keys, visual_nn_cfg=TINY_CNN)
    first, second = rows(pyrl.run(cfg, work_dir=tmp_path / "run", seed=0).work_dir)
    assert second["chunked_bc/loss"] < first["chunked_bc/loss"] and np.isfinite(second["held_out/loss"])
    assert pyrl.load_policy(tmp_path / "run/models/model_best.ckpt").inputs.keys() == set(keys)


def test_with_an_env_only_its_entries_are_imported_and_a_misfit_is_refused_first(tmp_path, cache):
    section = BufferConfig(
        buffer_filenames=str(write_calvin(tmp_path / "set")), keys_map={"robot_obs": "state"}
    )

    def prepare(width, wanted):
        spec = EnvSpec({"state": ArraySpec((width,), "float32")}, (-1.0,) * 2, (1.0,) * 2)
        return prepare_demos(section, None, spec, wanted, key="demos", num_procs=1)

    with pytest.raises(pyrl.InputError, match=r"obs/state has shape \(2,\), but the env's has \(3,\)"):
        prepare(3, SampleSpec())
    with pytest.raises(pyrl.InputError, match="it has no rewards"):
        prepare(2, SampleSpec(("obs", "actions", "rewards")))
    assert not cache.exists()
    [path] = prepare(2, SampleSpec())
    assert list(section.scan(path).obs) == ["state"] and prepare(2, SampleSpec()) == [path]


def test_an_offline_run_goes_on_online_and_its_evaluation_is_a_data_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = [sys.executable, REPOSITORY / "tools/record_mixed_pendulum.py", "demos/pendulum_mixed.hdf5"]
    assert "all: 5 episodes" in subprocess.check_output([*script, "--episodes", "5"], text=True)
    small = {"log_cfg.tensorboard": False, "agent_cfg.batch_size": 32, "train_cfg.total_steps": 10}
    scored = {"eval_cfg": dict(num=2, num_procs=1, save_traj=True)}
    pyrl.run("offline/iql_pendulum", cfg_options=small | scored, work_dir="offline", seed=0)
    small |= {
        "eval_cfg": None,
        "train_cfg.total_steps": 24,
        "train_cfg.warm_steps": 8,
        "rollout_cfg.num_procs": 1,
    }
    small["agent_cfg.demo_replay_cfg.buffer_filenames"] = "offline/eval_10/trajectory.h5"
    start = "offline/models/model_final.ckpt"
    pyrl.run("offline/iql_pendulum_online", cfg_options=small, work_dir="online", seed=0, resume_from=start)
    assert checkpoint("online")["agent"]["updates"] == 10 + 16
