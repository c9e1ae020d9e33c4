"""The keys of ManiSkill2-Learn's other sections, each with the effect that it must have."""

import json
from types import SimpleNamespace

import h5py
import imageio_ffmpeg
import numpy as np
import pytest
import torch

import pyrl
from pyrl.config.load import load_config
from pyrl.data.batch import SampleSpec
from pyrl.data.buffer_config import BufferConfig
from pyrl.data.formats.search import find_files
from pyrl.sim.make import make_env
from tests.agents.helpers import mlp
from tests.migration.helpers import checked_agent, config_of
from tests.runs import assert_same_agent, checkpoint, parsed, rows, toy_config
from tests.toys import write_reach_demos


def play(**env_cfg):
    """One episode that heads for the goal, which it reaches within the toy's 12 steps."""
    env = make_env(dict(type="gym", env_name="Reach-v9") | env_cfg)
    first, steps = env.reset(3)["state"], []
    while not steps or not (steps[-1].terminated or steps[-1].truncated or len(steps) == 40):
        state = steps[-1].obs["state"] if steps else first
        steps.append(env.step(np.clip(4 * (state[2:4] - state[:2]), -1, 1)))
    return SimpleNamespace(first=first, length=len(steps), reward=steps[0].reward, ended=steps[-1].terminated)


ENV_KEYS = {
    "env_name": lambda: make_env(dict(env_name="Pendulum-v1")).spec.action_high == (2.0,),
    "ignore_dones": lambda: play().ended and play().length < play(ignore_dones=True).length == 12,
    "horizon": lambda: play(ignore_dones=True, horizon=20).length == 20,
    "time_horizon_factor": lambda: play(ignore_dones=True, time_horizon_factor=1.3).length == 15,
    "reward_scale": lambda: play(reward_scale=2).reward == 2 * play().reward != 0,
    "use_cost": lambda: play(use_cost=True).reward == -play().reward != 0,
    "fix_seed": lambda: (
        (play(fix_seed=3).first == play().first).all() and play(fix_seed=4).reward != play().reward
    ),
    "unwrapped": lambda: play(ignore_dones=True, unwrapped=True).length == 40,
    "extra_wrappers": lambda: play(extra_wrappers=dict(type="TimeLimit", max_episode_steps=1)).length == 1,
}


@pytest.mark.parametrize("key", ENV_KEYS)
def test_env_keys(key):
    assert ENV_KEYS[key]()


# The obs_mode, and a value that must change the first observation, reward or video frame.
MANISKILL_KEYS = {
    "obs_mode": ("pointcloud", "state"),
    "control_mode": ("pointcloud", "pd_ee_delta_pos"),
    "reward_mode": ("pointcloud", "dense"),
    "obs_frame": ("pointcloud", "ee"),
    "n_points": ("pointcloud", 50),
    "n_goal_points": ("pointcloud", 5),
    "render_mode": ("pointcloud", "cameras"),
    "img_size": ("rgbd", (16, 12)),
    "camera_cfgs": ("rgbd", dict(width=16, height=16)),
}


def first_step(**env_cfg):
    env = make_env(dict(env_name="PickCube-v0", camera_backend="embree") | env_cfg)
    env.reset(0)
    step = env.step(np.zeros(env.spec.action.shape, np.float32))
    seen = [env.spec.action.shape, step.reward, *(x.tobytes() for x in (*step.obs.values(), env.render(32)))]
    env.close()
    return seen


@pytest.mark.slow
@pytest.mark.maniskill2
def test_maniskill_keys():
    plain = {mode: first_step(obs_mode=mode) for mode in ("pointcloud", "rgbd")}
    assert first_step(obs_mode="pointcloud") == plain["pointcloud"]
    for key, (mode, value) in MANISKILL_KEYS.items():
        assert first_step(**{"obs_mode": mode, key: value}) != plain[mode], key


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    return write_reach_demos(tmp_path_factory.mktemp("demos") / "reach.h5")


def stream_of(demos, **keys):
    memory = BufferConfig.parse(dict(type="ReplayMemory", buffer_filenames=demos) | keys, "replay_cfg")
    files, spec = find_files(memory.buffer_filenames, "files"), make_env(dict(env_name="Reach-v9")).spec
    fields = SampleSpec()
    stream = memory.open_stream(files, spec, fields)
    try:
        actions = torch.cat([stream.sample(1).actions.clone() for _ in range(len(stream))])
        return SimpleNamespace(actions=actions, held=memory.window_bytes(files, spec, fields))
    finally:
        stream.close()


def stored_actions(demos):
    with h5py.File(demos) as file:
        return torch.from_numpy(np.concatenate([file[f"traj_{n}/actions"] for n in range(6)]))


def refusal(function, *arguments, **options):
    with pytest.raises(pyrl.InputError) as caught:
        function(*arguments, **options)
    return str(caught.value)


def dry_run(demos, **keys):
    section = dict(type="ReplayMemory", buffer_filenames=demos, **keys)
    cfg = toy_config({"agent_cfg.demo_replay_cfg": section})
    return pyrl.run(cfg, dry_run=True)


def same_samples(demos, **keys):
    return torch.equal(stream_of(demos, capacity=8, **keys).actions, stream_of(demos, capacity=8).actions)


IN_ORDER = dict(sampling_cfg=dict(no_random=True))
BUFFER_KEYS = {
    "buffer_filenames": lambda d: (
        len(stream_of([d.removesuffix("reach.h5")]).actions) == len(stored_actions(d))
    ),
    "capacity": lambda d: stream_of(d, capacity=8).held < stream_of(d, capacity=-1).held,
    "num_samples": lambda d: 0 < len(stream_of(d, num_samples=2).actions) < len(stored_actions(d)),
    "keys": lambda d: "keys leaves out actions" in refusal(dry_run, d, keys=["obs"]),
    "keys_map": lambda d: "actions" in refusal(stream_of, d, keys_map=dict(actions="moves")),
    "dynamic_loading": lambda d: (
        "dynamic_loading=False" in refusal(stream_of, d, capacity=8, dynamic_loading=False)
    ),
    "no_random": lambda d: torch.equal(stream_of(d, **IN_ORDER).actions, stored_actions(d)),
    "deterministic_loading": lambda d: not same_samples(d, deterministic_loading=True),
    # These two choose how the samples are read, and must not change them.
    "cache_size": lambda d: same_samples(d, cache_size=1),
    "synchronized": lambda d: same_samples(d, synchronized=True),
}


@pytest.mark.parametrize("key", BUFFER_KEYS)
def test_buffer_keys(key, demos):
    assert BUFFER_KEYS[key](demos)


def finished(cfg, **flags):
    result = pyrl.run(cfg, seed=0, **flags)
    log = "".join(path.read_text() for path in result.work_dir.glob("*.log"))
    return SimpleNamespace(**vars(result), log=log, rows=rows(result.work_dir))


def names(run, pattern):
    return {path.name for path in run.work_dir.glob(pattern)}


def episodes(run):
    with h5py.File(run.work_dir / "eval_160/trajectory.h5") as file:
        return sum(name.startswith("traj_") for name in file)


def frame_rate(run):
    frames = imageio_ffmpeg.read_frames(str(run.work_dir / "eval_160/videos/0.mp4"))
    return next(frames)["fps"], frames.close()


@pytest.fixture(scope="module")
def on_policy_run(tmp_path_factory):
    changes = {
        "env_cfg.ignore_dones": True,
        "train_cfg": dict(on_policy=True, total_steps=120, resume_steps=40, n_updates=2, n_checkpoint=80),
        "train_cfg.n_eval": 120,
        "train_cfg.ep_stats_cfg.info_keys_mode.success": [True, "sum", "all"],
        "eval_cfg": dict(type="Evaluation", num=6, num_videos=1, fps=5, sample_mode="sample"),
        "eval_cfg.env_cfg": dict(horizon=9),
        "eval_cfg.only_save_success_traj": True,
        "eval_cfg.log_every_step": True,
    }
    return finished(toy_config(changes), work_dir=tmp_path_factory.mktemp("run"))


RUN_KEYS = {
    "on_policy": lambda run: all("ppo/actor_loss" in row for row in run.rows),
    "total_steps": lambda run: run.step == 40 + 120,
    "resume_steps": lambda run: run.rows[0]["step"] == 40 + 40,
    "n_steps": lambda run: [row["step"] for row in run.rows] == [80, 120, 160],
    "n_updates": lambda run: run.rows[-1]["train/total_updates"] == 3 * 2,
    "n_eval": lambda run: names(run, "eval_*") == {"eval_120", "eval_160"},
    "n_checkpoint": lambda run: names(run, "models/model_[0-9]*") == {"model_80.ckpt", "model_160.ckpt"},
    "ep_stats_cfg.info_keys_mode": lambda run: " to " in run.log.partition("steps/s  success")[2][:30],
    "num_procs": lambda run: run.plan["totals"]["num_procs"] == 1,
    "with_info": lambda run: "env/success_mean" in run.rows[0],
    "num": lambda run: run.evaluation["num"] == 6,
    "env_cfg": lambda run: run.evaluation["mean_length"] == 9 != run.rows[0]["env/lens_mean"],
    "save_video": lambda run: names(run, "eval_160/videos/*") == {"0.mp4"},
    "fps": lambda run: frame_rate(run)[0] == 5,
    "save_traj": lambda run: "trajectory.h5" in names(run, "eval_160/*"),
    "only_save_success_traj": lambda run: episodes(run) == round(6 * run.evaluation["success_rate"]) < 6,
    "log_every_episode": lambda run: "Episode 5: " in run.log,
    "log_every_step": lambda run: "Episode 5, step 8" in run.log,
}


@pytest.mark.parametrize("key", RUN_KEYS)
def test_run_keys(key, on_policy_run):
    assert RUN_KEYS[key](on_policy_run)


@pytest.mark.slow
def test_sample_mode_samples_actions(on_policy_run):
    def scored(mode):
        changes = {"eval_cfg": dict(sample_mode=mode, save_video=False, save_traj=False)}
        folder = on_policy_run.work_dir
        return pyrl.run(
            folder / "config.py", work_dir=folder, evaluation=True, cfg_options=changes
        ).evaluation

    mean, sampled = scored("mean"), scored("sample")
    assert mean["seeds"] == sampled["seeds"] and mean["mean_reward"] != sampled["mean_reward"]


def agent_on_the_toy(kind):
    cfg = config_of(kind)["agent_cfg"]
    cfg["actor_cfg"]["nn_cfg"] = mlp("obs_shape", 8, 2 if kind == "BC" else 4)
    for name in {"critic_cfg", "discriminator_cfg"} & cfg.keys():
        cfg[name]["nn_cfg"] = mlp("obs_shape + action_shape", 8, 1)
    return dict(_delete_=True, **cfg)


@pytest.mark.slow
def test_gail_with_the_references_three_buffers(demos, tmp_path, capsys):
    buffer = dict(type="ReplayMemory", capacity=200)
    changes = {
        "agent_cfg": agent_on_the_toy("GAIL"),
        "replay_cfg": buffer | dict(buffer_filenames=[demos]),
        "expert_replay_cfg": buffer | dict(capacity=-1, buffer_filenames=[demos]),
        "recent_traj_replay_cfg": buffer | dict(capacity=30),
        "train_cfg": dict(
            on_policy=False, total_steps=80, n_steps=4, warm_steps=40, n_log=20, print_steps=40
        ),
    }
    run = finished(toy_config(changes), work_dir=tmp_path / "random")
    assert [row["step"] for row in run.rows] == [20, 40, 60, 80]
    assert [row["train/total_updates"] for row in run.rows] == [0, 0, 5, 10]
    assert "gail/discriminator_loss" in run.rows[-1]
    assert "".join(capsys.readouterr()).count("Step ") == 2
    changes["train_cfg"]["use_policy_to_warm_up"] = True
    other = finished(toy_config(changes), work_dir=tmp_path / "policy")
    assert other.rows[1]["env/rewards_mean"] != run.rows[1]["env/rewards_mean"]


def test_recent_traj_replay_cfg_sizes_the_discriminators_buffer():
    agent = checked_agent(
        config_of("GAIL"), {"recent_traj_replay_cfg": dict(type="ReplayMemory", capacity=3)}
    )
    assert agent.recent.capacity == 3


@pytest.mark.parametrize(("kind", "section"), [("BC", "replay_cfg"), ("GAIL", "expert_replay_cfg")])
def test_each_place_for_demonstrations_is_read(kind, section):
    cfg = load_config(config_of(kind), {section: dict(type="ReplayMemory", buffer_filenames="a.h5")})
    assert parsed(cfg).demos.buffer_filenames == "a.h5"


@pytest.mark.slow
def test_bc_from_replay_cfg_and_its_regression_loss(demos, tmp_path, capsys):
    changes = {
        "agent_cfg": agent_on_the_toy("BC"),
        "replay_cfg": dict(type="ReplayMemory", capacity=-1, buffer_filenames=[demos]),
        "train_cfg": dict(on_policy=False, total_steps=200, warm_steps=0, n_steps=0, n_updates=100),
        "rollout_cfg": None,
        "work_dir": "unused",
        "log_level": "ERROR",
    }
    run = finished(toy_config(changes), work_dir=tmp_path, cudnn_benchmark=True)
    assert [row["step"] for row in run.rows] == [100, 200] and "Step " not in "".join(capsys.readouterr())
    assert "work_dir has no effect" in run.log and "--cudnn_benchmark has no effect" in run.log
    pyrl.run(toy_config(changes), work_dir=tmp_path, evaluation=True, reg_loss=True, test_name="mine")
    with h5py.File(demos) as file:
        states = np.concatenate([file[f"traj_{n}/obs"][: len(file[f"traj_{n}/actions"])] for n in range(6)])
    errors = (
        pyrl.load_policy(tmp_path / "models/model_final.ckpt").act(states) - stored_actions(demos).numpy()
    )
    reported = json.loads((tmp_path / "mine-regression.json").read_text())
    assert reported["mse_loss"] == pytest.approx(np.square(errors).mean(), rel=1e-4)


@pytest.mark.slow
def test_an_on_policy_update_uses_its_own_steps_whatever_the_capacity(tmp_path):
    for capacity in (10, 400):
        changes = {"replay_cfg": dict(type="ReplayMemory", capacity=capacity), "train_cfg.total_steps": 40}
        pyrl.run(toy_config(changes), work_dir=tmp_path / str(capacity), seed=0)
    assert_same_agent(tmp_path / "10", tmp_path / "400")
    assert checkpoint(tmp_path / "400")["agent"]["policy"]["normalizer.stats.count"] == 40
