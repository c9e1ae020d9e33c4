"""The stream's promises: once a pass, a bounded window, reading ahead, and an exact resume."""

import io
import threading
import weakref

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrl.data.batch import TRANSITION_FIELDS, SampleSpec
from pyrl.data.demo_set import DemoSet
from pyrl.data.demo_stream import Uploader
from pyrl.data.formats.reading import EpisodeReader
from pyrl.errors import InputError
from tests.data.demo_samples import (
    CLONING,
    TRANSITIONS,
    in_order,
    labels,
    open_stream,
    prepare,
    write_arrays,
    write_ours,
    write_robomimic,
)
from tests.runs import wait_until

LENGTHS = [7, 1, 12, 5, 9, 6]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_ours(tmp_path_factory.mktemp("demos") / "a.h5", LENGTHS)


def every_label(lengths):
    return [1000 * number + step for number, length in enumerate(lengths) for step in range(length)]


@settings(max_examples=30)
@given(
    files=st.lists(st.lists(st.integers(1, 12), min_size=1, max_size=4), min_size=1, max_size=4),
    window=st.integers(2, 100),
    batch=st.integers(1, 40),
    ranks=st.integers(1, 5),
    synchronized=st.booleans(),
    seed=st.integers(0, 2**31),
)
def test_every_transition_comes_once_a_pass(
    tmp_path_factory, files, window, batch, ranks, synchronized, seed
):
    folder, lengths, paths = tmp_path_factory.mktemp("pass"), [], []
    for index, episodes in enumerate(files):
        paths.append(write_ours(folder / f"{index}.h5", episodes, first=len(lengths)))
        lengths += episodes
    shares = []
    for rank in range(ranks):
        with open_stream(
            paths, TRANSITIONS, seed, rank, ranks, capacity=window, synchronized=synchronized
        ) as stream:
            served, size = [], len(stream)
            while len(served) < 2 * size:
                rows = stream.sample(batch)
                number, step = rows.obs["state"].T
                assert len(step) == batch and torch.equal(rows.actions[:, 0], 1000 * number + step)
                assert torch.equal(rows.next_obs["state"], rows.obs["state"] + torch.tensor([0, 1]))
                assert torch.equal(rows.rewards, step)
                assert rows.dones.tolist() == [
                    lengths[int(n)] == t + 1 for n, t in rows.obs["state"].tolist()
                ]
                served += labels(rows)
        shares.append((served[:size], served[size : 2 * size]))
    # A set that fits the window, or has fewer rows than there are ranks, is held whole by each rank.
    whole = sum(lengths) <= window or sum(lengths) < ranks
    for one_pass in zip(*shares, strict=True):
        for rows in one_pass if whole else [sum(one_pass, [])]:
            assert sorted(rows) == every_label(lengths)


@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=5),
    obs_steps=st.integers(1, 11),
    action_steps=st.integers(1, 9),
    fields=st.sampled_from([CLONING.fields, TRANSITION_FIELDS]),
    window=st.integers(2, 30),
    rank=st.integers(0, 2),
    seed=st.integers(0, 2**31),
)
def test_sequences_are_those_of_whole_episodes_in_the_order_of_single_steps(
    tmp_path_factory, lengths, obs_steps, action_steps, fields, window, rank, seed
):
    paths, action_steps = (
        [write_ours(tmp_path_factory.mktemp("a") / "a.h5", lengths)],
        min(action_steps, max(lengths)),
    )
    past = seed % min(obs_steps, action_steps)
    sequences, count = SampleSpec(fields, obs_steps, action_steps, past), sum(lengths) + 3

    def opened(sample_spec):
        return open_stream(paths, sample_spec, seed, rank, rank + 1, capacity=window)

    with opened(SampleSpec(fields)) as single, opened(sequences) as stream, opened(sequences) as resumed:
        plain, batch = single.sample(count), stream.sample(count)
        resumed.load_state_dict(stream.state_dict())
        torch.testing.assert_close(vars(resumed.sample(5)), vars(stream.sample(5)), rtol=0, atol=0)

    def history(number, step):
        states = [[number, max(0, t)] for t in range(step - obs_steps + 1, step + 1)]
        return states if obs_steps > 1 else states[0]

    assert (batch.action_mask is None) == (action_steps == 1)
    torch.testing.assert_close((batch.rewards, batch.dones), (plain.rewards, plain.dones))
    for index, (number, step) in enumerate(plain.obs["state"].int().tolist()):
        assert batch.obs["state"][index].tolist() == history(number, step)
        if "next_obs" in fields:
            assert batch.next_obs["state"][index].tolist() == history(number, step + 1)
        chunk = range(step - past, step - past + action_steps)
        actions = [[1000 * number + min(max(t, 0), lengths[number] - 1)] for t in chunk]
        assert batch.actions[index].tolist() == (actions if action_steps > 1 else actions[0])
        if action_steps > 1:
            assert batch.action_mask[index].tolist() == [0 <= t < lengths[number] for t in chunk]


def test_the_history_of_a_next_observation_that_the_file_keeps_apart(tmp_path):
    batch = in_order(write_robomimic(tmp_path / "a.h5"), SampleSpec(TRANSITION_FIELDS, 3), capacity=6)
    assert batch.next_obs["object"][:, :, 1].tolist() == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4]] * 3


def test_a_chunk_longer_than_every_episode_is_refused_when_the_files_are_checked(path):
    assert prepare(path, fields=SampleSpec(action_steps=12)) == [path]
    with pytest.raises(InputError, match="chunks of 13 actions, but the longest episode in .*a.h5 has 12"):
        prepare(path, fields=SampleSpec(action_steps=13))


@pytest.mark.parametrize("keys", [dict(obs_steps=0), dict(action_steps=1.5), dict(fields=("obs", "reward"))])
def test_a_wrong_sample_spec_is_refused(keys):
    with pytest.raises(InputError, match=f"SampleSpec.{next(iter(keys))} is"):
        SampleSpec(**keys)


def test_statistics_cover_the_whole_set_and_are_equal_on_every_rank(tmp_path):
    rng = np.random.default_rng(0)
    vectors = {"state": 1e4 + rng.normal(size=(60, 3)), "grip": np.ones(60), "actions": rng.random((60, 2))}
    vectors = {name: values.astype(np.float32) for name, values in vectors.items()}
    arrays = {name if name == "actions" else f"obs/{name}": values for name, values in vectors.items()}
    path = write_arrays(
        tmp_path / "a.h5",
        arrays | {"obs/depth": np.ones((60, 1, 2, 2)), "episode_dones": np.arange(60) == 20},
    )
    found = []
    for rank, keys in [(0, dict(capacity=10)), (1, dict(capacity=10)), (0, {})]:
        with open_stream([path], SampleSpec(obs_steps=2), rank=rank, world_size=2, **keys) as stream:
            found.append(stream.statistics())
    torch.testing.assert_close(found[0], found[1], rtol=0, atol=0)
    wanted = {
        name: [torch.tensor(f(values.astype(float), 0)).float() for f in (np.min, np.max, np.mean, np.std)]
        for name, values in vectors.items()
    }
    torch.testing.assert_close(found[1:], [wanted, wanted])


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ({}, [5005, 2006, 2007, 2011, 3, 3002, 4005, 2008, 3004, 2002]),
        (dict(max_memory=400), [2006, 2007, 1000, 1, 3004, 3000, 5005, 4008, 2002, 2003]),
    ],
)
def test_a_seed_gives_the_order_that_saved_positions_of_format_1_refer_to(path, keys, wanted):
    with open_stream([path], seed=3, rank=1, world_size=2, **keys) as stream:
        assert labels(stream.sample(50))[::5] == wanted


@pytest.mark.parametrize("capacity", [-1, 16])
def test_the_order_follows_the_seed_alone_and_changes_each_pass(path, capacity):
    def order(seed, batch, **keys):
        with open_stream([path], seed=seed, capacity=capacity, **keys) as stream:
            return [label for _ in range(80 // batch) for label in labels(stream.sample(batch))]

    first = order(0, 80)
    assert first == order(0, 5, synchronized=True, cache_size=1) != order(1, 80)
    assert first[:40] != first[40:] and first[:8] != sorted(first[:8])


def test_ranks_that_each_hold_the_whole_set_get_different_batches(path):
    with open_stream([path], rank=0, world_size=2) as one, open_stream([path], rank=1, world_size=2) as other:
        assert labels(one.sample(10)) != labels(other.sample(10))


@pytest.mark.parametrize("capacity", [-1, 30, 6])
@pytest.mark.parametrize("served", [0, 13, 20, 95])
def test_a_saved_position_resumes_exactly(path, capacity, served):
    """Rank 1 restores what rank 0 saved, as in a run, into a stream that began with another seed."""

    def opened(rank, seed):
        return open_stream([path], seed=seed, rank=rank, world_size=2, capacity=capacity)

    with opened(0, 3) as saver, opened(1, 3) as left_alone, opened(1, 99) as resumed:
        for stream in (saver, left_alone, resumed) if served else ():
            stream.sample(served)
        torch.save(saver.state_dict(), saved := io.BytesIO())
        resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
        assert labels(resumed.sample(70)) == labels(left_alone.sample(70))


def test_a_position_in_other_demonstrations_begins_a_new_pass(path, tmp_path):
    with open_stream([path]) as old, open_stream([write_ours(tmp_path / "a.h5", [4, 4])]) as new:
        old.sample(3)
        new.load_state_dict(old.state_dict())
        assert sorted(labels(new.sample(8))) == every_label([4, 4])


def test_a_set_smaller_than_a_batch_is_repeated(path):
    with open_stream([path], num_samples=2) as stream:
        assert sorted(labels(stream.sample(24))) == sorted(every_label(LENGTHS[:2]) * 3)


@pytest.mark.parametrize("capacity", [21, 30, 39])
def test_data_under_twice_the_capacity_streams_on_and_leaves_no_thread(path, capacity):
    """ManiSkill2-Learn fails here at the second update, and then never exits."""
    with open_stream([path], capacity=capacity, dynamic_loading=True, synchronized=False) as stream:
        for _ in range(4):
            assert sorted(labels(stream.sample(40))) == every_label(LENGTHS)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("pyrl-demos")]


@pytest.mark.parametrize("fields", [CLONING, TRANSITIONS, SampleSpec(obs_steps=4, action_steps=30)])
def test_the_arrays_held_stay_within_the_budget(tmp_path, monkeypatch, fields):
    arrays, peaks, read = [], [], DemoSet.read

    def watched(*arguments):
        block = read(*arguments)
        arrays.extend(map(weakref.ref, [*block.obs.values(), *block.columns.values()]))
        peaks.append(sum(array.nbytes for reference in arrays if (array := reference()) is not None))
        return block

    monkeypatch.setattr(DemoSet, "read", watched)
    with open_stream(
        [write_ours(tmp_path / "a.h5", [50] * 20, width=250)], fields, max_memory="100kB"
    ) as stream:
        for _ in range(100):
            stream.sample(10)
    # Next observations are stored once, so they add one row for each segment of an episode, and no more.
    assert len(peaks) >= 20 and 80_000 < max(peaks) < 90_000


def test_only_the_keys_in_use_are_read_and_ahead_of_need_on_another_thread(path, monkeypatch):
    reads, fill = [], EpisodeReader.fill

    def watched(reader, target, name, start, stop, most):
        fill(reader, target, name, start, stop, most)
        reads.append((name, threading.current_thread(), stop - start))

    monkeypatch.setattr(EpisodeReader, "fill", watched)
    with open_stream([path], capacity=20) as stream:
        stream.sample(1)
        wait_until(lambda: sum(count for name, _, count in reads if name == "actions") == 20)
    assert {name for name, _, _ in reads} == {"obs/state", "actions"}
    assert threading.current_thread() not in {thread for _, thread, _ in reads}


@pytest.mark.parametrize(("capacity", "cache_size"), [(-1, 1), (-1, 5), (-1, 16), (25, 16)])
def test_rows_are_right_however_reads_and_chunks_fall(tmp_path, capacity, cache_size):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, chunk_rows in (("obs", 7), ("actions", 40)):
            rows = np.arange(40.0)[:, None]
            file.create_dataset(name, data=rows, chunks=(chunk_rows, 1), compression=5)
        file["episode_dones"] = np.arange(40) == 9
    batch = in_order(tmp_path / "a.h5", capacity=capacity, cache_size=cache_size)
    assert labels(batch) == batch.obs["state"][:, 0].tolist() == list(range(40))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_uploader_keeps_the_order_and_stays_a_batch_ahead(device):
    gathered = []

    def gather(count):
        gathered.extend(range(len(gathered), len(gathered) + count))
        return {("actions", ""): torch.tensor(gathered[-count:])}

    uploader, taken = Uploader(gather, torch.device(device)), []
    for count in (4, 4, 1, 9, 2):
        rows = uploader.take(count)["actions", ""]
        taken += rows.tolist()
        assert rows.device.type == device and len(gathered) >= len(taken) + count
    assert taken == list(range(20))
