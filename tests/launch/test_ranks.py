"""Real launches through tools/run_rl.py: several ranks, signals and kills."""

import json
import signal
from contextlib import ExitStack, suppress

import psutil
import pytest

import pyrl
from tests import runs
from tests.toys import write_reach_demos

ENDLESS = {"train_cfg.total_steps": 1e9}
TWO_RANKS = ("--gpu-ids", 0, 1, "--device", "cpu")


@pytest.fixture
def start_endless_run(tmp_path):
    with ExitStack() as stack:

        def start(*flags):
            process = runs.start(
                runs.write_config(tmp_path, ENDLESS), "--work-dir", "run", *flags, cwd=tmp_path
            )
            stack.callback(process.kill)
            runs.wait_until(lambda: len(runs.rows(tmp_path / "run")) >= 2 or process.poll() is not None)
            return process

        yield start


def _q_critic():
    network = dict(type="LinearMLP", mlp_spec=["obs_shape + action_shape", 16, 1], norm_cfg=None)
    return dict(type="ContinuousCritic", nn_cfg=network, optim_cfg=dict(type="Adam", lr=1e-3))


def algorithm(name, demo_file):
    demos = dict(type="ReplayMemory", buffer_filenames=demo_file)
    actor = runs.toy_config()["agent_cfg"]["actor_cfg"]
    agent = dict(_delete_=True, type=name, actor_cfg=actor, batch_size=9, demo_replay_cfg=demos)
    common = {"scale_cfg": dict(sizes="total", schedule="total"), "rollout_cfg.num_procs": 2}
    if name == "PPO":
        train = dict(n_steps=49, total_steps=98)
        return {**common, "agent_cfg": dict(batch_size=9, demo_replay_cfg=demos), "train_cfg": train}
    if name == "BC":
        return {**common, "agent_cfg": agent, "train_cfg": dict(n_steps=0, n_updates=49, total_steps=98)}
    actor["head_cfg"]["type"] = "TanhGaussianHead"
    agent |= dict(critic_cfg={**_q_critic(), "num_heads": 2}, alpha_optim_cfg=dict(type="Adam", lr=1e-3))
    agent |= (
        dict(discriminator_cfg=_q_critic(), discriminator_batch_size=8)
        if name == "GAIL"
        else dict(demo_ratio=0.5)
    )
    train = dict(n_steps=7, warm_steps=14, total_steps=98, n_log=49, save_replay=name == "SAC")
    return {
        **common,
        "agent_cfg": agent,
        "train_cfg": train,
        "replay_cfg": dict(type="ReplayMemory", capacity=500),
    }


@pytest.mark.parametrize(
    "name", ["PPO", *(pytest.param(n, marks=pytest.mark.slow) for n in ("BC", "SAC", "GAIL"))]
)
def test_two_ranks_end_equal_and_resume(tmp_path, name):
    changes = algorithm(name, write_reach_demos(tmp_path / "demos.h5"))
    cfg = runs.toy_config({**changes, **runs.SPYING, "eval_cfg": {**runs.EVALUATION, "num": 1}})
    flags = dict(work_dir=tmp_path / "run", gpu_ids=[0, 1], device="cpu", auto_resume=True)
    assert pyrl.run(cfg, **flags).evaluation["num"] == 1
    pyrl.run(cfg, cfg_options={"train_cfg.total_steps": 150}, **flags)
    runs.assert_ranks_ended_equal(tmp_path / "run", 2)
    assert [row["step"] for row in runs.rows(tmp_path / "run")][:2] == [49, 98]
    assert runs.rows(tmp_path / "run")[-1]["step"] == 150


def test_cloning_resumes_bit_for_bit(tmp_path):
    cfg = runs.toy_config(algorithm("BC", write_reach_demos(tmp_path / "demos.h5")))
    del cfg["env_cfg"]
    pyrl.run(cfg, work_dir=tmp_path / "whole", seed=0)
    pyrl.run(cfg, work_dir=tmp_path / "parts", seed=0, cfg_options=["train_cfg.total_steps=49"])
    pyrl.run(cfg, work_dir=tmp_path / "parts", auto_resume=True)
    runs.assert_same_agent(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize(
    ("number", "flags"),
    [
        (signal.SIGINT, ()),
        (signal.SIGUSR1, ()),
        (signal.SIGHUP, ()),
        pytest.param(signal.SIGTERM, TWO_RANKS, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_signal_saves_the_last_iteration_and_leaves_nothing(start_endless_run, tmp_path, number, flags):
    process = start_endless_run(*flags)
    family = runs.descendants(process)
    # As a scheduler does, every process gets it.
    for member in (process, *family):
        # The first to get it may have ended the others by now.
        with suppress(psutil.NoSuchProcess):
            member.send_signal(number)
    assert process.wait(30) == 128 + number
    assert runs.survivors(family) == [] and "Traceback" not in (tmp_path / "output.txt").read_text()
    (saved,) = (tmp_path / "run" / "models").glob("*.ckpt")
    assert int(saved.stem.removeprefix("model_")) >= runs.rows(tmp_path / "run")[-1]["step"]


@pytest.mark.slow
def test_a_killed_rank_is_named_and_the_last_iteration_saved(start_endless_run, tmp_path):
    process = start_endless_run(*TWO_RANKS)
    family = runs.descendants(process)
    max((member for member in family if member.ppid() == process.pid), key=lambda rank: rank.pid).kill()
    assert process.wait(30) == 1 and len(family) == 4 and runs.survivors(family) == []
    assert "Rank 1 was killed by SIGKILL" in (tmp_path / "output.txt").read_text()
    assert list((tmp_path / "run" / "models").glob("*.ckpt"))


@pytest.mark.slow
def test_a_broken_simulator_ends_all_ranks_with_its_traceback(tmp_path):
    config = runs.write_config(tmp_path, {"env_cfg.fault": "raise", "rollout_cfg.max_restarts": 0})
    done = runs.run_command(config, *TWO_RANKS, cwd=tmp_path)
    assert done.returncode == 1 and done.stderr.rstrip().endswith("RuntimeError: the gripper fell off")


def test_a_dry_run_prints_only_the_plan_and_writes_nothing(tmp_path):
    config = runs.write_config(tmp_path)
    config.write_text(f"print('a config may print')\n{config.read_text()}")
    done = runs.run_command(
        config, "--gpu-ids", 0, 1, 2, "--dry-run", "--json", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}
    )
    if "asks for GPU" in done.stderr:
        pytest.skip("the CPU stands in only on a machine with no NVIDIA device")
    plan = json.loads(done.stdout)
    assert (
        plan["world_size"] == 3 and plan["totals"]["n_steps"] == 120 and plan["ranks"][2]["device"] == "cpu"
    )
    assert "NO GPU" in done.stderr and "Estimated memory" in done.stderr
    assert list(tmp_path.iterdir()) == [config]


def test_bad_input_is_reported_together_with_status_2(tmp_path):
    options = [
        "agent_cfg.gama=0.9",
        "train_cfg.n_steps=many",
        "env_cfg.env_name=Raech-v9",
        "eval_cfg.type=Evalution",
    ]
    done = runs.run_command(runs.write_config(tmp_path), "--cfg-options", *options, cwd=tmp_path)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    for part in ("4 problems", "'gamma'", "train_cfg.n_steps is 'many'", "'Reach-v9'", "'Evaluation'"):
        assert part in done.stderr
