"""The doctor's checks and child processes, on this machine."""

import json
import os
import subprocess
import sys
from importlib.metadata import version

import psutil
import pytest

from pyrl.doctor import checks as doctor
from pyrl.doctor.checks import check_assets, check_simulator, check_vulkan, maniskill2_version
from pyrl.doctor.probes import ProbeFailure, run_probe
from pyrl.launch.devices import installed_gpus
from tests.doctor.probes import crash, fail, hang, surroundings


@pytest.mark.parametrize(("gpu", "mask"), [("GPU-made-up", "GPU-made-up"), (None, "")])
def test_a_probe_sees_only_its_gpu(monkeypatch, capfd, gpu, mask):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    monkeypatch.setenv("DISPLAY", ":99")
    assert run_probe(surroundings, gpu) == {"CUDA_VISIBLE_DEVICES": mask, "DISPLAY": None}
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(
    ("probe", "limit", "said"),
    [(fail, 120, "^ImportError: libcudnn.so: not found$"), (crash, 120, "SIGSEGV"), (hang, 0.1, "in 0.1 s")],
)
def test_a_failed_probe_says_why_and_leaves_no_process(probe, limit, said):
    before = set(psutil.Process().children())
    with pytest.raises(ProbeFailure, match=said):
        run_probe(probe, None, limit)
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("free", "cards", "status"), [(64e6, 0, "ok"), (64e6, 1, "ok"), (64e6, 2, "warning"), (8e9, 8, "ok")]
)
def test_small_shared_memory_matters_only_on_several_gpus(monkeypatch, free, cards, status):
    monkeypatch.setattr(doctor.shutil, "disk_usage", lambda _: (free, 0, free))
    assert doctor.check_shared_memory(cards).status == status


def test_absent_shared_memory_is_reported(tmp_path):
    finding = doctor.check_shared_memory(2, tmp_path / "shm")
    assert finding.status == "warning" and "--shm-size" in finding.remedy


def test_cores_follow_the_jobs_allocation(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert doctor.check_cores(0).status == "ok"
    finding = doctor.check_cores(4)
    assert finding.status == "warning" and finding.detail.startswith("1 usable")


def test_a_python_too_new_is_a_warning(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 14, 0))
        finding = doctor.check_python()
    assert finding.status == "warning" and "3.12" in finding.remedy


def test_assets_are_looked_for_where_maniskill2_looks(monkeypatch, tmp_path):
    monkeypatch.setenv("MS2_ASSET_DIR", str(tmp_path / "data"))
    assert check_assets().status == "warning"
    (tmp_path / "data/mani_skill2_egad").mkdir(parents=True)
    (tmp_path / "data/mani_skill2_ycb/models").mkdir(parents=True)
    named = check_assets()
    assert named.status == "note" and "PickSingleYCB" not in named.detail
    assert "PickSingleEGAD" in named.detail and "PickClutterYCB" in named.detail
    monkeypatch.delenv("MS2_ASSET_DIR")
    monkeypatch.chdir(tmp_path)
    assert check_assets() == named


def test_no_maniskill2_is_no_fault():
    assert check_simulator(None).status == "note"


@pytest.mark.slow
def test_the_command_passes_on_a_machine_that_runs_the_tests(tmp_path):
    no_vulkan = {"VK_DRIVER_FILES": str(tmp_path / "absent.json"), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pyrl", "doctor", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **no_vulkan})
    assert done.returncode == 0, done.stdout + done.stderr
    checks = {check["check"]: check for check in json.loads(done.stdout)["checks"]}
    assert checks["torch"]["detail"].startswith(version("torch"))
    assert checks["ManiSkill2"]["status"] == ("ok" if maniskill2_version() else "note")
    assert checks["Vulkan"]["status"] == "note"


@pytest.mark.slow
@pytest.mark.vulkan
@pytest.mark.maniskill2
def test_a_real_driver_renders_a_lit_frame():
    if installed_gpus():
        pytest.skip("the probe is given no GPU here")
    (finding,) = check_vulkan([], [])
    assert finding.status == "ok" and "rendered a lit frame" in finding.detail


@pytest.mark.gpu
def test_a_real_gpu_computes():
    done = subprocess.run([sys.executable, "-m", "pyrl", "doctor", "--json"], capture_output=True, text=True)
    checks = {check["check"]: check for check in json.loads(done.stdout)["checks"]}
    assert "computes" in checks["GPU 0"]["detail"]
