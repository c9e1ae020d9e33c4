import io

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrl.data.batch import Batch, Rollout
from pyrl.data.replay_buffer import ReplayBuffer
from pyrl.data.rollout_buffer import RolloutBuffer
from pyrl.errors import InputError
from pyrl.spaces import ArraySpec, EnvSpec
from tests.data.demo_samples import TRANSITIONS, counting_spec, open_stream, write_ours
from tests.runs import REPOSITORY

CPU = torch.device("cpu")
SPEC = EnvSpec({"state": ArraySpec((2,), "float32"), "rgb": ArraySpec((4, 3), "uint8")}, (-1.0,), (1.0,))


def observations(labels):
    labels = torch.as_tensor(labels)
    return {
        "state": labels.float()[:, None].expand(-1, 2),
        "rgb": (labels % 256).byte()[:, None, None].expand(-1, 4, 3),
    }


def transitions(numbers, starts, ends):
    numbers = torch.as_tensor(numbers)
    actions, rewards, dones = numbers.float()[:, None], -numbers.float(), numbers % 2 == 1
    return Rollout.from_transitions(Batch(observations(starts), actions, rewards, observations(ends), dones))


def collected(first, num_envs, steps):
    """The collector's rollout of (start, end) labels. An episode goes on where the next start is its end."""
    starts, ends = torch.tensor(steps).T
    numbers, size = torch.arange(first, first + len(steps)), len(steps)
    buffer = RolloutBuffer(SPEC, num_envs, CPU)
    buffer.begin(size)
    buffer.write_actions(slice(0, size), observations(starts), numbers.float()[:, None], {})
    buffer.write_rewards(slice(0, size), -numbers.float(), numbers % 2 == 1)
    ended = [row for row in range(size) if row + num_envs >= size or starts[row + num_envs] != ends[row]]
    buffer.end_episodes(torch.tensor(ended[::-1]), observations(ends[ended[::-1]]))
    return buffer.finish(observations([-1] * num_envs))


def stored_observations(buffer):
    columns = buffer.state_dict()["rows"]
    return len(torch.cat([columns["slot"], columns["next_slot"]]).unique())


def chain(first, count):
    numbers = torch.arange(first, first + count)
    return transitions(numbers, numbers, numbers + 1)


def contents(buffer, count=600):
    """Row number -> the labels of its two observations, having checked that each row is whole."""
    batch = buffer.sample(count)
    numbers = batch.actions[:, 0].long()
    assert torch.equal(batch.rewards, -numbers.float()) and torch.equal(batch.dones, numbers % 2 == 1)
    labels = [obs["state"][:, 0].long().cpu() for obs in (batch.obs, batch.next_obs)]
    for obs, label in zip((batch.obs, batch.next_obs), labels, strict=True):
        assert torch.equal(obs["rgb"].cpu(), observations(label)["rgb"])
    return {n: (a, b) for n, a, b in zip(numbers.tolist(), *(x.tolist() for x in labels), strict=True)}


@settings(max_examples=60)
@given(
    capacity=st.integers(1, 12),
    num_envs=st.integers(1, 4),
    additions=st.lists(
        st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1)), min_size=1, max_size=15),
        min_size=1,
        max_size=8,
    ),
)
def test_holds_exactly_the_latest_rows_however_observations_repeat(capacity, num_envs, additions):
    torch.manual_seed(0)
    buffer, history = ReplayBuffer(capacity, SPEC, CPU), []
    for pairs in additions:
        indices = buffer.add(collected(len(history), num_envs, pairs))
        history += pairs
        assert buffer.gather(indices).actions[:, 0].tolist() == list(range(len(history)))[-len(indices) :]
        assert len(indices) == min(capacity, len(pairs))
        assert torch.equal(buffer.indices()[-len(indices) :], indices)
        assert len(buffer) == min(capacity, len(history))
        assert contents(buffer) == dict(list(enumerate(history))[-capacity:])
        assert len(buffer.state_dict()["obs"]["state"]) <= 2 * len(buffer)


@pytest.mark.parametrize("size", [3, 7, 30])
def test_an_observation_is_stored_once_however_rollouts_cut_the_episodes(size):
    buffer, steps, history = ReplayBuffer(300, SPEC, CPU), [0, 0, 0], []
    while len(history) < 750:
        for row in range(size):
            step, steps[row % 3] = steps[row % 3], steps[row % 3] + 1
            history.append((start := 10_000 * (row % 3) + step + step // 50, start + 1))
        buffer.add(collected(len(history) - size, 3, history[-size:]))
    assert stored_observations(buffer) == len({label for pair in history[-300:] for label in pair})
    assert len(buffer.state_dict()["obs"]["state"]) <= 300 + 4 * 3


def test_a_buffer_of_format_1_loads_whole_and_gives_the_samples_that_it_gave():
    saved = torch.load(REPOSITORY / "tests/fixtures/replay_v1.pt", weights_only=True)
    starts = [100 * env + step + 10 * (step >= 4) for step in range(7) for env in range(2)]
    filled, loaded = ReplayBuffer(10, SPEC, CPU), ReplayBuffer(10, SPEC, CPU)
    for first in range(0, 14, 2):
        filled.add(collected(first, 2, [(start, start + 1) for start in starts[first : first + 2]]))
    loaded.load_state_dict(saved)
    for buffer, numbers in [
        (filled, [4, 9, 13, 10, 13, 9, 7, 13, 7, 13, 11, 6]),
        (loaded, [8, 13, 7, 4, 7, 13, 11, 7, 11, 7, 5, 10]),
    ]:
        torch.manual_seed(0)
        assert buffer.sample(12).actions[:, 0].tolist() == numbers
        assert contents(buffer) == {n: (starts[n], starts[n] + 1) for n in range(4, 14)}
        assert stored_observations(buffer) == 14
        buffer.add(chain(14, 5))
        assert contents(buffer) == {
            n: (start, start + 1) for n, start in enumerate([*starts, *range(14, 19)]) if n >= 9
        }


@pytest.mark.parametrize("capacity", [5, 50])
def test_preloading_adds_one_pass_or_what_fits(tmp_path, capacity):
    buffer = ReplayBuffer(capacity, counting_spec(), CPU)
    with open_stream([write_ours(tmp_path / "a.h5", [4, 5])], TRANSITIONS) as stream:
        buffer.preload(stream)
    batch = buffer.gather(buffer.indices())
    assert len(batch.actions.unique()) == len(buffer) == min(capacity, 9)
    assert torch.equal(batch.next_obs["state"], batch.obs["state"] + torch.tensor([0, 1]))


def test_statistics_are_of_the_transitions_held():
    buffer = ReplayBuffer(3000, SPEC, CPU)
    buffer.add(chain(0, 2000))
    buffer.add(chain(2000, 2000))
    found, wanted = buffer.statistics(), torch.tensor([1000, 3999, 2499.5, ((3000**2 - 1) / 12) ** 0.5])
    assert found.keys() == {"state", "actions"}
    for name, width in (("state", 2), ("actions", 1)):
        torch.testing.assert_close(torch.stack(found[name]), wanted[:, None].expand(-1, width))


def test_sampling_is_uniform():
    torch.manual_seed(0)
    buffer = ReplayBuffer(10, SPEC, CPU)
    buffer.add(chain(0, 10))
    counts = buffer.sample(20_000).actions[:, 0].long().bincount()
    assert counts.min() > 1850 and counts.max() < 2150


def test_memory_is_touched_only_as_it_fills():
    spec = EnvSpec({"state": ArraySpec((1000,), "float32")}, (-1.0,), (1.0,))
    before = psutil.Process().memory_info().rss
    buffer = ReplayBuffer(100_000, spec, CPU)
    obs = {"state": torch.rand(8, 1000)}
    buffer.add(Rollout.from_transitions(Batch(obs, torch.zeros(8, 1), torch.zeros(8), obs, torch.zeros(8))))
    assert psutil.Process().memory_info().rss - before < 40e6
    file = io.BytesIO()
    torch.save(buffer.state_dict(), file)
    assert file.tell() < 100e3


@pytest.mark.parametrize("capacity", [4, 10, 20])
def test_a_saved_buffer_continues_with_any_capacity(capacity):
    torch.manual_seed(0)
    buffer = ReplayBuffer(10, SPEC, CPU)
    buffer.add(chain(0, 7))
    buffer.add(chain(7, 7))
    file = io.BytesIO()
    torch.save(buffer.state_dict(), file)
    file.seek(0)
    restored = ReplayBuffer(capacity, SPEC, CPU)
    restored.load_state_dict(torch.load(file, weights_only=True))
    restored.add(chain(14, 2))
    assert contents(restored) == {n: (n, n + 1) for n in range(max(4, 16 - capacity), 16)}


def test_a_buffer_of_another_env_is_refused():
    other = ReplayBuffer(4, EnvSpec({"state": ArraySpec((3,), "float32")}, (-1.0,), (1.0,)), CPU)
    with pytest.raises(InputError, match="saved replay buffer holds"):
        ReplayBuffer(4, SPEC, CPU).load_state_dict(other.state_dict())


def test_a_capacity_past_the_machine_is_refused():
    with pytest.raises(InputError, match="replay_cfg.capacity"):
        ReplayBuffer(10**15, SPEC, CPU)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sampling_ahead_gives_whole_rows_and_forgets_on_clear(device):
    torch.manual_seed(0)
    buffer = ReplayBuffer(5, SPEC, torch.device(device), prefetch=True)
    for first in range(0, 60, 3):
        buffer.add(chain(first, 3))
        assert all(pair == (n, n + 1) for n, pair in contents(buffer).items())
    assert buffer.sample(7).actions.shape == (7, 1)
    assert buffer.sample(600).actions.device.type == device
    buffer.clear()
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(600)
    buffer.add(chain(100, 2))
    assert set(contents(buffer)) == {100, 101}
    buffer.close()
