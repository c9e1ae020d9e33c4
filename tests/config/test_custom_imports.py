import re
import sys

import numpy as np
import pytest

import pyrl
from pyrl.config.load import custom_imports, load_config
from pyrl.registry import NETWORKS
from tests.runs import REPOSITORY, checkpoint, write_config


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    """The manual's example, in a module beside the config."""
    blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/networks.md").read_text(), re.DOTALL)
    (tmp_path / "own_networks.py").write_text(next(block for block in blocks if "register_module" in block))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield "own_networks"
    forget("own_networks")


def forget(module):
    sys.modules.pop(module, None)
    NETWORKS.module_dict.pop("MeanOfPoints", None)


@pytest.mark.slow
def test_a_users_network_trains_and_loads_again(own_module, tmp_path):
    backbone = dict(_delete_=True, type="MeanOfPoints", feat_dim="pcd_all_channel", width=4)
    changes = {"custom_imports.imports": ["tests.toys", own_module], "env_cfg.points": 5}
    changes["train_cfg.total_steps"] = 40
    for name, outputs in (("actor", "action_shape"), ("critic", 1)):
        changes[f"agent_cfg.{name}_cfg.nn_cfg"] = backbone
        changes[f"agent_cfg.{name}_cfg.mlp_cfg"] = dict(type="LinearMLP", mlp_spec=[4, outputs])
    folder = pyrl.run(write_config(tmp_path, changes), work_dir=tmp_path / "run").work_dir
    assert "backbone.layers.0.weight" in checkpoint(folder)["agent"]["optimizers"]["actor"]["moments"]

    forget(own_module)
    with pytest.raises(pyrl.InputError, match="MeanOfPoints.*custom_imports"):
        pyrl.load_policy(folder / "models/model_final.ckpt")
    policy = pyrl.load_policy(folder / "models/model_final.ckpt", folder / "config.py")
    obs = dict(xyz=np.ones((3, 7, 3)), rgb=np.ones((3, 7, 3)), state=np.ones((3, 5)))
    assert policy.act(obs).shape == (3, 2)


@pytest.mark.parametrize(
    ("source", "message"),
    [(None, "not found. Put it beside the config"), ("\n1 / 0", r"ZeroDivisionError.*broken\.py, line 2")],
)
def test_a_module_that_does_not_import_is_explained(tmp_path, monkeypatch, source, message):
    monkeypatch.setattr(sys, "path", list(sys.path))
    if source:
        (tmp_path / "broken.py").write_text(source)
    cfg = load_config(write_config(tmp_path, {"custom_imports.imports": "broken"}))
    with pytest.raises(pyrl.InputError, match=message):
        custom_imports(cfg).apply()
