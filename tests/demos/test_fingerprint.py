import importlib
import sys
from unittest import mock

import gymnasium as gym
import pytest

from pyrl.demos.cache import fingerprint
from pyrl.registry import WRAPPERS

SOURCE = """
import gymnasium as gym

class Scale(gym.ObservationWrapper):
    def observation(self, obs):
        return obs * {}
"""


def test_editing_a_wrapper_changes_the_hash(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    hashes = []
    for number, factor in enumerate([1, 1, 1000]):
        (tmp_path / f"scale_{number}.py").write_text(SOURCE.format(factor))
        importlib.invalidate_caches()
        monkeypatch.setitem(WRAPPERS.module_dict, "Scale", importlib.import_module(f"scale_{number}").Scale)
        hashes.append(fingerprint(dict(env_name="Pendulum-v1", extra_wrappers=dict(type="Scale"))))
    assert hashes[0] == hashes[1] != hashes[2]


TASK = {
    "lab/__init__.py": "",
    "lab/task.py": "import gymnasium as gym\nfrom .physics import push\nSIGN = 1\nclass Task(gym.Env): ...\n",
    "lab/physics.py": "def push():\n    from lab_units import GAIN\n",
    "lab_units.py": "GAIN = 1\n",
    "lab/networks.py": "WIDTH = 1\n",
}


@pytest.mark.parametrize("as_text", [True, False], ids=["entry point as text", "as a class"])
def test_editing_a_task_or_what_it_imports_changes_the_hash(tmp_path, monkeypatch, as_text):
    (tmp_path / "lab").mkdir()
    for name, source in TASK.items():
        (tmp_path / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def changes(name, addition):
        before = fingerprint(dict(env_name="Lab-v0"))
        (tmp_path / name).write_text((tmp_path / name).read_text() + addition)
        return fingerprint(dict(env_name="Lab-v0")) != before

    with mock.patch.dict(sys.modules), mock.patch.dict(gym.registry):
        gym.register("Lab-v0", "lab.task:Task" if as_text else importlib.import_module("lab.task").Task)
        assert changes("lab/task.py", "SIGN = -1\n") and changes("lab_units.py", "GAIN = 2\n")
        assert not changes("lab/task.py", "# A comment.\n") and not changes("lab/networks.py", "WIDTH = 2\n")
