"""The example's sampling, against numbers worked out by hand."""

import io
import pickle

import pytest
import torch

from pyrl.config.load import custom_imports, load_config
from pyrl.data.buffer_config import BufferConfig
from tests.data.test_replay import CPU, SPEC, chain
from tests.runs import REPOSITORY


@pytest.fixture(scope="module")
def section():
    cfg = load_config(REPOSITORY / "examples/prioritized_replay_config.py")
    custom_imports(cfg).apply()
    keys = {**cfg["replay_cfg"], "alpha": 0.5, "beta": 1, "eps": 0}
    # As it reaches a rank.
    return pickle.loads(pickle.dumps(BufferConfig.parse(keys, "replay_cfg")))


@pytest.fixture
def buffer(section):
    """Transitions 2 to 5, in a ring that has wrapped, with the priorities 1 to 4."""
    torch.manual_seed(0)
    buffer = section.build(4, SPEC, CPU)
    buffer.add(chain(0, 3))
    buffer.add(chain(3, 3))
    buffer.update_priorities(buffer.indices(), torch.tensor([1.0, 4, 9, 16]))
    return buffer


def shares(buffer):
    numbers = buffer.sample(40_000).actions[:, 0].long()
    return {n: share for n, share in enumerate((numbers.bincount() / len(numbers)).tolist()) if share}


def test_sampling_follows_the_priorities_and_the_weights_undo_that(buffer):
    assert shares(buffer) == pytest.approx({2: 0.1, 3: 0.2, 4: 0.3, 5: 0.4}, abs=0.01)
    batch = buffer.sample(200)
    torch.testing.assert_close(batch.weights, 1 / (batch.actions[:, 0] - 1))
    assert torch.equal(buffer.gather(batch.indices).actions, batch.actions)


def test_a_new_transition_gets_the_largest_priority(buffer):
    buffer.add(chain(6, 1))
    assert shares(buffer) == pytest.approx({3: 2 / 13, 4: 3 / 13, 5: 4 / 13, 6: 4 / 13}, abs=0.01)


@pytest.mark.parametrize(
    ("capacity", "wanted"),
    [(9, {2: 1 / 14, 3: 2 / 14, 4: 3 / 14, 5: 4 / 14, 6: 4 / 14}), (3, {4: 3 / 11, 5: 4 / 11, 6: 4 / 11})],
)
def test_priorities_are_saved_with_their_transitions(section, buffer, capacity, wanted):
    torch.save(buffer.state_dict(), file := io.BytesIO())
    restored = section.build(capacity, SPEC, CPU)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    restored.add(chain(6, 1))
    assert shares(restored) == pytest.approx(wanted, abs=0.01)
