"""The shipped ManiSkill3 configs, shrunk, from the first demonstration to the last video."""

import imageio_ffmpeg
import numpy as np
import pytest

import pyrl
from pyrl.doctor.checks import check_maniskill3
from tests.runs import rows, run_command

pytestmark = pytest.mark.maniskill3

SMALL = {
    "agent_cfg.demo_replay_cfg.record.num": 1,
    "agent_cfg.batch_size": 8,
    "agent_cfg.num_epoch": 1,
    "train_cfg.n_steps": 16,
    "train_cfg.total_steps": 32,
    "env_cfg.horizon": 30,
    "eval_cfg.num": 1,
    "eval_cfg.env_cfg.horizon": 4,
    "eval_cfg.video_size": 64,
    "log_cfg.tensorboard": False,
}


@pytest.fixture(autouse=True)
def one_simulator_at_a_time(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")


def test_the_quick_start_trains_in_processes_and_films(tmp_path):
    options = {**SMALL, "agent_cfg.clone_cfg": None}
    result = pyrl.run("maniskill3/quickstart", work_dir=tmp_path / "run", device="cpu", cfg_options=options)
    assert result.step == 32 and result.evaluation["num"] == 1
    video = imageio_ffmpeg.read_frames(str(tmp_path / "run/eval_32/videos/0.mp4"))
    assert next(video)["size"] == (64, 64)
    frames = [np.frombuffer(frame, np.uint8) for frame in video]
    assert len(frames) == 5 and frames[0].std() > 20


def test_the_gpu_config_trains_from_point_clouds_on_the_cpu_backend(tmp_path):
    # Each process that draws takes long over its first picture, so none records or evaluates here.
    options = {
        **SMALL,
        "agent_cfg.demo_replay_cfg": None,
        "env_cfg.n_points": 64,
        "env_cfg.horizon": 10,
        "rollout_cfg.num_envs": 8,
        "train_cfg.n_eval": None,
        "eval_cfg": None,
    }
    result = pyrl.run(
        "maniskill3/gpu_pointcloud", work_dir=tmp_path / "run", device="cpu", cfg_options=options
    )
    last = rows(tmp_path / "run")[-1]
    assert result.step == 32 and last["env/lens_mean"] == 10 and last["grad/visual_grad"] > 0


def test_the_doctor_steps_the_simulator():
    assert check_maniskill3(None).status == "ok"


@pytest.mark.gpu
@pytest.mark.parametrize("config", ["gpu_state", "gpu_pointcloud"])
def test_the_gpu_configs_run_on_a_gpu(tmp_path, config):
    sizes = {**SMALL, "rollout_cfg.num_envs": 16, "train_cfg.n_steps": 512, "train_cfg.total_steps": 1024}
    options = [f"{key}={value}" for key, value in sizes.items()]
    done = run_command(
        f"maniskill3/{config}",
        "--device",
        "cuda",
        "--work-dir",
        "run",
        "--cfg-options",
        *options,
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stderr
    assert rows(tmp_path / "run")[-1]["train/num_episodes"] == 16
