"""Motion-planned demonstrations, in real ManiSkill2."""

import importlib.util
import json

import h5py
import numpy as np
import pytest

from pyrl.cli.main import main
from pyrl.data.buffer_config import Recording
from pyrl.data.formats.contents import Layout
from pyrl.data.formats.scanning import scan
from pyrl.demos.record import plan_episode
from pyrl.sim.experts.base import find_expert
from pyrl.sim.experts.planner import Waypoint, find_planner
from pyrl.sim.make import make_env

pytestmark = pytest.mark.maniskill2


def planning_env(task):
    return make_env(dict(env_name=task, obs_mode="state", control_mode="pd_joint_pos", reward_mode="sparse"))


def planned(env, seed):
    return plan_episode(env, Recording(num=1, seed=seed, expert="planner"))


def record(output, *flags):
    options = ["--config", "ppo_dapg_state", "--expert", "planner", "--num", "2", "--num-procs", "1"]
    return main(["demos", "record", str(output), *options, *flags])


@pytest.mark.parametrize("task", ["LiftCube-v0", "StackCube-v0", "PegInsertionSide-v0", "PlugCharger-v0"])
def test_the_planner_solves_its_task(task):
    episode = planned(planning_env(task), seed=1)
    assert episode.success[-1] and 70 < len(episode.actions) <= 200


def test_pickcube_episodes_are_as_long_as_the_official_ones(samples):
    official = json.loads((samples / "maniskill2_official_metadata" / "trajectory.json").read_text())
    theirs = {episode["episode_seed"]: episode["elapsed_steps"] for episode in official["episodes"][:8]}
    env = planning_env("PickCube-v0")
    ours = [len(planned(env, seed).actions) for seed in theirs]
    assert np.corrcoef(ours, list(theirs.values()))[0, 1] > 0.9
    assert np.mean(ours) == pytest.approx(np.mean(list(theirs.values())), rel=0.15)


def test_a_planned_file_is_raw_and_in_joint_positions_whatever_the_config_trains_with(tmp_path):
    assert record(tmp_path / "raw.h5") == 0
    file = scan(tmp_path / "raw.h5")
    assert (file.layout, file.identity["control_mode"]) == (Layout.MANISKILL2, "pd_joint_pos")
    # The config's horizon is 50.
    assert [(episode.seed, episode.length > 80) for episode in file.episodes] == [(0, True), (1, True)]
    env = planning_env("PickCube-v0")
    env.reset(1, exact=True)
    with h5py.File(file.path) as handle:
        steps = [env.step(action) for action in handle["traj_1/actions"]]
        np.testing.assert_allclose(env.get_state(), handle["traj_1/env_states"][-1], atol=1e-4)
    assert steps[-1].info["success"]


def test_a_users_task_lists_its_poses_and_a_subclass_inherits_planner_and_expert():
    env = planning_env("PickCube-v0")
    module = importlib.import_module("tests.demos.planned_task")
    assert find_planner("MoveSmallCube-v0") is module.MoveCubePlanner
    assert find_expert("MoveSmallCube-v0") is find_expert(env.settings.env_name)
    assert planned(planning_env("MoveSmallCube-v0"), seed=0).success[-1]


def test_a_pose_out_of_reach_drops_the_episode(monkeypatch):
    far = lambda self: iter([Waypoint(self.pose(x=2) * self.native.tcp.pose, 1.0)])  # noqa: E731
    monkeypatch.setattr(find_planner("PickCube-v0"), "waypoints", far)
    assert planned(planning_env("PickCube-v0"), seed=0) is None


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--noise", "0.1"], "pyrl demos augment"),
        (["--cfg-options", "env_cfg.env_name=TurnFaucet-v0"], "No motion planner is registered"),
    ],
)
def test_what_cannot_be_planned_is_refused(flags, said, tmp_path, capsys):
    assert record(tmp_path / "raw.h5", *flags) == 2
    assert said in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_missing_mplib_is_named_with_its_extra(tmp_path, capsys, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "mplib" else find_spec(name)
    )
    assert record(tmp_path / "raw.h5") == 2
    assert "planner extra" in capsys.readouterr().err
