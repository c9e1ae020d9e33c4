"""Data sets that Minari itself wrote, as demonstrations."""

import json
import sys
from dataclasses import replace

import gymnasium as gym
import h5py
import numpy as np
import pytest
from gymnasium import spaces

import pyrl
import tests.gymnasium_tasks  # noqa: F401
import tests.toys  # noqa: F401
from pyrl.cli.main import main
from pyrl.data.buffer_config import BufferConfig
from pyrl.data.formats.scanning import scan
from pyrl.demos.prepare import prepare_demos
from pyrl.errors import InputError
from pyrl.sim.make import make_env
from tests.data.demo_samples import CLONING, TRANSITIONS, in_order, prepare
from tests.runs import REPOSITORY, rows

# Minari asks for an author, a link and so on.
pytestmark = [pytest.mark.minari, pytest.mark.filterwarnings("ignore::UserWarning")]

NAME = "minari:tests/scripted-v0"
PICTURE = spaces.Box(0, 255, (32, 40, 3), np.uint8)
VECTOR = spaces.Box(-1, 1, (2,))


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setenv("PYRL_DEMO_DIR", str(tmp_path / "cache"))


def columns(steps):
    """As Minari's collector keeps them. That collector itself needs JAX."""
    if isinstance(steps[0], dict):
        return {key: columns([step[key] for step in steps]) for key in steps[0]}
    return tuple(map(columns, zip(*steps, strict=True))) if isinstance(steps[0], tuple) else list(steps)


def collect(env, act, episodes, **storage):
    """Write the set NAME, and give its folder."""
    import minari
    from minari.data_collector import EpisodeBuffer

    buffers = []
    for seed in range(episodes):
        obs, info = env.reset(seed=seed)
        steps, seen, infos = [], [obs], [info]
        while not steps or not any(steps[-1][2:]):
            action = act(obs)
            obs, reward, terminated, truncated, info = env.step(action)
            steps.append((action, np.asarray(reward).item(), terminated, truncated))
            seen.append(obs)
            infos.append(info)
        buffers.append(EpisodeBuffer(seed, seed, None, columns(seen), *columns(steps), columns(infos)))
    spaces_of_env = dict(observation_space=env.observation_space, action_space=env.action_space)
    # Spaces as a constructor's arguments cannot be saved.
    described = spaces_of_env if env.spec.id == "Spaces-v9" else dict(env=env)
    made = minari.create_dataset_from_buffers(NAME.removeprefix("minari:"), buffers, **described, **storage)
    return made.storage.data_path.parent


def collect_samples(seen, taken, **storage):
    env = gym.make("Spaces-v9", seen=seen, taken=taken, disable_env_checker=True)
    taken.seed(0)
    actions = [taken.sample() for _ in range(3)]
    upcoming = iter(actions)
    return collect(env, lambda obs: next(upcoming), 1, **storage), actions


def train(tmp_path, changes):
    common = {
        "agent_cfg.demo_replay_cfg": dict(type="ReplayMemory", buffer_filenames=NAME),
        "rollout_cfg.num_procs": 1,
        "eval_cfg.num_procs": 1,
    }
    return pyrl.run("gymnasium/ppo_cartpole", seed=0, work_dir=str(tmp_path), cfg_options=common | changes)


def test_dapg_from_a_minari_set_balances_the_pole_sooner_than_ppo(tmp_path):
    collect(gym.make("CartPole-v1"), lambda obs: int(obs @ [0.1, 0.5, 10, 2] > 0), episodes=4)
    short = {
        "train_cfg": dict(total_steps=2048, n_steps=512),
        "agent_cfg": dict(batch_size=64, max_kl=None, actor_cfg=dict(optim_cfg=dict(lr=5e-3))),
        "eval_cfg.num": 5,
    }
    dapg = train(tmp_path / "dapg", short | {"agent_cfg.dapg_lambda": 10}).evaluation
    ppo = train(tmp_path / "ppo", short | {"agent_cfg.dapg_lambda": 0}).evaluation
    losses = [row["dapg/demo_nll_loss"] for row in rows(tmp_path / "dapg")]
    assert dapg["mean_reward"] > max(400, ppo["mean_reward"])
    # Guessing between the two actions costs log 2.
    assert losses[-1] < min(losses[0], np.log(2) / 2)
    assert not (tmp_path / "cache").exists()


def test_dapg_learns_from_jpeg_pictures_and_a_tuple_of_choices(tmp_path):
    env = gym.make("Lamps-v9")
    collect(env, lambda obs: env.unwrapped.answer(), episodes=20)
    encoder = dict(
        type="NatureCNN", in_channel="image_channels", image_size="image_size", out_feature_size=16
    )

    def network(encoder, outputs):
        mlp = dict(type="LinearMLP", mlp_spec=["16 + agent_shape", 32, outputs], norm_cfg=None)
        return dict(_delete_=True, type="Visuomotor", visual_nn_cfg=encoder, mlp_cfg=mlp)

    changes = {
        "custom_imports": dict(imports=["tests.gymnasium_tasks"], paths=[str(REPOSITORY)]),
        "env_cfg.env_name": "Lamps-v9",
        "agent_cfg.actor_cfg.nn_cfg": network(encoder, "action_shape"),
        "agent_cfg.critic_cfg.nn_cfg": network(encoder, 1),
        "agent_cfg.clone_cfg": dict(steps=150, batch_size=16, lr=3e-3, loss_type="nll"),
        "agent_cfg.actor_cfg.optim_cfg.lr": 1e-4,
        "agent_cfg.batch_size": 16,
        "agent_cfg.num_epoch": 1,
        "train_cfg": dict(total_steps=32, n_steps=32),
        "eval_cfg.num": 30,
    }
    assert train(tmp_path / "run", changes).evaluation["success_rate"] == 1


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize(
    ("seen", "taken"),
    [
        (spaces.Dict(a=VECTOR, b=spaces.Dict(c=spaces.Box(-1, 1, (3,), np.float64))), VECTOR),
        (spaces.Discrete(4, start=2), spaces.Discrete(3, start=-1)),
        (spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2, 2))]), spaces.MultiDiscrete([2, 3])),
        (spaces.Dict(pixels=PICTURE, q=VECTOR), spaces.Dict(arm=spaces.Box(0, 9, (2, 2)), grip=VECTOR)),
    ],
)
def test_a_set_gives_what_its_env_gives(seen, taken, data_format):
    folder, actions = collect_samples(seen, taken, data_format=data_format, jpeg_encoding=False)
    env = make_env(dict(env_name="Spaces-v9", seen=seen, taken=taken))
    [path] = prepare(NAME, env.spec, TRANSITIONS)
    assert prepare(folder, env.spec, TRANSITIONS) == [path]
    batch, obs = in_order(path, TRANSITIONS), env.reset(0)
    for step, action in enumerate(actions):
        following = env.step(batch.actions[step].numpy()).obs
        np.testing.assert_equal(env.native.given, action)
        np.testing.assert_equal({key: batch.obs[key][step].numpy() for key in obs}, obs)
        np.testing.assert_equal({key: batch.next_obs[key][step].numpy() for key in obs}, following)
        obs = following


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_success_is_taken_from_the_steps_infos_and_not_from_the_resets(data_format, capsys):
    class Boastful(gym.Wrapper):
        def reset(self, **keys):
            self.tries = keys["seed"] == 1
            return self.env.reset(**keys)[0], {"success": True}

    env = Boastful(gym.make(replace(gym.spec("Reach-v9"), entry_point="tests.toys:Reach")))
    collect(env, lambda obs: np.clip(4 * (obs[2:4] - obs[:2]), -1, 1) * env.tries, 3, data_format=data_format)
    assert [episode.success for episode in scan(prepare(NAME)[0]).episodes] == [False, True, False]
    assert main(["demos", "inspect", NAME, "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["task"], summary["episodes"], summary["successes"]) == ("Reach-v9", 3, 1)


def test_a_set_is_translated_once_and_not_in_a_dry_run(tmp_path, monkeypatch):
    collect_samples(spaces.Discrete(3), VECTOR)
    memory = BufferConfig(buffer_filenames=NAME)
    assert prepare_demos(memory, None, None, CLONING, key="demos", num_procs=1, dry_run=True) == []
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "minari.dataset.minari_storage", None)
        with pytest.raises(InputError, match="Install pyrl with its minari extra"):
            prepare(NAME)
    [path] = prepare(NAME)
    monkeypatch.setitem(sys.modules, "minari.dataset.minari_storage", None)
    assert prepare(NAME) == [path] == list((tmp_path / "cache").glob("*.h5"))


def test_a_choice_outside_the_sets_own_space_is_refused():
    folder, _ = collect_samples(VECTOR, spaces.Discrete(3, start=1))
    with h5py.File(folder / "data/main_data.hdf5", "r+") as file:
        file["episode_0/actions"][1] = 0
    with pytest.raises(InputError, match="Episode 0 of the Minari data set .* action 0 is outside Discrete"):
        prepare(NAME)


def test_minari_is_never_left_to_build_the_env_that_a_set_names():
    folder, _ = collect_samples(VECTOR, VECTOR, data_format="arrow")
    metadata = folder / "data/metadata.json"
    metadata.write_text(json.dumps({**json.loads(metadata.read_text()), "action_space": None}))
    with pytest.raises(InputError, match="lacks its action_space"):
        prepare(NAME)
