"""Gymnasium's spaces, wrappers and time limits, as pyrl's envs give them. Holds for 0.29 and 1.x."""

import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import tests.toys  # noqa: F401
from pyrl.data.buffer_config import Recording
from pyrl.demos.record import record_episode
from pyrl.errors import InputError
from pyrl.registry import EXPERTS
from pyrl.sim.experts.base import Expert
from pyrl.sim.gymnasium_spaces import ActionConverter
from pyrl.sim.make import make_env
from tests import gymnasium_tasks


def make(seen=None, taken=None, **keys):
    return make_env(dict(env_name="Spaces-v9", seen=seen, taken=taken, **keys))


def box(*shape):
    return spaces.Box(-1, 1, shape)


def picture(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def length(env):
    action = np.zeros(env.spec.action.shape, env.spec.action.dtype)
    env.reset(0)
    return next(count for count in range(1, 1000) if env.step(action).truncated)


@pytest.mark.parametrize(
    "name", ["CartPole-v1", "Pendulum-v1", "MountainCar-v0", "FrozenLake-v1", "Blackjack-v1"]
)
def test_an_episode_is_the_one_that_gymnasium_plays(name):
    ours, theirs = make_env(dict(env_name=name)), gym.make(name)
    dtype = ours.spec.action.dtype
    theirs.action_space.seed(0)
    obs, expected, over = ours.reset(3), theirs.reset(seed=3)[0], False
    while not over:
        np.testing.assert_array_equal(obs["state"], spaces.flatten(theirs.observation_space, expected))
        action = theirs.action_space.sample()
        obs, *outcome, _ = ours.step(np.asarray(action, dtype))
        expected, *expected_outcome, _ = theirs.step(action)
        assert outcome == expected_outcome
        over = any(outcome[1:])


@pytest.mark.parametrize(
    ("seen", "shapes"),
    [
        (box(2, 3), {"state": (6,)}),
        (spaces.MultiDiscrete([2, 3]), {"state": (5,)}),
        (picture(8, 6, 3), {"rgb": (3, 8, 6)}),
        (picture(4, 40, 50), {"rgb": (4, 40, 50)}),
        (picture(40, 50), {"rgb": (1, 40, 50)}),
        (picture(2, 8, 6, 3), {"rgb": (6, 8, 6)}),
        (
            spaces.Dict(arm=spaces.Dict(q=box(7)), grid=box(2, 2), pair=spaces.Tuple([box(2, 2), box()])),
            {"arm/q": (7,), "grid": (2, 2), "pair": (5,)},
        ),
        (spaces.Tuple([picture(8, 6, 3), spaces.MultiBinary(2)]), {"rgb": (3, 8, 6), "state": (2,)}),
        (
            spaces.Dict(pixels=picture(8, 6, 3), depth=box(8, 6, 1), q=box(2), visual_state=box(3)),
            {"rgb": (3, 8, 6), "depth": (1, 8, 6), "state": (2,), "visual_state": (3,)},
        ),
        (spaces.Dict(a=picture(8, 6, 3), b=picture(9, 9, 3)), {"a": (3, 8, 6), "b": (3, 9, 9)}),
        (
            spaces.Dict(xyz=box(50, 3), rgb=picture(50, 3), q=box(2)),
            {"xyz": (50, 3), "rgb": (50, 3), "state": (2,)},
        ),
        (spaces.Dict(xyz=box(3), q=box(2)), {"xyz": (3,), "q": (2,)}),
    ],
)
def test_observation_spaces(seen, shapes):
    assert {key: entry.shape for key, entry in make(seen).spec.obs.items()} == shapes


def test_cameras_are_stacked_and_the_rest_is_the_state_in_alphabetical_order():
    parts = [
        ("wrist", picture(8, 6, 3)),
        ("q", box(2)),
        ("head", picture(8, 6, 1)),
        ("mode", spaces.Discrete(2)),
    ]
    env = make(spaces.Dict(parts))
    obs, shown = env.reset(0), env.native.shown
    np.testing.assert_array_equal(obs["rgb"].transpose(1, 2, 0), np.dstack([shown["head"], shown["wrist"]]))
    assert obs["state"].tolist() == [shown["mode"] == 0, shown["mode"] == 1, *shown["q"]]


@pytest.mark.parametrize(
    ("taken", "count"),
    [
        (spaces.Discrete(3, start=-1), 3),
        (spaces.MultiDiscrete([[2, 3], [1, 2]]), 12),
        (spaces.MultiBinary(3), 8),
        (
            spaces.Dict(
                a=spaces.Discrete(2, start=4), b=spaces.Tuple([spaces.MultiDiscrete([3], start=[7])])
            ),
            6,
        ),
    ],
)
def test_each_choice_is_one_member_of_a_discrete_space(taken, count):
    env = make(taken=taken)
    assert env.spec.num_choices == count
    for choice in range(count):
        env.step(np.array(choice))
        assert env.native.given in taken and ActionConverter(taken).from_native(env.native.given) == choice


@pytest.mark.parametrize(
    ("taken", "action", "given"),
    [
        (spaces.Box(0, 9, (2, 2)), [1, 2, 30, -4], [1, 2, 9, 0]),
        (spaces.Box(-0.1, 0.1, (1,), np.float64), [0.1], [0.1]),
        (spaces.Box(-5, 5, (2,), np.int32), [1.9, -1.9], [2, -2]),
        (spaces.Box(-np.inf, np.inf, ()), [1e6], [1e6]),
        (spaces.Dict(arm=box(2), grip=spaces.Box(3, 4, (1,))), [0.5, -0.5, 0], [0.5, -0.5, 3]),
    ],
)
def test_a_vector_arrives_as_a_member_of_a_continuous_space(taken, action, given):
    env = make(taken=taken)
    assert env.spec.action.shape == (len(action),)
    assert env.step(np.array(action, np.float32)).reward == 1
    assert env.native.given in taken and spaces.flatten(taken, env.native.given).tolist() == given


def test_the_largest_float_is_no_bound():
    spec = make(taken=spaces.Box(0, np.finfo(np.float32).max, (1,))).spec
    assert (spec.action_low, spec.action_high) == ((0,), (np.inf,))


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ({}, 200),
        (dict(horizon=250), 250),
        (dict(unwrapped=True, horizon=7), 7),
        (dict(extra_wrappers=dict(type="Repeat", times=4)), 50),
    ],
)
def test_the_time_limit_counts_the_tasks_own_steps(keys, steps):
    assert length(make_env(dict(env_name="Pendulum-v1", **keys))) == steps


def test_gymnasiums_wrappers_are_found_by_name_and_applied_in_order():
    wrappers = [dict(type="RescaleAction", min_action=0.0, max_action=1.0), dict(type="TimeAwareObservation")]
    env = make_env(dict(env_name="Pendulum-v1", g=1, extra_wrappers=wrappers))
    assert (env.spec.action_low, env.spec.action_high) == ((0,), (1,))
    env.reset(0)
    assert env.step(np.array([0.75], np.float32)).obs["state"][3] == 1
    assert (env.native.last_u, env.native.g) == (1, 1)


def test_a_task_is_not_held_to_its_own_annotations_or_to_a_render_mode(monkeypatch):
    class Careless(gymnasium_tasks.Spaces):
        metadata = {"render_modes": ["rgb_array"]}

        def __init__(self, size: int):
            super().__init__(box(int(size)))

    registered = gym.envs.registration.EnvSpec("Careless-v9", Careless, kwargs=dict(size=2.5))
    monkeypatch.setitem(gym.registry, "Careless-v9", registered)
    assert make_env(dict(env_name="Careless-v9")).spec.obs["state"].shape == (2,)


def test_frames_have_the_size_asked_for():
    env = make_env(dict(env_name="Reach-v9"))
    env.reset(0)
    np.testing.assert_array_equal(env.render(64)[::2, ::2], env.native.render())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (dict(seen=spaces.Dict(q=box(2), mission=spaces.Text(9))), "entry 'mission' is a Text.*FilterObs"),
        (dict(seen=spaces.Dict()), "Spaces-v9: The observation space .* is empty"),
        (dict(taken=spaces.Tuple([box(1), spaces.Discrete(2)])), "must be all Box, or all Discrete"),
        (dict(taken=spaces.MultiBinary(70)), "combinations, and the limit is 4,096"),
        (dict(sen=1), "env_cfg.sen is not a known key of Spaces. Did you mean 'seen'"),
        (dict(extra_wrappers=dict(type="ClipActoin")), r"extra_wrappers.type .* Did you mean 'ClipAction'"),
        (dict(extra_wrappers=dict(times=2)), "extra_wrappers.type is missing"),
        (dict(extra_wrappers=[dict(type="Repeat", times="x")]), "extra_wrappers.0.times is 'x'"),
        (dict(extra_wrappers=dict(type="NormalizeObservation")), "Set agent_cfg.obs_norm=True"),
        (
            dict(taken=spaces.Discrete(2), extra_wrappers=dict(type="ClipAction")),
            r"extra_wrappers \(ClipAction\) cannot wrap Spaces-v9",
        ),
    ],
)
def test_what_cannot_work_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        make(**keys)


@pytest.mark.parametrize("value", ["earth", [9, 8], None])
def test_an_argument_that_the_env_cannot_compute_with_is_named(value):
    env = make_env(dict(env_name="Pendulum-v1", g=value))
    env.reset(0)
    with pytest.raises(InputError, match="env_cfg.g is .* its default is 10.0"):
        env.step(np.zeros(1, np.float32))


def test_a_reset_without_an_info_is_refused(monkeypatch):
    env = make()
    monkeypatch.setattr(env.native, "reset", lambda seed, options: np.zeros(2))
    with pytest.raises(InputError, match=r"must give \(observation, info\)"):
        env.reset(0)


@pytest.mark.parametrize("choice", [2, -1, 0.5])
def test_an_expert_must_give_one_of_the_choices(monkeypatch, choice):
    class Wrong(Expert):
        def act(self, obs):
            return choice

    monkeypatch.setitem(EXPERTS.module_dict, "CartPole-v1", Wrong)
    with pytest.raises(
        InputError, match=f"Wrong.act gave {choice}, but must give a whole number from 0 to 1"
    ):
        record_episode(make_env(dict(env_name="CartPole-v1")), Recording(num=1))


def test_an_old_task_without_shimmy_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "shimmy", None)
    with pytest.raises(InputError, match="Install pyrl with its gym extra"):
        make_env(dict(env_name="gym:Pendulum-v1"))


@pytest.mark.mujoco
def test_mujoco_takes_its_own_keys_and_refuses_others():
    env = make_env(dict(env_name="InvertedPendulum-v5", reset_noise_scale=0))
    assert (env.spec.action_high, env.spec.horizon) == ((3,), 1000) and not env.reset(0)["state"].any()
    with pytest.raises(InputError, match="cannot be built: .*'reset_noise'"):
        make_env(dict(env_name="InvertedPendulum-v5", reset_noise=0))
