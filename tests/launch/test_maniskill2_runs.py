"""The shipped configs on real ManiSkill2, at small sizes."""

import json
import subprocess
import sys
import zipfile

import pytest

from tests import runs

pytestmark = pytest.mark.maniskill2

CONFIGS = runs.REPOSITORY / "configs"
SMALL = [
    *("agent_cfg.demo_replay_cfg.record.num=2", "agent_cfg.batch_size=8", "env_cfg.camera_backend=embree"),
    *("eval_cfg.num=1", "eval_cfg.env_cfg.horizon=3", "eval_cfg.video_size=64"),
]
SMALL_QUICKSTART = [
    *SMALL,
    *("agent_cfg.clone_cfg.steps=4", "train_cfg.n_steps=24", "env_cfg.horizon=12"),
    *("rollout_cfg.num_procs=1", "rollout_cfg.envs_per_proc=1"),
]


@pytest.fixture(scope="module", autouse=True)
def one_demo_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYRL_DEMO_DIR", str(tmp_path_factory.mktemp("demos")))
        yield


def test_the_quickstart_runs_from_a_wheel(tmp_path):
    source = tmp_path / "source"
    for name in ("pyrl", "configs", "docs", "pyproject.toml", "setup.py", "README.md"):
        source.mkdir(exist_ok=True)
        subprocess.run(["cp", "-r", runs.REPOSITORY / name, source], check=True)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("pyrl-*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert "pyrl = pyrl.cli.main:main" in next(tmp_path.glob("site/*/entry_points.txt")).read_text()

    # `-m` looks in the working folder first, so this is the wheel's pyrl with the wheel's configs.
    command = [sys.executable, "-m", "pyrl", "run", "quickstart", "--json", "--cfg-options"]
    options = [*SMALL_QUICKSTART, "train_cfg.total_steps=24"]
    done = subprocess.run([*command, *options], cwd=tmp_path / "site", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "After cloning: success" in done.stderr and "After 24 steps of DAPG+PPO: success" in done.stderr
    folder = tmp_path / json.loads(done.stdout)["work_dir"]
    assert b"avc1" in (folder / "eval_24" / "videos" / "0.mp4").read_bytes()


@pytest.mark.slow
def test_five_ranks_with_fifteen_simulators_end_equal(tmp_path):
    options = [*SMALL, "train_cfg.n_steps=16", "train_cfg.total_steps=16", "eval_cfg.save_video=False"]
    options += [f"custom_imports={dict(imports=['tests.spy'], paths=[str(runs.REPOSITORY)])}"]
    flags = ["--gpu-ids", 0, 1, 2, 3, 4, "--device", "cpu", "--work-dir", "run", "--cfg-options", *options]
    done = runs.run_command(CONFIGS / "ppo_dapg.py", *flags, cwd=tmp_path, timeout=1200)
    assert done.returncode == 0, done.stderr
    totals = json.loads((tmp_path / "run" / "plan.json").read_text())["totals"]
    assert (totals["num_procs"], totals["batch_size"], runs.rows(tmp_path / "run")[0]["step"]) == (15, 40, 80)
    runs.assert_ranks_ended_equal(tmp_path / "run", 5)


@pytest.mark.slow
def test_a_users_config_runs_on_the_references_demonstrations(tmp_path, golden):
    options = [
        f"agent_cfg.demo_replay_cfg.buffer_filenames={golden / 'converted_pointcloud.h5'}",
        *("env_cfg.control_mode=pd_ee_delta_pose", "env_cfg.obs_frame=ee"),
        *("env_cfg.n_points=1200", "env_cfg.n_goal_points=50"),
        *SMALL[1:],
        *("train_cfg.total_steps=16", "rollout_cfg.num_procs=1"),
    ]
    config = golden / "five_gpu_config.py"
    done = runs.run_command(config, "--work-dir", "run", "--cfg-options", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert runs.rows(tmp_path / "run")[0]["dapg/demo_nll_loss"] > 0


@pytest.mark.slow
def test_a_run_killed_three_times_ends_with_the_same_weights(tmp_path):
    options = [*SMALL_QUICKSTART, "eval_cfg=None", "train_cfg.total_steps=288", "train_cfg.n_checkpoint=48"]
    arguments = [CONFIGS / "quickstart.py", "--seed", 4, "--auto-resume", "--cfg-options", *options]
    assert runs.run_command(*arguments, "--work-dir", "whole", cwd=tmp_path).returncode == 0
    for step in (72, 120, 216):
        process = runs.start(*arguments, "--work-dir", "killed", cwd=tmp_path)
        runs.wait_until(lambda at=step: any(row["step"] >= at for row in runs.rows(tmp_path / "killed")), 400)
        family = runs.descendants(process)
        process.kill()
        assert process.wait() == -9 and runs.survivors(family) == []
    assert runs.run_command(*arguments, "--work-dir", "killed", cwd=tmp_path).returncode == 0
    assert [row["step"] for row in runs.rows(tmp_path / "killed")] == list(range(0, 289, 24))
    runs.assert_same_agent(tmp_path / "whole", tmp_path / "killed")
