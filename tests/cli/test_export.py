"""`pyrl export`, from the checkpoint of a real run."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pyrl
from pyrl.cli.main import main

RUN_V1 = Path(__file__).resolve().parent.parent / "fixtures" / "run_v1"
CHECKPOINT = str(RUN_V1 / "models" / "model_final.ckpt")
ACT_WITHOUT_PYRL = {
    ".pt2": """
import torch
actions = torch.export.load("policy.pt2").module()({"state": torch.from_numpy(state)}).numpy()
""",
    ".onnx": """
sys.modules["torch"] = None
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
actions = onnxruntime.InferenceSession("policy.onnx", options).run(["actions"], {"state": state})[0]
""",
}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ACT_WITHOUT_PYRL)
def test_the_file_gives_the_checkpoints_actions_without_pyrl(suffix, capsys):
    if suffix == ".onnx":
        pytest.importorskip("onnxruntime")
    assert main(["export", CHECKPOINT, f"policy{suffix}"]) == 0
    assert f"policy{suffix}.json" in capsys.readouterr().out
    description = json.loads(Path(f"policy{suffix}.json").read_text())
    assert description["inputs"] == {"state": {"shape": ["batch", 5], "dtype": "float32"}}
    state = np.random.default_rng(0).uniform(-1, 1, (7, 5)).astype(np.float32)
    np.save("state.npy", state)
    prelude = "import sys, numpy as np; sys.modules['pyrl'] = None; state = np.load('state.npy')"
    code = f"{prelude}{ACT_WITHOUT_PYRL[suffix]}np.save('actions.npy', actions)"
    subprocess.run([sys.executable, "-c", code], check=True)
    expected = pyrl.load_policy(CHECKPOINT).act({"state": state})
    # Far above the tolerance, so that a policy that ignored its input would not pass.
    assert np.ptp(expected, axis=0).min() > 1e-2
    np.testing.assert_allclose(np.load("actions.npy"), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["absent.ckpt", "policy.pt2"], "absent.ckpt"),
        ([str(RUN_V1 / "plan.json"), "policy.pt2"], "plan.json"),
        ([str(RUN_V1), "policy.pt2"], "run_v1"),
        ([CHECKPOINT, "policy.pth"], ".onnx or .pt2"),
        ([CHECKPOINT, "model.pt2/policy.pt2"], "no writable folder"),
        (["model.pt2", "./model.pt2"], "would replace the input"),
        ([CHECKPOINT, "policy.pt2", "--cfg-options", "seed=1"], "--config"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(capsys, arguments, said):
    shutil.copy(CHECKPOINT, "model.pt2")
    assert main(["export", *arguments]) == 2
    assert said in capsys.readouterr().err
    assert {str(path): path.read_bytes() for path in Path().iterdir()} == {
        "model.pt2": Path(CHECKPOINT).read_bytes()
    }
