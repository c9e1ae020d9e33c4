"""The fast reader of gzipped arrays gives what h5py gives."""

import io

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrl.data.demo_files.chunks import read_rows
from pyrl.errors import InputError
from tests.data.demo_samples import in_order

SHAPE = (40, 1500, 3)
VALUES = np.random.default_rng(0).integers(0, 200, SHAPE)


class WithoutIndexing(h5py.Dataset):
    def __getitem__(self, _):
        raise AssertionError("The fast path was not taken.")


@settings(max_examples=25)
@given(
    dtype=st.sampled_from(["f4", ">f4", "f8", "f2", "u1", "i2"]),
    chunks=st.tuples(st.integers(1, 40), st.integers(300, 1500), st.integers(1, 3)),
    shuffle=st.booleans(),
    start=st.integers(0, 15),
    stop=st.integers(25, 40),
)
def test_any_chunks_and_types_are_inflated_right(dtype, chunks, shuffle, start, stop):
    with h5py.File(io.BytesIO(), "w") as file:
        stored = file.create_dataset(
            "x", data=VALUES.astype(dtype), chunks=chunks, compression=1, shuffle=shuffle
        )
        np.testing.assert_array_equal(read_rows(WithoutIndexing(stored.id), start, stop), VALUES[start:stop])


@pytest.mark.parametrize("options", [dict(compression="lzf"), dict(compression=1, fletcher32=True), {}])
def test_other_filters_are_left_to_h5py(options):
    with h5py.File(io.BytesIO(), "w") as file:
        np.testing.assert_array_equal(
            read_rows(file.create_dataset("x", data=VALUES, **options), 3, 30), VALUES[3:30]
        )


def test_absent_and_unfiltered_chunks_are_read_as_h5py_reads_them(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        stored = file.create_dataset(
            "x", SHAPE, VALUES.dtype, chunks=(10, *SHAPE[1:]), compression=1, fillvalue=7
        )
        stored.id.write_direct_chunk((0, 0, 0), VALUES[:10].tobytes(), filter_mask=1)
    with h5py.File(tmp_path / "a.h5", "r") as file:
        np.testing.assert_array_equal(read_rows(file["x"], 0, 10), VALUES[:10])
        assert (read_rows(file["x"], 10, 40) == 7).all()


def test_a_damaged_chunk_is_reported_with_its_file(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["actions"] = np.zeros((40, 1))
        chunk = file.create_dataset("obs", data=VALUES, chunks=SHAPE, compression=1).id.get_chunk_info(0)
    with (tmp_path / "a.h5").open("r+b") as file:
        file.seek(chunk.byte_offset + chunk.size // 2)
        file.write(bytes(16))
    with pytest.raises(InputError, match="a.h5 is damaged"):
        in_order(tmp_path / "a.h5")
