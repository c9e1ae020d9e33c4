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

from pyrl.data.demo_files.reading import EpisodeReader
from pyrl.data.demo_set import DemoSet
from pyrl.data.upload import Uploader
from tests.data.demo_samples import CLONING, TRANSITIONS, in_order, labels, open_stream, write_ours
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


@pytest.mark.parametrize("capacity", [-1, 16])
def test_the_order_follows_the_seed_alone_and_changes_each_pass(path, capacity):
    def order(seed, batch, **keys):
        with open_stream([path], seed=seed, capacity=capacity, **keys) as stream:
            return [label for _ in range(80 // batch) for label in labels(stream.sample(batch))]

    first = order(0, 80)
    assert first == order(0, 5, synchronized=True, cache_size=1) != order(1, 80)
    assert first[:40] != first[40:] and first[:8] != sorted(first[:8])


def test_ranks_that_each_hold_the_whole_set_draw_different_batches(path):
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


@pytest.mark.parametrize("fields", [CLONING, TRANSITIONS])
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
    # Next observations are stored once, so they add one row for each piece of an episode, and no more.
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
