"""Retracing raw demonstrations, in real ManiSkill2."""

import json
import re
import shutil

import h5py
import numpy as np
import pytest

import pyrl
from pyrl.cli.main import main
from pyrl.data.buffer_config import Augmentation, BufferConfig, Recording
from pyrl.data.formats.scanning import scan
from pyrl.demos import augment, parts
from pyrl.demos.prepare import prepare_demos, read_start_states
from pyrl.demos.record import plan_episode
from pyrl.errors import InputError
from pyrl.sim.demo_starts import DemoStart
from pyrl.sim.make import make_env
from pyrl.sim.vec.setup import WorkerSetup
from tests.data.demo_samples import CLONING, TRANSITIONS, edit_sidecar
from tests.runs import checkpoint, rows

pytestmark = pytest.mark.maniskill2

STATE = dict(env_name="PickCube-v0", obs_mode="state", control_mode="pd_ee_delta_pose", reward_mode="sparse")
DEMOS = "agent_cfg.demo_replay_cfg"


@pytest.fixture
def raw(samples, tmp_path):
    """From another planner than pyrl's."""
    shutil.copytree(samples / "planned_pickcube", tmp_path / "raw", copy_function=shutil.copyfile)
    (tmp_path / "raw").chmod(0o755)
    return tmp_path / "raw" / "trajectory.h5"


def run(source, output, *flags):
    return main(["demos", "augment", str(source), str(output), "--config", "ppo_dapg_state", *flags])


def route_of(task, seed):
    from pyrl.sim.retracing.route import read_route

    env = make_env(STATE | dict(env_name=task, control_mode="pd_joint_pos"))
    episode = plan_episode(env, Recording(num=1, seed=seed, expert="planner"))
    return read_route(env.backend.open_scene(env), episode.states, episode.actions[:, -1]), len(
        episode.actions
    )


def retraced(env, route, seed, noise=0.2, misjudge=0.0):
    assert env.spec
    return augment._retrace(env, augment._Try(route, 250, seed, {}, None, noise, seed, misjudge))


@pytest.mark.parametrize(
    ("task", "helds", "landmarks", "speed_up"),
    [
        ("StackCube-v0", [None, "object 0", None], ["object 0", "object 1", "object 0"], 2.5),
        # Each seed has a peg of its own length, and the hole elsewhere in the box.
        ("PegInsertionSide-v0", [None, "object 0"], ["object 0", "box_hole_pose"], 1.4),
        ("PlugCharger-v0", [None, "object 0"], ["object 0", "object 1"], 2),
    ],
)
def test_one_demonstration_is_carried_over_to_new_starts(task, helds, landmarks, speed_up):
    route, length = route_of(task, seed=1)
    assert ([part.held for part in route], [part.landmark for part in route]) == (helds, landmarks)
    env = make_env(STATE | dict(env_name=task))
    kept = list(filter(None, (retraced(env, route, seed) for seed in (101, 102, 103))))
    assert len(kept) >= 2 and all(episode.success[-1] for episode in kept)
    assert np.mean([len(episode.actions) for episode in kept]) * speed_up < length


def test_labels_are_clean_and_any_controller_serves():
    route, _ = route_of("PickCube-v0", seed=0)
    env = make_env(STATE)
    quiet, noisy = retraced(env, route, 5, noise=0.0), retraced(env, route, 5)
    assert quiet.executed_actions is None
    np.testing.assert_array_equal(noisy.actions[0], quiet.actions[0])
    assert np.abs(noisy.executed_actions - noisy.actions)[:, :6].std() > 0.03
    np.testing.assert_array_equal(noisy.executed_actions[:, 6], noisy.actions[:, 6])
    for mode in ("pd_joint_delta_pos", "pd_joint_pos", "pd_ee_target_delta_pose"):
        assert retraced(make_env(STATE | dict(control_mode=mode)), route, 5) is not None, mode


def test_a_misjudged_hole_is_approached_askew_with_labels_that_correct_it():
    route, _ = route_of("PegInsertionSide-v0", seed=1)
    env = make_env(STATE | dict(env_name="PegInsertionSide-v0"))

    def last_centimetres(misjudge):
        """The peg's heading in the hole's frame, and the labels' turn about the downward axis of the hand."""
        episode, rows = retraced(env, route, 101, noise=0.0, misjudge=misjudge), []
        for state, label in zip(episode.states, episode.actions, strict=False):
            env.set_state(state)
            task = env.native
            head = (task.box_hole_pose.inv() * task.peg_head_pose).to_transformation_matrix()
            if -0.015 < head[0, 3] + task.peg_half_size[0] < 0 and abs(head[1, 3]) < 0.03:
                rows.append((head[1, 0], label[5]))
        return np.array(rows).T

    (straight, _), (askew, turns) = last_centimetres(0.0), last_centimetres(1.0)
    worst = np.abs(askew).argmax()
    assert abs(askew[worst]) > 0.03 > 2 * np.abs(straight).max()
    assert turns[worst] * np.sign(askew[worst]) > 0.3


def test_a_chunk_longer_than_every_recording_is_refused_before_retracing(raw):
    changes = [f"{DEMOS}.buffer_filenames={raw}", "agent_cfg.base_cfg.action_steps=500"]
    with pytest.raises(InputError, match=f"chunks of 500 actions, but the longest episode in {raw}"):
        pyrl.run("from_demos/state", cfg_options=changes, dry_run=True)


def test_retraced_episodes_vary_their_looks_and_remember_the_start_that_was_restored():
    env = make_env(STATE | dict(control_mode="pd_joint_pos"))
    plan = plan_episode(env, Recording(num=1, seed=0, expert="planner"))
    route, _ = route_of("PickCube-v0", seed=0)
    seeing = dict(obs_mode="pointcloud", camera_backend="embree", n_points=64, vary=dict(colours=[(0, 1, 0)]))
    env = make_env(STATE | seeing | dict(point_sampling=dict(first_view=32)))
    # Seed 7 puts the cube elsewhere than the restored start does.
    last = {
        k: v[-1]
        for k, v in augment._retrace(env, augment._Try(route, 250, 7, {}, plan.states[0], 0, 0)).obs.items()
    }
    red, green, blue = last["rgb"].astype(int).T
    is_cube = (green > 2 * np.maximum(red, blue) + 30) & last["seg"][:, 0]
    env.set_state(plan.states[0])
    start = (env.native.agent.robot.pose.inv() * env.native.obj.pose).p
    assert is_cube.sum() > 3 and np.linalg.norm(last["xyz"][is_cube] - start, axis=1).max() < 0.036

    # A curriculum's start, with the cube already carried away, remembers it there too.
    late = DemoStart(0, len(plan.actions), 7, plan.states[-1], 5, {}, None, plan.states[0]).enter(env, False)
    red, green, blue = late["rgb"].astype(int).T
    is_cube = (green > 2 * np.maximum(red, blue) + 30) & late["seg"][:, 0]
    assert np.linalg.norm((env.native.agent.robot.pose.inv() * env.native.obj.pose).p - start) > 0.1
    assert is_cube.sum() > 3 and np.linalg.norm(late["xyz"][is_cube] - start, axis=1).max() < 0.036


def test_a_grip_that_lasts_one_step_is_no_stretch_and_one_at_the_start_is_waited_for():
    from pyrl.sim.retracing.route import read_route

    env = make_env(STATE | dict(control_mode="pd_joint_pos"))
    episode = plan_episode(env, Recording(num=1, seed=0, expert="planner"))
    scene, grips = env.backend.open_scene(env), episode.actions[:, -1]
    grasp, twitchy = int(grips.argmin()), grips.copy()
    twitchy[[0, 10, grasp + 20]] *= -1
    clean, same = (read_route(scene, episode.states, each) for each in (grips, twitchy))
    assert [(part.grip, part.keyframes.tolist()) for part in same] == [
        (part.grip, part.keyframes.tolist()) for part in clean
    ]
    late = read_route(scene, episode.states[grasp:], grips[grasp:])
    kept = augment._retrace(make_env(STATE), augment._Try(late, 250, 0, {}, episode.states[grasp], 0.0, 0))
    assert np.abs(kept.actions[0, :6]).max() < 1e-3 and kept.actions[0, 6] == -1


def test_a_wrapper_may_clip_the_actions_but_not_rescale_them():
    route, _ = route_of("PickCube-v0", seed=0)
    clipped = retraced(make_env(STATE | dict(extra_wrappers=dict(type="ClipAction"))), route, 5)
    np.testing.assert_allclose(
        clipped.actions[:5], retraced(make_env(STATE), route, 5).actions[:5], atol=0.02
    )
    rescaled = dict(type="RescaleAction", min_action=0.0, max_action=1.0)
    with pytest.raises(InputError, match="changes the shape or the range of the actions"):
        retraced(make_env(STATE | dict(extra_wrappers=rescaled)), route, 5)


def test_each_source_is_tried_from_its_own_start_and_then_from_new_ones(raw, tmp_path):
    before = raw.read_bytes()
    assert run(raw, tmp_path / "a.h5", "--num", "2", "--copies", "3", "--num-procs", "2") == 0
    file = scan(tmp_path / "a.h5")
    seeds = [episode.seed for episode in file.episodes]
    assert seeds[:2] == [0, 1] and len(set(seeds)) == 6 and max(seeds) < 2**30
    assert file.steps / 6 * 2.5 < np.mean([episode.length for episode in scan(raw).episodes[:2]])
    outcome = r"kept 2 of 2 from their own starts and 4 of 4 from new ones, in (\d+) simulator steps"
    # Steps past the last success are spent, but not kept.
    assert 0 <= int(re.search(outcome, file.origin)[1]) - file.steps <= 2 * 6
    assert raw.read_bytes() == before


@pytest.mark.slow
def test_an_interrupted_job_goes_on_to_the_same_file_and_the_seed_changes_it(raw, tmp_path, monkeypatch):
    def make(name, seed=0, num_procs=1):
        settings = Augmentation(copies=2, seed=seed)
        return augment.augment(scan(raw), tmp_path / name, WorkerSetup(STATE), settings, num_procs, limit=2)

    def interrupt(*_):
        raise KeyboardInterrupt

    whole = make("whole.h5", num_procs=2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(parts.Parts, "_check_room", interrupt)
        make("resumed.h5")
    done = {path: path.stat().st_mtime_ns for path in tmp_path.glob(".resumed.h5.parts/*/[0-2].h5")}
    join = parts.Parts.join

    def join_untouched(self, origin):
        assert len(done) == 3 and all(path.stat().st_mtime_ns == stamp for path, stamp in done.items())
        return join(self, origin)

    with monkeypatch.context() as patch:
        patch.setattr(parts.Parts, "join", join_untouched)
        assert make("resumed.h5") == whole
    assert (tmp_path / "resumed.h5").read_bytes() == (tmp_path / "whole.h5").read_bytes()
    make("other.h5", seed=1)
    ours, others = ([e.seed for e in scan(tmp_path / name).episodes] for name in ("whole.h5", "other.h5"))
    assert ours[:2] == others[:2] and not set(ours[2:]) & set(others[2:])


def drop_states(group):
    group["env_init_state"] = group.pop("env_states")[0]


def add_joints(group):
    group["env_states"] = np.pad(group.pop("env_states")[()], ((0, 0), (0, 8)))


def add_a_finger(group):
    group["actions"] = np.pad(group.pop("actions")[()], ((0, 0), (0, 1)), mode="edge")


def never_grasp(group):
    group["actions"][:, -1] = 1


@pytest.mark.parametrize(
    ("spoil", "cause", "remedy"),
    [
        (drop_states, "has no env_states", "pyrl demos convert"),
        (add_joints, "another robot", "Give env_cfg the recording's robot"),
        (add_a_finger, "shape (9,) in pd_joint_pos, but this env's robot has (8,)", "the recording's robot"),
        (never_grasp, "only 0 of 2 tries succeeded", "augment=None"),
    ],
)
def test_a_file_that_cannot_be_retraced_gets_one_message(spoil, cause, remedy, raw, tmp_path, capsys):
    with h5py.File(raw, "r+") as file:
        for group in file.values():
            spoil(group)
    assert run(raw, tmp_path / "out.h5", "--num", "2", "--num-procs", "1") == 2
    error = capsys.readouterr().err
    assert cause in error and remedy in error and str(raw) in error and "Traceback" not in error
    assert [path.name for path in tmp_path.iterdir()] == ["raw"]


@pytest.mark.parametrize(
    ("recorded", "own"), [("xmate3_robotiq", None), ("mobile_panda", "panda"), (None, "xmate3_robotiq")]
)
def test_a_file_that_names_another_robot_gets_one_message(recorded, own, raw, tmp_path, capsys):
    edit_sidecar(raw, lambda document: document["env_info"]["env_kwargs"].update(robot=recorded))
    assert run(raw, tmp_path / "out.h5", "--cfg-options", f"env_cfg.robot={own}") == 2
    error = capsys.readouterr().err
    assert "another robot" in error and "the recording's robot" in error and "Warning" not in error
    augment.check_retraceable(scan(raw), STATE | dict(robot=recorded or "panda"))


def test_a_gymnasium_task_is_refused_before_anything_is_recorded():
    memory, cfg = BufferConfig(record=dict(num=1), augment={}), dict(env_name="Pendulum-v1")
    with pytest.raises(InputError, match="Only ManiSkill tasks are retraced.*augment=None"):
        prepare_demos(memory, WorkerSetup(cfg), make_env(cfg).spec, CLONING, key="demos", num_procs=1)


def test_a_retraced_file_is_used_as_it_is_where_it_fits(raw, tmp_path, monkeypatch):
    monkeypatch.setenv("PYRL_DEMO_DIR", str(tmp_path / "cache"))
    augment.augment(
        scan(raw), made := tmp_path / "made.h5", WorkerSetup(STATE), Augmentation(copies=2), 1, limit=1
    )
    memory = BufferConfig(buffer_filenames=str(made), augment=dict(tries=500))

    def prepare(cfg, fields):
        spec = make_env(cfg).spec
        return prepare_demos(memory, WorkerSetup(cfg), spec, fields, key="demos", num_procs=1, dry_run=True)

    assert prepare(STATE, TRANSITIONS) == [made]
    assert len(read_start_states([made])) == 2
    # A dry run leaves out what it would have to retrace.
    assert prepare(STATE | dict(relative_poses=True), CLONING) == []


def test_the_source_is_never_the_output(raw, capsys):
    assert run(raw, raw, "--force") == 2
    assert "would replace the input" in capsys.readouterr().err


def test_a_retraced_file_needs_no_state_for_the_critic_and_is_held_against_the_horizon(raw, tmp_path, capfd):
    made, plain = tmp_path / "made.h5", ["env_cfg.critic_state=False", "env_cfg.relative_poses=False"]
    flags = ["--num", "1", "--num-procs", "1", "--config", "from_demos/pointcloud", "--cfg-options", *plain]
    assert main(["demos", "augment", str(raw), str(made), "--copies", "1", *flags]) == 0
    changes = {f"{DEMOS}.buffer_filenames": str(made), "env_cfg.horizon": 20}
    pyrl.run("from_demos/pointcloud", cfg_options=changes, dry_run=True)
    said = "".join(capfd.readouterr())
    assert "is retraced already" in said
    assert f"end after 13 steps, but a typical retraced episode takes {scan(made).steps}," in said


@pytest.mark.slow
@pytest.mark.parametrize(("name", "own_file"), [("pointcloud", True), ("state", False)])
def test_a_config_retraces_once_then_clones_and_runs_rl(name, own_file, raw, tmp_path, monkeypatch):
    monkeypatch.setenv("PYRL_DEMO_DIR", str(tmp_path / "cache"))
    options = {
        **({f"{DEMOS}.buffer_filenames": str(raw), f"{DEMOS}.num_samples": 2} if own_file else {}),
        **({} if own_file else {f"{DEMOS}.record.num": 2}),
        f"{DEMOS}.augment.tries": 5,
        "agent_cfg": dict(batch_size=20, clone_cfg=dict(steps=20)),
        "train_cfg": dict(
            total_steps=40, n_steps=20, **(dict(warm_steps=20, n_updates=2) if own_file else {})
        ),
        "train_cfg.curriculum_cfg": dict(max_demos=2, spare_steps=0, hand_over_by=1.0),
        "rollout_cfg.num_procs": 1,
        "eval_cfg": dict(num=1, save_video=False, env_cfg=dict(horizon=5)),
    }
    config = f"from_demos/{name}"
    result = pyrl.run(config, cfg_options=options, work_dir=tmp_path / "run")
    assert rows(result.work_dir)[-1]["curriculum/episodes"] > 0
    assert len(checkpoint(result.work_dir)["hooks"]["ReverseCurriculum"]["frontiers"]) == 2
    (made,) = (tmp_path / "cache").glob("*retraced*.h5")
    assert len(scan(made).episodes) == 6
    assert "in 6 episodes" in next(result.work_dir.glob("*.log")).read_text()
    assert [
        json.loads((result.work_dir / f"eval_{step}/summary.json").read_text())["step"] for step in (0, 40)
    ] == [0, 40]
    stamp = made.stat().st_mtime_ns
    pyrl.run(config, cfg_options=options | {"eval_cfg": None}, work_dir=tmp_path / "again")
    assert [path.stat().st_mtime_ns for path in made.parent.glob("*retraced*.h5")] == [stamp]
