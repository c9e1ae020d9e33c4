import importlib.util
import os

import pytest

from pyrl.sim.make import make_env

if importlib.util.find_spec("mani_skill"):
    # Before the tests import ManiSkill3 themselves, so that it finds the software driver.
    import pyrl.sim.maniskill3.simulator  # noqa: F401
elif "maniskill3" not in os.environ.get("PYRL_REQUIRE", "").split(","):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="package", autouse=True)
def lasting_renderer():
    """SAPIEN ends its renderer with the last env, and a software one takes long over its first picture."""
    env = make_env(dict(env_name="PickCube-v1"))
    yield
    env.close()


@pytest.fixture(autouse=True)
def own_demo_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PYRL_DEMO_DIR", str(tmp_path / "demos"))
