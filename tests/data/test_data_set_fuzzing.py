"""Any data set gives steps or one InputError, however damaged. PYRL_FUZZ multiplies the tries."""

import json
import os
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrl.data.data_sets.data_set import Selection
from pyrl.data.data_sets.readers import open_data_set
from pyrl.data.data_sets.tfrecord import (
    decode_feature,
    encode_example,
    index_example,
    read_record,
    write_record,
)
from pyrl.demos.export import export_data_set
from pyrl.errors import InputError
from tests.data.data_set_samples import write_calvin, write_lerobot, write_rlds, write_varied, write_zarr

pytestmark = pytest.mark.data_sets
TRIES = settings(max_examples=40 * int(os.environ.get("PYRL_FUZZ", 1)))
EDITS = st.lists(
    st.tuples(st.integers(0, 10**6), st.integers(0, 2), st.binary(max_size=3)), min_size=1, max_size=3
)
VALUES = st.sampled_from(
    [
        None,
        True,
        -1,
        0,
        1,
        3,
        2**31,
        10**30,
        1.5,
        1e400,
        "",
        "7",
        "x",
        "..",
        "{",
        "\0",
        "image",
        "bool",
        "<f8",
    ]
    + [[], [0], [-1], [3, 3], [2, 2, 2], [10**9], [[]], ["a"], {}, {"id": "zlib"}]
)


def _export(folder):
    source = open_data_set(write_varied(folder.with_suffix(".h5")), Selection(num=2))
    export_data_set(source, folder, "rlds")
    return folder


WRITERS = {
    "v2": lambda path: write_lerobot(path, "v2.1", "image"),
    "v3": lambda path: write_lerobot(path, camera="image"),
    "rlds": write_rlds,
    "calvin": write_calvin,
    "zarr": write_zarr,
    "zip": lambda path: write_zarr(path.with_suffix(".zarr.zip")),
    "export": _export,
}


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzzed")
    return {kind: write(folder / kind) for kind, write in WRITERS.items()}


@contextmanager
def restoring(file):
    content = file.read_bytes()
    try:
        yield content
    finally:
        file.write_bytes(content)


def edited(content, edits):
    content = bytearray(content)
    for place, removed, added in edits:
        start = place % (len(content) + 1)
        content[start : start + (len(added) if removed else 0) + (removed == 2)] = added
    return bytes(content)


def read_all(path):
    with suppress(InputError):
        selected = open_data_set(path, Selection())
        assert selected.checked_files
        for index in range(selected.count):
            episode = selected.open(index)
            pieces = list(episode.pieces)
            for name, entry in selected.columns.items():
                assert sum(len(piece[name]) for piece in pieces) == episode.steps
                assert all((p[name].shape[1:], p[name].dtype) == (entry.shape, entry.dtype) for p in pieces)


def places(document):
    for key in document if isinstance(document, dict) else range(len(document)):
        yield document, key
        if isinstance(document[key], (dict, list)):
            yield from places(document[key])


@pytest.mark.parametrize("kind", WRITERS)
@TRIES
@given(choice=st.integers(0, 10**6), edits=EDITS)
def test_any_bytes_in_any_file(sets, kind, choice, edits):
    files = sorted(path for path in sets[kind].rglob("*") if path.is_file()) or [sets[kind]]
    with restoring(file := files[choice % len(files)]) as content:
        file.write_bytes(edited(content, edits))
        read_all(sets[kind])


@pytest.mark.parametrize("kind", ["v2", "v3", "rlds", "zarr", "export"])
@TRIES
@given(choice=st.integers(0, 10**6), place=st.integers(0, 10**6), value=VALUES)
def test_any_value_anywhere_in_the_json(sets, kind, choice, place, value):
    files = sorted([*sets[kind].rglob("*.json*"), *sets[kind].rglob(".zarray")])
    with restoring(file := files[choice % len(files)]) as content:
        documents = list(map(json.loads, content.splitlines() if file.suffix == ".jsonl" else [content]))
        holder, key = (found := list(places(documents)))[place % len(found)]
        holder[key] = value
        file.write_text("\n".join(map(json.dumps, documents)))
        read_all(sets[kind])


def test_an_export_that_declares_no_numbers_is_refused(sets):
    with restoring(file := sets["export"] / "pyrl/about.json") as content:
        file.write_bytes(content.replace(b'"float16"', b"[]"))
        with pytest.raises(InputError, match="about.json is damaged"):
            open_data_set(sets["export"], Selection())


@TRIES
@given(edits=EDITS)
def test_any_bytes_in_a_record_whose_checksum_holds(sets, edits):
    with restoring(shard := sets["rlds"] / "toy-train.tfrecord-00001-of-00002"):
        write_record(shard, edited(read_record(shard, 0), edits))
        read_all(sets["rlds"])


@TRIES
@given(
    whole=st.lists(st.integers(-(2**63), 2**63 - 1)),
    real=st.lists(st.floats(width=32, allow_nan=False)),
    texts=st.lists(st.binary(max_size=200)),
)
def test_an_example_decodes_to_what_was_encoded(whole, real, texts):
    features = {"whole": np.array(whole, np.int64), "real": np.float32(real), "texts": texts}
    stored = index_example(encode_example(features))
    assert {key: list(decode_feature(stored[key])) for key in stored} == dict(
        whole=whole, real=real, texts=texts
    )


def test_a_record_has_the_published_checksum(tmp_path):
    write_record(tmp_path / "record", b"123456789")
    assert (tmp_path / "record").read_bytes()[-4:] == (0xC78AB0E5).to_bytes(4, "little")
