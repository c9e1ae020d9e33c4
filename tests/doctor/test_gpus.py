"""The doctor on machines that are made up: their GPUs, torch and Vulkan answer as each test says."""

import json
from types import SimpleNamespace

import pynvml
import pytest

from pyrl.cli.main import main
from pyrl.doctor import checks as doctor
from pyrl.doctor import probes
from pyrl.launch.devices import Gpu
from pyrl.sim.vulkan import choice as vulkan
from pyrl.sim.vulkan.choice import VulkanReport

CARDS = [Gpu(f"GPU-{letter * 4}", "Made-up GPU", 80 * 10**9) for letter in "abcd"]
NO_DRIVER = VulkanReport(False, problem="no Vulkan driver is installed", remedy="Install one.")


@pytest.fixture
def machine(monkeypatch, capsys):
    machine = SimpleNamespace(
        cards=CARDS,
        torch_build=dict(version="2.9.0", cuda="12.8", nccl=True, numpy="2.0.0"),
        gpu_computes=dict(free=79e9, total=80e9),
        simulator_steps=dict(points=1200),
        vulkan=VulkanReport(True, hardware=True, lit=True, device="Made-up GPU"),
        broken={},
        touched=[],
    )

    def run_probe(probe, gpu):
        machine.touched.append((probe.__name__, gpu))
        if (probe.__name__, gpu) in machine.broken:
            raise probes.ProbeFailure(machine.broken[probe.__name__, gpu])
        return getattr(machine, probe.__name__)

    def probe_vulkan(gpu):
        machine.touched.append(("vulkan", gpu))
        return machine.vulkan

    def examined():
        status = main(["doctor", "--json"])
        result = json.loads(capsys.readouterr().out)
        assert status == (0 if result["ok"] else 1)
        assert result["ok"] == all(check["status"] != "fault" for check in result["checks"])
        assert all(bool(check["remedy"]) == (check["status"] != "ok") for check in result["checks"])
        return {check["check"]: SimpleNamespace(**check) for check in result["checks"]}

    machine.examined = examined
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(doctor, "installed_gpus", lambda: machine.cards)
    monkeypatch.setattr(doctor, "maniskill2_version", lambda: "0.5.3")
    monkeypatch.setattr(doctor, "usable_cores", lambda: 16)
    monkeypatch.setattr(doctor, "_driver_version", lambda: "570.1")
    monkeypatch.setattr(doctor, "run_probe", run_probe)
    for module in (doctor, vulkan):
        monkeypatch.setattr(module, "probe_vulkan", probe_vulkan)
    for name in ("_may_have_hardware", "_has_nvidia_gpu"):
        monkeypatch.setattr(vulkan, name, lambda: bool(machine.cards))
    return machine


def faults(checks):
    return [name for name, check in checks.items() if check.status == "fault"]


def test_every_gpu_of_a_healthy_machine_computes_and_renders(machine):
    checks = machine.examined()
    assert faults(checks) == []
    for gpu_id, card in enumerate(CARDS):
        assert checks[f"GPU {gpu_id}"].status == "ok" and card.token in checks[f"GPU {gpu_id}"].detail
        assert "Cameras use Vulkan" in checks[f"Vulkan, GPU {gpu_id}"].detail


@pytest.mark.parametrize(
    ("mask", "visible", "status"),
    [
        ("2,3", [2, 3], "ok"),
        ("GPU-dd,0", [3, 0], "ok"),
        ("1,9,2", [1], "warning"),
        ("all", [], "warning"),
        ("1,1", [1], "fault"),
        ("", [], "note"),
        ("-1", [], "note"),
    ],
)
def test_only_visible_gpus_are_touched(machine, monkeypatch, mask, visible, status):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    checks = machine.examined()
    assert checks["GPUs"].status == status
    tokens = [CARDS[index].token for index in visible]
    assert set(machine.touched) == {
        ("torch_build", None),
        ("simulator_steps", None),
        *((probe, token) for probe in ("gpu_computes", "vulkan") for token in tokens),
    }
    assert all(token in checks[f"GPU {gpu_id}"].detail for gpu_id, token in enumerate(tokens))


def test_no_gpu_and_no_vulkan_is_no_fault(machine):
    machine.cards, machine.vulkan, machine.torch_build["cuda"] = [], NO_DRIVER, None
    checks = machine.examined()
    assert faults(checks) == []
    assert checks["GPUs"].status == checks["Vulkan"].status == "note"
    assert "Embree" in checks["Vulkan"].detail


@pytest.mark.parametrize(
    "report",
    [
        NO_DRIVER,
        VulkanReport(True, hardware=True, problem="it drops directional lights", remedy="Use another."),
        VulkanReport(True, lit=True, device="llvmpipe"),
    ],
)
def test_a_gpu_without_good_vulkan_is_a_warning(machine, report):
    machine.vulkan = report
    checks = machine.examined()
    assert faults(checks) == []
    assert checks["Vulkan, GPU 0"].status == "warning" and "Embree" in checks["Vulkan, GPU 0"].detail


def test_gpus_that_share_a_bus_number_are_a_warning(machine):
    machine.cards = [Gpu(card.token, shares_bus=True) for card in CARDS]
    check = machine.examined()["Vulkan, GPU 1"]
    assert check.status == "warning" and "PCI bus" in check.detail


@pytest.mark.parametrize(("lacks", "said"), [("cuda", "without CUDA"), ("nccl", "NCCL")])
def test_a_torch_that_cannot_use_the_gpus_is_a_fault(machine, lacks, said):
    machine.torch_build[lacks] = None
    checks = machine.examined()
    assert faults(checks) == ["torch"] and said in checks["torch"].detail


@pytest.mark.parametrize(
    ("said", "remedy"),
    [
        ("RuntimeError: The NVIDIA driver on your system is too old", "Update the NVIDIA driver"),
        ("CUDA error: no kernel image is available", "no code for this GPU"),
        ("CUDA error: out of memory", "Other processes"),
        ("its process was killed by SIGSEGV", "nvidia-smi"),
    ],
)
def test_one_broken_gpu_gets_its_own_remedy(machine, said, remedy):
    machine.broken["gpu_computes", CARDS[2].token] = said
    checks = machine.examined()
    assert faults(checks) == ["GPU 2"]
    assert said in checks["GPU 2"].detail and remedy in checks["GPU 2"].remedy


def test_a_gpu_in_use_and_a_broken_nvml_are_warnings(machine, monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    monkeypatch.setattr(doctor, "_driver_version", fail)
    machine.gpu_computes["free"] = 3e9
    checks = machine.examined()
    assert checks["Driver"].status == checks["GPU 0"].status == "warning"
    assert "3 GB of 80 GB" in checks["GPU 0"].detail


def test_the_checks_go_on_after_a_fault_and_the_text_names_it(machine, capsys):
    machine.broken = {("torch_build", None): "ImportError: libcudnn", ("simulator_steps", None): "no embreex"}
    assert main(["doctor"]) == 1
    text = capsys.readouterr().out
    assert "libcudnn" in text and "no embreex" in text and "Remedy: Reinstall torch" in text
    assert text.endswith("Faults in: torch, ManiSkill2.\n")
