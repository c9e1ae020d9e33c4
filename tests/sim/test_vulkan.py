"""The choice of a camera backend, with a made-up machine and a made-up probe in a real child process."""

import json

import pytest

from pyrl.errors import InputError
from pyrl.sim.vulkan import choice as vulkan
from pyrl.sim.vulkan.choice import choose_camera_backend, probe_vulkan, renderer_options
from pyrl.sim.vulkan.measured import keep_speeds

pytestmark = pytest.mark.maniskill2


def reporting(lit=True, hardware=True):
    return f"print({json.dumps({'lit': lit, 'hardware': hardware, 'device': 'Gpu'})!r}, flush=True)"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def set_up(probe="raise SystemExit('probed')", driver="nvidia_icd.json", cards=True):
        if driver:
            (tmp_path / driver).write_text("{}")
        monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / (driver or "absent.json")))
        monkeypatch.setattr(vulkan, "_child_code", lambda: f"import os, signal, time; {probe}")
        monkeypatch.setattr(vulkan, "_has_nvidia_gpu", lambda: cards)
        monkeypatch.setattr(vulkan, "_DEVICE_FILES", (str(tmp_path),) if cards else ())

    probe_vulkan.cache_clear()
    yield set_up
    probe_vulkan.cache_clear()


@pytest.mark.parametrize(
    ("set_up", "gpu", "backend", "said"),
    [
        (dict(probe=reporting()), "0", "vulkan", "Vulkan on Gpu"),
        (dict(probe=reporting() + "; os.kill(os.getpid(), signal.SIGKILL)"), "0", "vulkan", "Vulkan on Gpu"),
        (dict(probe=reporting(lit=False)), "0", "embree", "drops directional lights"),
        (dict(probe=reporting(hardware=False)), "0", "embree", "is a software one"),
        (dict(probe="os.kill(os.getpid(), signal.SIGKILL)"), "0", "embree", "crashed with SIGKILL"),
        (dict(probe="raise SystemExit('no extension')"), "0", "embree", "failed (no extension)"),
        (dict(driver="lvp_icd.json"), "0", "embree", "no hardware Vulkan driver"),
        (dict(driver=None), "0", "embree", "no hardware Vulkan driver"),
        (dict(cards=False), None, "embree", "no hardware Vulkan driver"),
        (dict(), None, "embree", "given no GPU"),
    ],
)
def test_auto_takes_vulkan_only_on_working_hardware_and_says_why(machine, set_up, gpu, backend, said):
    machine(**set_up)
    chosen, reason = choose_camera_backend("auto", gpu)
    assert chosen == backend and said in reason and backend in reason.lower()


@pytest.mark.parametrize("embree, backend", [(2000, "embree"), (500, "vulkan"), ("damaged", "vulkan")])
def test_auto_follows_what_was_measured_here(machine, monkeypatch, tmp_path, embree, backend):
    machine(probe=reporting())
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    keep_speeds({"embree": embree, "vulkan": 1000})
    chosen, reason = choose_camera_backend("auto", "0")
    assert chosen == backend and ("measured 2,000 steps a second" in reason) == (backend == "embree")
    assert choose_camera_backend("vulkan", "0")[0] == "vulkan"


def test_vulkan_is_not_left_to_choose_a_gpu_itself(machine):
    machine()
    with pytest.raises(InputError, match="--sim-gpu-ids"):
        choose_camera_backend("vulkan", None)


def test_asking_for_embree_probes_nothing(machine):
    machine(reporting())
    assert choose_camera_backend("embree", "0")[0] == "embree"
    assert probe_vulkan.cache_info().misses == 0


def test_asking_for_vulkan_takes_a_flawed_driver_with_a_warning(machine):
    machine(reporting(lit=False, hardware=False))
    backend, reason = choose_camera_backend("vulkan", "0")
    assert backend == "vulkan" and "pictures are flat" in reason


@pytest.mark.parametrize(("set_up", "cause"), [(dict(driver=None), "no Vulkan driver"), (dict(), "probed")])
def test_asking_for_a_vulkan_that_fails_gives_the_cause_and_two_remedies(machine, set_up, cause):
    machine(**set_up)
    with pytest.raises(InputError, match=f"{cause}.*libvulkan1.*camera_backend='embree'"):
        choose_camera_backend("vulkan", "0")


def test_a_driver_that_hangs_is_given_up(machine):
    machine("time.sleep(600)")
    report = probe_vulkan("0", time_limit=0.2)
    assert not report.works and "did not finish" in report.problem


def test_the_probe_sees_only_its_gpu_and_no_display(machine, monkeypatch):
    machine("raise SystemExit(f\"{os.environ['CUDA_VISIBLE_DEVICES']} {os.environ.get('DISPLAY')}\")")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    monkeypatch.setenv("DISPLAY", ":0")
    assert "(3 None)" in probe_vulkan("3").problem


@pytest.mark.parametrize(
    ("mask", "cards", "device"), [("3", True, "cuda:0"), ("", True, None), ("3", False, None)]
)
def test_the_renderer_is_told_the_first_gpu_that_the_mask_leaves(machine, monkeypatch, mask, cards, device):
    machine(cards=cards)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert renderer_options() == {"offscreen_only": True, **({"device": device} if device else {})}
