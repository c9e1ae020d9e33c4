"""A user's replay buffer is built from `replay_cfg.type`, or refused with the cause."""

import pytest

import pyrl
from pyrl.data.buffer_config import BufferConfig, StockBufferConfig
from pyrl.registry import BUFFERS
from tests.data.test_replay import CPU, SPEC


class Sized(pyrl.ReplayBuffer):
    def __init__(self, capacity, spec, device, size: int):
        super().__init__(capacity, spec, device)
        self.size = size


class Passing(Sized):
    def __init__(self, *args, rate: float = 0.5, **kwargs):
        super().__init__(*args, **kwargs)
        self.rate = rate


class Bare(pyrl.ReplayBuffer):
    pass


class Deviceless(pyrl.ReplayBuffer):
    def __init__(self, capacity, spec):
        super().__init__(capacity, spec, CPU)


class Unrelated:
    pass


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    for each in (Sized, Passing, Bare, Deviceless, Unrelated):
        monkeypatch.setitem(BUFFERS.module_dict, each.__name__, each)


def build(**keys):
    return BufferConfig.parse(dict(capacity=8, **keys), "replay_cfg").build(4, SPEC, CPU)


def test_the_type_picks_the_class_which_gets_its_own_keys():
    assert type(build(type="ReplayMemory")) is pyrl.ReplayBuffer and type(build(type="Bare")) is Bare
    buffer = build(type="Passing", size=3e0, rate=1, num_procs=2)
    assert (type(buffer), buffer.capacity, buffer.size, buffer.rate) == (Passing, 4, 3, 1)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (dict(type="Passing", size=1, rtae=1), "replay_cfg.rtae is not a known key, and Passing's.*'rate'"),
        (dict(type="Sized"), "replay_cfg.size is missing"),
        (dict(type="Sized", size="big", cache_size=0), "(?s)size is 'big'.*replay_cfg.cache_size is 0"),
        (dict(type="ReplayMemory", size=1), "replay_cfg.size is not a known key"),
        (dict(type="ReplayMemory", record=dict(num=0)), "replay_cfg.record.num is 0"),
        (dict(type="Unrelated"), "replay_cfg.type is 'Unrelated', which must be a subclass of pyrl.Replay"),
        (dict(type="Deviceless"), "'Deviceless', whose constructor must take .* device"),
    ],
)
def test_a_wrong_class_or_key_is_refused_before_anything_is_built(keys, cause):
    with pytest.raises(pyrl.InputError, match=cause):
        BufferConfig.parse(keys, "replay_cfg")


def test_demonstrations_take_no_buffer_of_the_users():
    with pytest.raises(pyrl.InputError, match="demos.type is 'Bare', but only the replay_cfg of an off-p"):
        StockBufferConfig.parse(dict(type="Bare"), "demos")
