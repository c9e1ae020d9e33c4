"""Chunked BC, Diffusion Policy and ACT, on data whose right answer is known."""

import math

import numpy as np
import pytest
import torch

from pyrl.agents.base import Context
from pyrl.agents.build import build_algorithm, find_algorithm, parse_agent_cfg
from pyrl.agents.diffusion_policy import signal_shares
from pyrl.data.batch import Batch, compute_statistics
from pyrl.distributed import Group
from pyrl.errors import InputError
from pyrl.networks.inputs import blank_obs
from pyrl.spaces import ArraySpec, EnvSpec, vector_keys

SMALL = {
    "ChunkedBC": dict(hidden_sizes=[32, 32]),
    "DiffusionPolicy": dict(unet_widths=[16, 16], blocks_per_level=1, condition_size=32, diffusion_steps=20),
    "ACT": dict(width=16, feedforward_size=32, encoder_layers=1, decoder_layers=1, latent_size=2, dropout=0),
}
STATE = {"state": ArraySpec((2,), "float32")}
OBSERVATIONS = {
    "state": STATE,
    "cloud": STATE | {"xyz": ArraySpec((9, 3), "float32"), "rgb": ArraySpec((9, 3), "uint8")},
    "rgbd": STATE | {"rgb": ArraySpec((6, 16, 16), "uint8"), "depth": ArraySpec((2, 16, 16), "float16")},
    "data set": {
        "observation.images.top": ArraySpec((16, 24, 3), "uint8"),
        "keypoint": ArraySpec((3, 2), "float32"),
    },
}


def make(kind, obs=STATE, size=1, bound=10.0, group=None, spec_keys=(), **keys):
    spec = EnvSpec(obs, (-bound,) * size, (bound,) * size, **dict(spec_keys))
    method = find_algorithm(dict(type=kind))
    defaults = dict(action_steps=4, batch_size=64, optim_cfg=dict(type="Adam", lr=5e-3))
    cfg, _ = parse_agent_cfg(method, {**defaults, **SMALL[kind], **keys}, spec)
    group = group or Group()
    torch.manual_seed(group.rank)
    return build_algorithm(method, cfg, Context(spec, group=group))


class Table:
    """Samples whose chunks are whole."""

    def __init__(self, obs, actions):
        self.obs, self.actions = obs, actions

    def __len__(self):
        return len(self.actions)

    def sample(self, count):
        rows = torch.randint(len(self), (count,))
        mask = torch.ones(count, self.actions.shape[1], dtype=torch.bool)
        return Batch(
            {key: value[rows] for key, value in self.obs.items()}, self.actions[rows], action_mask=mask
        )

    def statistics(self):
        specs = {
            key: ArraySpec(tuple(value.shape[2:]), str(value.dtype)[6:]) for key, value in self.obs.items()
        }
        columns = {key: self.obs[key] for key in vector_keys(specs)} | {"actions": self.actions}
        return compute_statistics(
            [{key: value.flatten(0, 1).numpy() for key, value in columns.items()}], "cpu"
        )


def random_table(obs, count=16, size=1):
    def draw(entry):
        return (255 if entry.dtype == "uint8" else 1) * torch.rand(count, 2, *entry.shape)

    values = {key: draw(entry).to(getattr(torch, entry.dtype)) for key, entry in obs.items()}
    return Table(values, torch.randn(count, 4, size))


def train(agent, table, steps):
    return [agent.run_update(None, table, step / steps) for step in range(steps)]


@torch.no_grad()
def predict(agent, obs, sample=False):
    network = agent.policy.network
    features = network.encode(obs, agent.cfg.obs_steps)
    plan = None if sample else torch.arange(len(features))
    return network.actions.undo(network.model.predict(features, plan))


def two_modes():
    """From the same place, half of the demonstrations go left, and half go right."""
    sides = torch.tensor([-3.0, 3.0]).repeat(32)
    return Table({"state": torch.zeros(64, 2, 2)}, sides[:, None, None].expand(64, 4, 1))


def test_regression_goes_between_two_modes_where_diffusion_takes_either():
    table = two_modes()
    regression = make("ChunkedBC", obs_steps=2, loss_type="mse_loss")
    train(regression, table, 100)
    assert predict(regression, table.obs).abs().max() < 0.5

    trained = make("DiffusionPolicy", prediction="velocity")
    train(trained, table, 200)
    for sampler in ("ddpm", "ddim"):
        agent = make("DiffusionPolicy", prediction="velocity", sampler=sampler)
        agent.policy.load_state_dict(trained.policy.state_dict())
        chunks = predict(agent, table.obs)[..., 0]
        at_a_mode = (chunks - 3 * chunks[:, :1].sign()).abs().amax(1) < 0.6
        assert at_a_mode.float().mean() > 0.85 and 0.25 < (chunks[:, 0] > 0).float().mean() < 0.75


def test_acts_latent_tells_two_modes_apart():
    agent, table = make("ACT", obs_steps=2, kl_weight=0.02), two_modes()
    last = train(agent, table, 200)[-1]
    chunks = predict(agent, table.obs, sample=True)[..., 0]
    # Without the latent, the error of any prediction between the modes would be one deviation.
    assert last["act/abs_err"] < 0.2 and last["act/kl"] > math.log(2) / 2
    assert (chunks < -2.5).all(1).sum() > 10 and (chunks > 2.5).all(1).sum() > 10


@pytest.mark.parametrize(
    "kind, keys, steps",
    [("ChunkedBC", {}, 300), ("ChunkedBC", dict(two_pass=True), 500)],
    ids=["plain", "two passes"],
)
def test_a_speed_that_only_the_history_shows_is_carried_on(kind, keys, steps):
    torch.manual_seed(1)
    states = 100 + torch.randn(500, 2, 2)
    speeds = states[:, 1, 0] - states[:, 0, 0]
    table = Table({"state": states}, speeds[:, None, None] * torch.tensor([1.0, 0.5, 0.0, -1.0])[:, None])
    agent = make(kind, obs_steps=2, **keys)
    train(agent, table, steps)
    assert (predict(agent, table.obs) - table.actions).abs().mean() < 0.15 * table.actions.abs().mean()


@pytest.mark.parametrize("prediction", ["noise", "velocity"])
@pytest.mark.parametrize("sampler, steps", [("ddpm", None), ("ddim", 100), ("ddim", 50)])
def test_with_the_exact_denoiser_of_a_gaussian_sampling_gives_that_gaussian(prediction, sampler, steps):
    keys = dict(diffusion_steps=100, prediction=prediction, sampler=sampler, sampling_steps=steps)
    model, mean, std = make("DiffusionPolicy", **keys).policy.network.model, 0.3, 0.2

    def exact(noisy, _, time):
        share = model.shares[(model.times == time).all(1)].double()
        clean = mean + share.sqrt() * std**2 / (share * std**2 + 1 - share) * (noisy - share.sqrt() * mean)
        noise = (noisy - share.sqrt() * clean) / (1 - share).sqrt()
        return noise if prediction == "noise" else share.sqrt() * noise - (1 - share).sqrt() * clean

    model.forward = exact
    chunks = model.predict(torch.zeros(2000, 2, 2), None)
    assert chunks.mean().item() == pytest.approx(mean, abs=0.01)
    assert chunks.std().item() == pytest.approx(std, rel=0.12)


def test_the_noise_schedule_is_the_cosine_one():
    shares = signal_shares(100)
    assert shares[50] == pytest.approx(0.49384, abs=1e-4) and shares[100] == pytest.approx(shares[99] / 1000)


@pytest.mark.parametrize("observed", OBSERVATIONS)
@pytest.mark.parametrize("kind", SMALL)
def test_each_method_trains_all_of_its_weights_and_reads_each_entry(kind, observed):
    obs = OBSERVATIONS[observed]
    agent, table = make(kind, obs, obs_steps=2, batch_size=4), random_table(obs)
    before = {name: value.clone() for name, value in agent.policy.named_parameters()}
    train(agent, table, 2)
    unchanged = [name for name, value in agent.policy.named_parameters() if torch.equal(value, before[name])]
    # A softmax does not see its bias.
    assert [name for name in unchanged if not name.endswith(("key.bias", "scores.bias"))] == []
    for key in obs:
        changed = table.obs | {key: table.obs[key].flip(0)}
        assert not torch.equal(predict(agent, changed), predict(agent, table.obs))


def test_outside_its_episode_a_chunk_holds_targets_and_makes_no_change():
    batch = Batch({}, torch.full((1, 4, 2), 0.5), action_mask=torch.tensor([[False, True, True, False]]))
    told_by_env = make("ChunkedBC", size=2, spec_keys=dict(delta_actions=(0,)))
    assert told_by_env.chunks(batch)[0].T.tolist() == [[0, 0.5, 0.5, 0], [0.5] * 4]
    told_by_config = make("ChunkedBC", size=2, spec_keys=dict(delta_actions=(0,)), delta_actions=[])
    assert (told_by_config.chunks(batch) == 0.5).all()


def counting(agent):
    """Prediction number p of an episode is 10 p, 10 p + 1, and so on. Returns the histories that it saw."""
    seen = []

    def predict(features, plan):
        seen.append(features[0, :, 0].tolist())
        return (10.0 * plan[:, None] + torch.arange(agent.cfg.action_steps))[..., None]

    agent.policy.network.model.predict = predict
    return seen


def play(policy, steps):
    return [policy.act(np.array([[step + 1, 0]])).item() for step in range(steps)]


def test_a_chunk_is_executed_in_part_and_then_predicted_anew_from_the_history():
    agent = make("ChunkedBC", bound=99, obs_steps=2, execute_steps=3)
    seen = counting(agent)
    assert play(agent.policy, 7) == [0, 1, 2, 10, 11, 12, 20] and seen == [[1, 1], [3, 4], [6, 7]]
    agent.policy.reset()
    assert play(agent.policy, 2) == [0, 1]


def test_diffusions_chunk_begins_at_the_older_observation():
    agent = make("DiffusionPolicy", bound=99)
    counting(agent)
    assert play(agent.policy, 4) == [1, 2, 11, 12]


def test_envs_at_different_steps_share_one_call():
    agent = make("ChunkedBC", bound=99, execute_steps=2)
    counting(agent)
    obs, fresh = blank_obs(agent.spec, 2), agent.policy.initial_state(2)
    _, ahead = agent.policy.step(obs, fresh, True)
    state, actions = {key: torch.stack([ahead[key][0], fresh[key][1]]) for key in fresh}, []
    for _ in range(3):
        action, state = agent.policy.step(obs, state, True)
        actions.append(action[:, 0].tolist())
    assert actions == [[1, 0], [10, 1], [11, 10]]


@pytest.mark.parametrize("rate", [0.0, 1e-8, 0.01, 0.7, 100.0])
def test_temporal_ensembling_weighs_the_oldest_prediction_most(rate):
    agent = make("ACT", bound=99, temporal_ensemble=rate)
    counting(agent)
    wanted = []
    for step in range(6):
        votes = [10 * plan + step - plan for plan in range(max(0, step - 3), step + 1)]
        wanted.append(np.average(votes, weights=np.exp(-rate * np.arange(len(votes)))))
    assert play(agent.policy, 6) == pytest.approx(wanted, rel=1e-4)


def test_the_policy_is_the_moving_average_of_the_trained_weights():
    agent, table = make("ChunkedBC", obs_steps=2, ema_decay=0.6), random_table(STATE)
    average = 0
    for step, decay in enumerate([0, 1 - 2**-0.75, 1 - 3**-0.75, 0.6, 0.6]):
        agent.run_update(None, table, 0.1 + step / 10)
        average = decay * average + (1 - decay) * agent.online.model.mlp[0].weight.detach()
    torch.testing.assert_close(agent.policy.network.model.mlp[0].weight, average)


def test_relative_actions_follow_the_position_far_outside_the_data():
    states = torch.randn(64, 2, 2)
    table = Table({"state": states}, states[:, 1:, :1] + torch.tensor([1.0, 2, 3, 4])[:, None])
    agent = make("ChunkedBC", bound=999, obs_steps=2, actions_relative_to="state")
    train(agent, table, 100)
    assert [agent.policy.act(np.array([[x, 0]])).item() for x in (500, 0)] == pytest.approx([501, 502], abs=2)


@pytest.mark.parametrize(
    "kind, keys, message",
    [
        ("ChunkedBC", dict(execute_steps=5), "execute_steps is 5, but a chunk has only 4"),
        ("DiffusionPolicy", dict(execute_steps=4), "execute_steps is 4, but a chunk has only 3"),
        ("DiffusionPolicy", dict(action_steps=5), "multiple of 2"),
        ("DiffusionPolicy", dict(unet_widths=[12]), "multiple of 8"),
        ("DiffusionPolicy", dict(sampling_steps=21), "above diffusion_steps"),
        ("DiffusionPolicy", dict(action_norm=None), "needs actions within"),
        ("ACT", dict(num_heads=3), "multiple of num_heads"),
        ("ACT", dict(obs_keys=["stat"]), "Did you mean 'state'"),
        ("ACT", dict(delta_actions=[1]), "entries are 0 to 0"),
        ("ACT", dict(actions_relative_to="pose"), "must name an observed vector"),
        ("ACT", dict(obs=OBSERVATIONS["cloud"], visual_nn_cfg=dict(type="ResNet")), "no image is observed"),
        (
            "ACT",
            dict(obs=OBSERVATIONS["rgbd"], visual_nn_cfg=dict(type="ResNet", depth=10, pooling="keypoints")),
            "single",
        ),
        ("ACT", dict(spec_keys=dict(num_choices=3)), "needs continuous actions"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(kind, keys, message):
    with pytest.raises(InputError, match=message):
        make(kind, **keys)
