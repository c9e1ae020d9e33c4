import importlib

from pyrl.demos.fingerprint import fingerprint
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
