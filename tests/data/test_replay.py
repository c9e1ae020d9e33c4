import io

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrl.data.batch import Batch
from pyrl.data.replay_buffer import ReplayBuffer
from pyrl.errors import InputError
from pyrl.spaces import ArraySpec, EnvSpec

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
    return Batch(
        observations(starts), numbers.float()[:, None], -numbers.float(), observations(ends), numbers % 2 == 1
    )


def chain(first, count):
    numbers = torch.arange(first, first + count)
    return transitions(numbers, numbers, numbers + 1)


def contents(buffer, draws=600):
    """Row number -> the labels of its two observations, having checked that each row is whole."""
    batch = buffer.sample(draws)
    numbers = batch.actions[:, 0].long()
    assert torch.equal(batch.rewards, -numbers.float()) and torch.equal(batch.dones, numbers % 2 == 1)
    labels = [obs["state"][:, 0].long().cpu() for obs in (batch.obs, batch.next_obs)]
    for obs, label in zip((batch.obs, batch.next_obs), labels, strict=True):
        assert torch.equal(obs["rgb"].cpu(), observations(label)["rgb"])
    return {n: (a, b) for n, a, b in zip(numbers.tolist(), *(x.tolist() for x in labels), strict=True)}


@settings(max_examples=60)
@given(
    capacity=st.integers(1, 12),
    additions=st.lists(
        st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=15),
        min_size=1,
        max_size=8,
    ),
)
def test_holds_exactly_the_latest_rows_however_observations_repeat(capacity, additions):
    torch.manual_seed(0)
    buffer, history = ReplayBuffer(capacity, SPEC, CPU), []
    for pairs in additions:
        buffer.add(transitions(range(len(history), len(history) + len(pairs)), *zip(*pairs, strict=True)))
        history += pairs
        assert len(buffer) == min(capacity, len(history))
        assert contents(buffer) == dict(list(enumerate(history))[-capacity:])
        assert buffer.stored_observations <= 2 * len(buffer)


def test_an_observation_is_stored_once_with_interleaved_envs():
    buffer = ReplayBuffer(300, SPEC, CPU)
    for step in range(250):
        starts = torch.tensor([0, 10_000, 20_000]) + step + step // 50
        buffer.add(transitions(range(3 * step, 3 * step + 3), starts, starts + 1))
    assert buffer.stored_observations == 300 + 2 * 3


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
    buffer.add(Batch(obs, torch.zeros(8, 1), torch.zeros(8), obs, torch.zeros(8, dtype=torch.bool)))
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
    buffer = ReplayBuffer(5, SPEC, torch.device(device), ahead=True)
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
