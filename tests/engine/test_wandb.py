"""The real W&B client, offline. Its server and proxy are a socket of the test's, which nobody may call."""

import json
import select
import socket
import struct

import pytest

import pyrl
from pyrl.engine.hooks.loggers import JsonLogger, WandbLogger
from pyrl.errors import InputError
from tests.runs import EVALUATION, rows, started, toy_config

pytestmark = pytest.mark.slow
_BLOCK_BYTES = 32768
_FILE_HEADER_BYTES = 7
_HEADER = struct.Struct("<IHB")


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    home = tmp_path_factory.mktemp("wandb")
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"):
            patch.setenv(name, f"http://127.0.0.1:{server.getsockname()[1]}")
        for name in ("NO_PROXY", "no_proxy"):
            patch.delenv(name, raising=False)
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(home))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        wandb = pytest.importorskip("wandb")
        yield
        wandb.teardown()
        assert select.select([server], [], [], 0)[0] == []


def records(path, kind):
    """Those of one kind in a .wandb file: a LevelDB log of protobuf messages, which `wandb sync` uploads."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, message, found = path.read_bytes(), _FILE_HEADER_BYTES, b"", []
    while at + _HEADER.size <= len(content):
        if (left := _BLOCK_BYTES - at % _BLOCK_BYTES) < _HEADER.size:
            at += left
            continue
        _, length, part = _HEADER.unpack_from(content, at)
        at += _HEADER.size + length
        message += content[at - length : at]
        # A whole message, or the last part of one.
        if part in (1, 4):
            found.append(Record.FromString(message))
            message = b""
    return [getattr(record, kind) for record in found if record.HasField(kind)]


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_a_run_logs_its_config_and_every_row(tmp_path):
    changes = {"log_cfg.wandb": dict(project="cubes", tags=["a"]), "eval_cfg": EVALUATION}
    pyrl.run(toy_config(changes), work_dir=str(tmp_path / "reach/seed3"), seed=3)
    (path,) = tmp_path.glob("reach/seed3/wandb/offline-run-*/*.wandb")
    run = records(path, "run")[0]
    assert (run.project, run.display_name, run.tags) == ("cubes", "reach/seed3", ["a"])
    config = as_dict(run.config.update)
    assert config["seed"] == 3 and config["agent_cfg"]["batch_size"] == 20
    logged = [as_dict(record.item) for record in records(path, "history")]
    assert [row["_step"] for row in logged] == [40, 80, 120] and "test/success_rate" in logged[-1]
    for ours, theirs in zip(rows(tmp_path / "reach/seed3"), logged, strict=True):
        assert {key: theirs["_step" if key == "step" else key] for key in ours} == ours
    assert [record.exit_code for record in records(path, "exit")] == [0]


def test_a_resumed_run_keeps_its_id_and_a_new_one_in_its_folder_does_not(tmp_path):
    import wandb

    def id_after(rows_so_far):
        log = started(WandbLogger(None, {}), tmp_path, rows_so_far)
        log.after_iteration(40 * (rows_so_far + 1), {"loss": 1.0})
        identity = wandb.run.id
        log.close()
        return identity

    first, resumed, again = id_after(0), id_after(1), id_after(0)
    assert first == resumed != again


def test_a_row_between_two_chart_points_is_sent_only_with_an_evaluation(tmp_path):
    for log in (started(JsonLogger(), tmp_path), started(WandbLogger(1000, {}), tmp_path)):
        log.after_iteration(40, {"step": 40, "loss": 1.0})
        log.after_iteration(80, {"step": 80, "test/success_rate": 0.5})
        log.close()
    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert [as_dict(record.item)["_step"] for record in records(path, "history")] == [80]
    assert len(rows(tmp_path)) == 2


@pytest.mark.parametrize(("arguments", "said"), [({"porject": "x"}, "porject"), ({"project": "a/b"}, "a/b")])
def test_wrong_arguments_are_an_input_error(tmp_path, arguments, said):
    with pytest.raises(InputError, match=f"(?s){said}.*log_cfg.wandb"):
        started(WandbLogger(None, arguments), tmp_path)
