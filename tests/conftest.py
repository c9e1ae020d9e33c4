"""Skips tests whose data, simulator or hardware is absent. With PYRL_REQUIRE, such a skip is a failure."""

import importlib.util
import logging
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

REPOSITORY = Path(__file__).resolve().parent.parent

settings.register_profile(
    "pyrl", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("pyrl")
# pytest would give this logger a handler, and torch would then record every operation of an export.
logging.getLogger("torch.__trace").addHandler = lambda handler: None


def _has_cuda():
    import torch

    return torch.cuda.is_available()


_AVAILABLE = {
    "data_sets": lambda: all(map(importlib.util.find_spec, ("pyarrow", "google_crc32c", "zarr"))),
    "gpu": _has_cuda,
    "maniskill2": lambda: importlib.util.find_spec("mani_skill2") is not None,
    "minari": lambda: importlib.util.find_spec("minari") is not None,
    "mujoco": lambda: importlib.util.find_spec("mujoco") is not None,
    "onnx": lambda: all(map(importlib.util.find_spec, ("onnxscript", "onnxruntime"))),
    "optuna": lambda: importlib.util.find_spec("optuna") is not None,
    "old_gym": lambda: all(map(importlib.util.find_spec, ("gym", "shimmy"))),
    "maniskill3": lambda: importlib.util.find_spec("mani_skill") is not None,
    "pretrained": lambda: importlib.util.find_spec("transformers") is not None,
    "triton": lambda: importlib.util.find_spec("triton") is not None,
    "vulkan": lambda: bool(os.environ.get("VK_ICD_FILENAMES")),
}


def skip_or_fail(need):
    if need in os.environ.get("PYRL_REQUIRE", "").split(","):
        pytest.fail(f"{need} is required by PYRL_REQUIRE, but absent")
    pytest.skip(f"needs {need}")


def pytest_runtest_setup(item):
    for need, available in _AVAILABLE.items():
        if item.get_closest_marker(need) and not available():
            skip_or_fail(need)


@pytest.fixture(scope="session", autouse=True)
def receipts_apart_from_the_users(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def test_data():
    folder = Path(os.environ.get("PYRL_TEST_DATA", REPOSITORY.parent / "shared")).resolve()
    if not (folder / "reference").is_dir():
        skip_or_fail("data")
    return folder


@pytest.fixture(scope="session")
def golden(test_data):
    """The folder of data that ManiSkill2-Learn produced."""
    return test_data / "reference"


@pytest.fixture(scope="session")
def samples(test_data):
    """The folder of public demonstration files."""
    return test_data / "samples"
