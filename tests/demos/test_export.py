"""Exporting and importing: nothing is lost, any number of processes gives the same, and work resumes."""

import dataclasses
import json

import numpy as np
import pytest

from pyrl.cli.main import main
from pyrl.data.data_sets.data_set import Selection
from pyrl.data.data_sets.selection import Selected
from pyrl.data.formats.reading import read_episodes
from pyrl.data.formats.scanning import scan
from pyrl.demos.export import export_data_set
from pyrl.demos.importing import open_source
from pyrl.errors import InputError
from tests.data.data_set_samples import imported, write_calvin, write_lerobot, write_varied
from tests.data.demo_samples import write_ours, write_recording

pytestmark = pytest.mark.data_sets
FORMATS = ["lerobot", "rlds"]


def export(source, output, kind, **options):
    return export_data_set(open_source(source, Selection()), output, kind, **options)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "receipt.json")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def assert_same(first, second, lossy=()):
    first, second = scan(first), scan(second)
    assert (first.spec, first.successor) == (second.spec, second.successor)
    assert [e.reset_options for e in first.episodes] == [e.reset_options for e in second.episodes]
    for episodes in zip(read_episodes(first), read_episodes(second), strict=True):
        one, other = map(dataclasses.asdict, episodes)
        for key in lossy:
            assert np.abs(one["obs"].pop(key).astype(int) - other["obs"].pop(key)).mean() < 3
        np.testing.assert_equal(one, other)


@pytest.mark.parametrize("kind", FORMATS)
def test_export_and_then_import_is_the_identity(tmp_path, kind):
    source = write_varied(tmp_path / "varied.h5")
    export(source, tmp_path / "set", kind)
    imported(tmp_path / "set", tmp_path / "back.h5")
    assert_same(source, tmp_path / "back.h5", ["rgb", "odd"] if kind == "lerobot" else [])
    states = [open_source(path, Selection()).open(1).states for path in (source, tmp_path / "back.h5")]
    assert states[0].shape == (7, 4) and np.array_equal(*states)


@pytest.mark.parametrize("kind", FORMATS)
def test_so_it_is_for_a_set_with_no_rewards_and_no_last_observation(tmp_path, kind):
    imported(source := write_calvin(tmp_path / "calvin"), tmp_path / "direct.h5")
    export(source, tmp_path / "set", kind)
    imported(tmp_path / "set", tmp_path / "back.h5")
    assert_same(tmp_path / "direct.h5", tmp_path / "back.h5", ["rgb_static"] if kind == "lerobot" else [])
    assert scan(tmp_path / "back.h5").fps == 30


@pytest.mark.parametrize("kind", FORMATS)
def test_the_format_alone_keeps_endings_success_and_language(tmp_path, kind):
    export(write_lerobot(tmp_path / "source", camera=None), tmp_path / "set", kind)
    (tmp_path / "set/pyrl/about.json").unlink()
    source, back = (
        imported(tmp_path / "source", tmp_path / "a.h5"),
        imported(tmp_path / "set", tmp_path / "b.h5"),
    )
    for name in ("actions", "rewards", "dones", "success", "instructions"):
        np.testing.assert_equal([getattr(e, name) for e in source], [getattr(e, name) for e in back])


@pytest.mark.parametrize("kind", [*FORMATS, "import"])
def test_interrupted_work_carries_on_and_two_processes_give_the_same_bytes(tmp_path, monkeypatch, kind):
    source, opened, real_open = write_ours(tmp_path / "a.h5", [3, 5, 4, 2]), [], Selected.open

    def write(folder, num_procs=1):
        if kind == "import":
            imported(source, tmp_path / folder / "out.h5", num_procs)
        else:
            export(source, tmp_path / folder / "out", kind, num_procs=num_procs)
        return contents(tmp_path / folder)

    def interrupted(self, index, only=None):
        opened.extend([index] if only is None else [])
        if opened == [0, 1, 2]:
            raise KeyboardInterrupt
        return real_open(self, index, only)

    parallel = write("parallel", num_procs=2)
    monkeypatch.setattr(Selected, "open", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write("resumed")
    assert not list((tmp_path / "resumed").glob("out*"))
    opened.append("again")
    assert write("resumed") == parallel and opened[3:] == ["again", 2, 3]


def test_an_export_replaces_nothing_of_the_users(tmp_path):
    first, second, output = (
        write_ours(tmp_path / "a.h5", [3]),
        write_ours(tmp_path / "b.h5", [4]),
        tmp_path / "set",
    )
    for _ in range(2):
        export(first, output, "rlds")
    with pytest.raises(InputError, match="made from other inputs"):
        export(second, output, "rlds")
    (output / "README.md").write_text("mine")
    assert export(second, output, "rlds", force=True).steps == 4
    assert (tmp_path / "set.1/README.md").read_text() == "mine"
    (tmp_path / "set.1/pyrl/receipt.json").unlink()
    for target, cause in [
        (tmp_path / "set.1", "no export of pyrl's"),
        (first, "is a file"),
        (tmp_path, "input"),
    ]:
        with pytest.raises(InputError, match=cause):
            export(second, target, "rlds", force=True)


def test_the_commands_take_a_data_set_as_it_is(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_calvin(tmp_path / "calvin")
    write_recording(tmp_path / "raw.h5")

    def run(command):
        return main(["demos", *command.split()]), capsys.readouterr()

    choice = "--split validation --keys-map robot_obs=state --obs-keys state"
    assert (
        run(f"convert calvin out.h5 {choice}")[0] == run("export out.h5 set --format lerobot --fps 5")[0] == 0
    )
    for name in (f"calvin {choice}", "out.h5", "set"):
        summary = json.loads(run(f"inspect {name} --json")[1].out)
        assert (summary["episodes"], summary["steps"], list(summary["obs"])) == (1, 4, ["state"])
    assert summary["fps"] == 5
    assert "training (shown), validation" in run("inspect calvin --episode 2 --picture shown.png")[1].out
    assert (tmp_path / "shown.png").stat().st_size
    for command, cause in {
        "convert calvin out.h5": "made from other inputs",
        "convert calvin other.h5 --config quickstart": "Leave out --config",
        "convert calvin other.h5 --obs-keys rgb": "has no entry 'rgb'",
        "convert raw.h5 other.h5": "--config is needed",
        "export raw.h5 other --format rlds": "holds no observations",
        "merge other.h5 calvin": "Import it first",
    }.items():
        status, shown = run(command)
        assert status == 2 and cause in shown.err
