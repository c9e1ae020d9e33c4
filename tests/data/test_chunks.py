"""The fast reader of gzipped arrays gives what h5py gives."""

import io
from unittest import mock

import deflate
import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrl.data.formats.reading import RowReader
from pyrl.errors import InputError
from tests.data.demo_samples import in_order

SHAPE = (40, 1500, 3)
VALUES = np.random.default_rng(0).integers(0, 200, SHAPE)


def read_rows(dataset, start, stop):
    return RowReader(dataset.id).read(start, stop)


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
        with mock.patch.object(deflate, "zlib_decompress", wraps=deflate.zlib_decompress) as inflate:
            np.testing.assert_array_equal(read_rows(stored, start, stop), VALUES[start:stop])
        assert inflate.call_count == len(list(stored.iter_chunks(np.s_[start:stop, 0:1500, 0:3])))


@pytest.mark.parametrize("options", [dict(compression="lzf"), dict(compression=1, fletcher32=True), {}])
@pytest.mark.parametrize("dtype", [">f4", "f2", "?"])
@pytest.mark.parametrize(("start", "stop"), [(3, 30), (0, 40)])
def test_other_filters_are_left_to_hdf5(options, dtype, start, stop):
    values = VALUES.astype(dtype)
    with h5py.File(io.BytesIO(), "w") as file:
        stored = file.create_dataset("x", data=values, **options)
        np.testing.assert_array_equal(read_rows(stored, start, stop), values[start:stop])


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
