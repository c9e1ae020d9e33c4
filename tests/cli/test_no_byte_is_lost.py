"""Commands that write, in random sequences, over the user's files and its own earlier outputs."""

import os
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pyrl.cli import permute_cameras
from pyrl.cli.main import main
from pyrl.data.formats.scanning import scan
from pyrl.data.formats.writing import Episode, write_demos
from pyrl.errors import InputError
from pyrl.spaces import ArraySpec, EnvSpec
from pyrl.utils.files import guarded_output, write_text
from tests.data.demo_samples import write_ours, write_recording
from tests.demos.toy_task import NAME, write_raw
from tests.runs import EVALUATION, REPOSITORY, write_config

RUN = "run toy.py --work-dir run --seed 0"
DEMOS = "--cfg-options agent_cfg.demo_replay_cfg.type=ReplayMemory agent_cfg.demo_replay_cfg.buffer_filenames"
SIMULATOR = "--config toy.py --num-procs 1"
# Commands that compete for the same files.
RIVALS = {
    ("out.h5",): [
        f"demos record out.h5 {SIMULATOR} --num 2",
        f"demos record out.h5 {SIMULATOR} --num 1 --seed 5",
        f"demos convert raw.h5 out.h5 {SIMULATOR}",
        "demos merge out.h5 a.h5 b.h5",
        "demos merge out.h5 other/a.h5 b.h5",
        "demos merge out.h5 out.h5 a.h5",
        "demos shuffle_demo --source-file a.h5 --target-file out.h5 --seed 1",
        "demos merge_h5 --source-dir other --pattern a --output-file out.h5",
    ],
    ("joined.h5", "joined.json"): [
        "demos merge joined.h5 one/trajectory.h5",
        "demos merge_trajectory -i one two -o joined.h5",
    ],
    ("p.png", "v.mp4"): [
        f"demos inspect images.h5 --picture p.png --video v.mp4 --episode {n}" for n in (0, 1)
    ],
    ("policy.pt2", "policy.pt2.json"): ["export first.ckpt policy.pt2", "export second.ckpt policy.pt2"],
    ("report.html",): ["report run", "report copy"],
    ("table.csv", "table.tex"): [f"report {run} -o table.csv -o table.tex" for run in ("run", "copy")],
    ("curves.svg",): ["plot curves.svg A=run --x step", "plot curves.svg B=run --x step"],
    ("rgbd_permuted_visual.pth",): ["permute --model rgbd.ckpt", "permute --model rgbd.pt"],
    (
        *("run/config.py", "run/test/summary.json", "run/test/trajectory.h5", "run/test/notes.txt"),
        *("run/eval_40/statistics.csv", "run/eval_80/summary.json", "run/models/model_final.old"),
        "run/test_40_mine/summary.json",
    ): [
        RUN,
        f"{RUN} --clean-up",
        f"{RUN} --clean-up {DEMOS}=run/test/trajectory.h5",
        f"{RUN} --auto-resume --cfg-options train_cfg.total_steps=80",
        f"{RUN} --evaluation",
        "eval run --num 2 --name mine",
        "eval run --num 3 --name mine",
        f"{RUN} --evaluation --seed 1 --cfg-options eval_cfg.save_traj=False",
        "run run/config.py --work-dir run --auto-resume --cfg-options train_cfg.total_steps=80",
    ],
}
# They have no --force, since they move aside what is in their way.
IN_A_RUN = ("run", "eval")
OUTPUTS = {command: names for names, commands in RIVALS.items() for command in commands}


def steps_among(names, commands):
    """A command, with or without --force, or the user writing a file of their own under an output's name."""
    forced = [f"{command} --force" for command in commands if not command.startswith(IN_A_RUN)]
    edits = [f"edit {name}" for name in names]
    return st.lists(st.sampled_from(commands * 2 + forced + edits), min_size=2, max_size=4)


SEQUENCES = st.lists(st.one_of([steps_among(*each) for each in RIVALS.items()]), min_size=1, max_size=2).map(
    lambda parts: [step for part in parts for step in part]
)


def execute(command):
    name, *arguments = command.split()
    if name == "plot":
        return runpy.run_path(str(REPOSITORY / "tools" / "plot_curves.py"))["main"](arguments)
    return permute_cameras.main(arguments) if name == "permute" else main([name, *arguments])


def contents():
    return {str(p): p.read_bytes() for p in Path().rglob("*") if p.is_file() and p.suffix != ".lock"}


def write_images(path):
    spec = EnvSpec({"rgb": ArraySpec((3, 8, 8), "uint8")}, (-1.0,), (1.0,))
    ends = np.array([False, True])
    episodes = [
        Episode({"rgb": np.full((3, 3, 8, 8), shade, np.uint8)}, np.zeros((2, 1), np.float32), ends, ends)
        for shade in (0, 200)
    ]
    write_demos(path, spec, episodes)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("template"))
        patch.setattr(sys, "path", list(sys.path))
        changes = {
            "custom_imports.imports": ["tests.demos.toy_task"],
            "env_cfg.env_name": NAME,
            "train_cfg.total_steps": 40,
            "eval_cfg": {**EVALUATION, "num": 12, "save_traj": True},
        }
        write_config(".", changes)
        assert execute(RUN) == execute(f"{RUN} --evaluation") == 0
        shutil.copytree("run", "copy")
        for name, label in (("first", "final"), ("second", "best")):
            shutil.copy(f"run/models/model_{label}.ckpt", f"{name}.ckpt")
        for first, name in enumerate(("a.h5", "b.h5", "other/a.h5")):
            write_ours(Path(name), [2, 3], first=10 * first)
        for number, name in enumerate(("one", "two")):
            write_recording(Path(name, "trajectory.h5"), numbers=(number,))
        for name in ("rgbd.ckpt", "rgbd.pt"):
            torch.save({"state_dict": {"actor.backbone.visual_nn.stem.weight": torch.rand(2, 8, 4, 4)}}, name)
        write_raw(Path("raw.h5"), seeds=[1, 2])
        write_images(Path("images.h5"))
        yield Path.cwd()


def may_replace(command, name, makers):
    """What the manual lets this command destroy. `makers` has the command that last wrote each file."""
    if not command.startswith(IN_A_RUN):
        is_output = name in OUTPUTS[command.removesuffix(" --force")] and command.split().count(name) < 2
        return is_output and (command.endswith("--force") or makers.get(name) == command)
    if not name.startswith("run/") or makers.get(name) == "user" or name in command:
        return False
    rewritten = ("run/config.py", "run/plan.json", "run/models/model_best.ckpt")
    return "--clean-up" in command or ("--auto-resume" in command and name in rewritten)


@pytest.mark.slow
@settings(max_examples=int(os.environ.get("PYRL_SEQUENCES", "10")))
@given(SEQUENCES)
@example([command for commands in list(RIVALS.values())[:-1] for command in commands])
@example(
    [f"{RUN} --evaluation --seed 1", "edit run/test/summary.json", f"{RUN} --evaluation", f"{RUN} --clean-up"]
)
@example(
    [
        "eval run --num 2 --name mine",
        "edit run/test_40_mine/summary.json",
        "eval run --num 2 --name mine",
        "eval run --num 3 --name mine",
    ]
)
def test_no_sequence_of_commands_loses_a_byte(template, tmp_path_factory, steps):
    os.chdir(shutil.copytree(template, tmp_path_factory.mktemp("sequence"), dirs_exist_ok=True))
    makers = {}
    for number, step in enumerate(steps):
        if step.startswith("edit"):
            (path := Path(step.split()[1])).parent.mkdir(exist_ok=True)
            with path.open("a") as file:
                file.write(f"\n# the user's line {number}\n")
            makers[str(path)] = "user"
            continue
        before, status, after = contents(), execute(step), contents()
        assert status == 0 or (status == 2 and after == before), step
        for name, old in before.items():
            # It may have been moved aside, or, like a log, have grown.
            kept = [other for other, new in after.items() if new.startswith(old)]
            assert kept or may_replace(step, name, makers), f"{step} lost {name}"
        theirs = {before[name] for name in before if makers.get(name) == "user"}
        for name in after:
            if after[name] != before.get(name) or (
                status == 0 and name in step.split()[1:] and name in makers
            ):
                makers[name] = "user" if after[name] in theirs else step.removesuffix(" --force")


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("names", list(RIVALS)[:-1], ids=lambda names: names[0])
def test_an_output_gives_way_only_to_its_own_command_or_to_force(template, in_tmp_path, capsys, names):
    shutil.copytree(template, ".", dirs_exist_ok=True)
    first, second = RIVALS[names][:2]
    for name in names:
        Path(name).write_text("mine")
        assert execute(first) == 2 and name in capsys.readouterr().err and Path(name).read_text() == "mine"
        Path(name).unlink()
    assert execute(first) == execute(first) == 0
    made = contents()
    assert execute(second) == 2 and "other inputs or settings" in capsys.readouterr().err
    assert contents() == made and execute(f"{second} --force") == 0


def test_a_chain_of_commands_can_be_run_twice_until_its_source_changes(in_tmp_path):
    write_ours(Path("a.h5"), [2])
    for _ in range(2):
        assert execute("demos merge b.h5 a.h5") == execute("demos merge c.h5 b.h5") == 0
    write_ours(Path("a.h5"), [1, 1, 1])
    assert execute("demos merge b.h5 a.h5") == 2 and execute("demos merge b.h5 a.h5 --force") == 0
    assert execute("demos merge c.h5 b.h5") == 2 and scan(Path("c.h5")).steps == 2


def test_a_failed_merge_leaves_the_old_episodes_with_their_own_json(in_tmp_path, monkeypatch):
    for number, name in enumerate(("a.h5", "out.h5")):
        write_recording(Path(name), numbers=(number,))
    before = contents()

    def fail(path):
        if path.suffix == ".h5":
            raise OSError(28, "No space left on device")

    monkeypatch.setattr("pyrl.utils.files._sync", fail)
    assert execute("demos merge out.h5 a.h5 --force") == 1 and contents() == before


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_force_replaces_no_input_or_config_under_another_name(in_tmp_path, link):
    write_text(Path("input"), "mine")
    link("input", "out.json")
    for named in (dict(inputs=[Path("input")]), dict(inputs=[], config="input")):
        guard = guarded_output(
            Path("out.h5"), [".h5"], settings=1, force=True, companion=Path("out.json"), **named
        )
        with pytest.raises(InputError, match="would replace the input"), guard:
            pass


@pytest.mark.parametrize("existed", [False, True])
def test_a_file_that_is_saved_while_a_command_works_is_kept(in_tmp_path, caplog, existed):
    def write(meanwhile):
        with guarded_output(Path("out.html"), [".html"], inputs=[], settings=1, force=False):
            meanwhile()
            write_text(Path("out.html"), "new")

    for _ in range(2 * existed):
        write(lambda: None)
    write(lambda: Path("out.html").write_text("my own"))
    assert {path.name: path.read_text() for path in Path().glob("out*")} == {
        "out.html": "new",
        "out.1.html": "my own",
    }
    assert "is now out.1.html" in caplog.text


def test_a_picture_that_was_drawn_before_its_config_was_edited_needs_force(in_tmp_path, monkeypatch):
    monkeypatch.setattr("pyrl.demos.preview.write_picture", lambda path, _: write_text(path, "drawn"))
    write_ours(Path("a.h5"), [2])
    write_config(Path())
    command = "demos inspect a.h5 --picture p.png --config toy.py"
    assert execute(command) == execute(command) == 0
    write_config(Path(), {"env_cfg.points": 9})
    assert execute(command) == 2
