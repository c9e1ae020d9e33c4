"""Installing and finding the software driver, with a made-up installer in a made-up environment."""

import importlib.util
import os
import sys
from functools import cache

import pytest

from pyrl.errors import InputError, RunError
from pyrl.sim import vulkan_software
from pyrl.sim.make import make_env
from pyrl.sim.vulkan import choice as vulkan
from pyrl.sim.vulkan.choice import VulkanReport, bundled_driver, has_gpu_driver, offer_bundled_driver
from pyrl.sim.vulkan_software import ensure_vulkan

DRIVER = "share/vulkan/icd.d/lvp_icd.x86_64.json"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """No driver, no card and no installer. The probe succeeds once the driver's file is there."""

    def probe(gpu):
        return (
            VulkanReport(True, lit=True, device="llvmpipe")
            if bundled_driver()
            else VulkanReport(False, problem="no")
        )

    probe.cache_clear = lambda: None
    for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES", "MAMBA_EXE", "CONDA_EXE", "CUDA_VISIBLE_DEVICES"):
        # Set first, so that what a test adds is undone too.
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "venv"))
    monkeypatch.setattr(vulkan_software, "probe_vulkan", probe)
    monkeypatch.setattr(vulkan, "_has_nvidia_gpu", lambda: False)
    monkeypatch.setattr(vulkan, "_system_drivers", list)
    return tmp_path


def add_installer(folder, name, status=0):
    (folder / name).write_text(
        f"#!{sys.executable}\nimport pathlib, sys\n"
        f"pathlib.Path({str(folder / 'called')!r}).write_text(' '.join(sys.argv))\n"
        f"driver = pathlib.Path(sys.argv[sys.argv.index('--prefix') + 1], {DRIVER!r})\n"
        f"driver.parent.mkdir(parents=True)\ndriver.touch()\nsys.exit({status})\n"
    )
    (folder / name).chmod(0o755)


@pytest.mark.parametrize("installer", ["micromamba", "mamba", "conda"])
def test_the_driver_is_installed_once_from_conda_forge_and_then_found(machine, installer):
    add_installer(machine, installer)
    assert "Installed lavapipe" in ensure_vulkan()
    assert (
        (machine / "called")
        .read_text()
        .endswith("--override-channels --channel conda-forge mesa-lavapipe=26.1.6")
    )
    (machine / installer).unlink()
    assert ensure_vulkan() == "Vulkan works, on llvmpipe."
    offer_bundled_driver()
    assert os.environ["VK_ICD_FILENAMES"] == str(machine / "venv/lavapipe" / DRIVER)


def test_with_no_installer_it_says_what_to_install(machine):
    with pytest.raises(InputError, match="none of micromamba, mamba and conda is on the PATH. Install one"):
        ensure_vulkan()


def test_a_failed_installation_leaves_nothing(machine):
    add_installer(machine, "conda", status=1)
    with pytest.raises(RunError, match="conda could not install"):
        ensure_vulkan()
    assert bundled_driver() is None


def test_a_named_driver_and_a_gpu_own_come_before_the_software_one(machine, monkeypatch):
    add_installer(machine, "micromamba")
    ensure_vulkan()
    monkeypatch.setattr(vulkan, "_has_nvidia_gpu", lambda: True)
    assert not has_gpu_driver("0")
    monkeypatch.setattr(vulkan, "_system_drivers", lambda: [machine / "nvidia_icd.json"])
    offer_bundled_driver()
    assert "VK_ICD_FILENAMES" not in os.environ and has_gpu_driver("0") and not has_gpu_driver(None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("VK_ICD_FILENAMES", "mine.json")
    offer_bundled_driver()
    assert os.environ["VK_ICD_FILENAMES"] == "mine.json"


@pytest.mark.parametrize("renders", [True, False])
def test_the_software_driver_replaces_a_gpus_that_cannot_render(machine, monkeypatch, renders):
    add_installer(machine, "micromamba")
    ensure_vulkan()
    monkeypatch.setattr(vulkan, "_has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(vulkan, "_system_drivers", lambda: [machine / "nvidia_icd.json"])
    monkeypatch.setattr(vulkan, "probe_vulkan", cache(lambda _: VulkanReport(renders, problem="it crashed")))
    assert ("it crashed" in (vulkan.fall_back_to_software("0") or "")) != renders
    assert os.environ.get("VK_ICD_FILENAMES") == (None if renders else str(bundled_driver()))
    assert has_gpu_driver("0") == renders


@pytest.mark.skipif(importlib.util.find_spec("mani_skill") is not None, reason="ManiSkill3 is installed")
def test_a_maniskill3_task_says_how_to_get_maniskill3():
    with pytest.raises(InputError, match="ManiSkill3 task: that is not installed here; run `make setup-ms3`"):
        make_env(dict(env_name="PickCube-v1"))
