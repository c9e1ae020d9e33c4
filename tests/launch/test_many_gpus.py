"""Runs on a made-up machine with 128 cores, whose GPUs answer through a made-up NVML."""

import logging
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest

from pyrl.config.load import load_config
from pyrl.engine.plan import make_plan
from pyrl.launch import check_config, devices, session
from pyrl.launch.cores import cpu_shares
from pyrl.launch.devices import Gpu, installed_gpus, visible_gpus
from pyrl.launch.options import RunOptions
from pyrl.launch.simulators import worker_setup
from pyrl.sim.maniskill2.backend import ManiSkill2Backend
from pyrl.sim.maniskill3 import backend as maniskill3
from pyrl.sim.vec import jobs, worker
from pyrl.sim.vec.setup import WorkerSetup
from pyrl.sim.vulkan import choice as vulkan
from pyrl.sim.vulkan.choice import VulkanReport
from pyrl.utils.logs import RunLog
from tests.networks.helpers import CLOUD, make_spec

CLOUDS = make_spec(CLOUD, (-1.0,) * 7, (1.0,) * 7)


@pytest.fixture
def machine(monkeypatch):
    machine = SimpleNamespace(buses=[1, 2, 3, 4, 5], forbidden=(), started=[])

    def handle(index):
        if index in machine.forbidden:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return index

    def spawn(self):
        machine.started.append(self._setup.gpus[self.index % len(self._setup.gpus)])
        self._child = SimpleNamespace(channel=SimpleNamespace(close=list), end=lambda patience: 0)
        self._timeouts = ()

    answers = dict(
        nvmlInit=list,
        nvmlDeviceGetCount=lambda: len(machine.buses),
        nvmlDeviceGetHandleByIndex=handle,
        nvmlDeviceGetUUID=lambda index: f"GPU-{index}",
        nvmlDeviceGetName=lambda _: "Made-up GPU",
        nvmlDeviceGetMemoryInfo=lambda _: SimpleNamespace(total=80e9),
        nvmlDeviceGetPciInfo=lambda index: SimpleNamespace(domain=0, bus=machine.buses[index], device=index),
    )
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(session, "usable_cores", lambda: 128)
    monkeypatch.setattr(devices, "_require_torch_cuda", lambda _: None)
    monkeypatch.setattr(ManiSkill2Backend, "is_installed", True)
    monkeypatch.setattr(vulkan, "_may_have_hardware", lambda: True)
    monkeypatch.setattr(vulkan, "probe_vulkan", lambda _: VulkanReport(True, True, True, "Made-up GPU"))
    monkeypatch.setattr(worker.Worker, "_spawn", spawn)
    # The check builds no env.
    monkeypatch.setattr(check_config, "Worker", lambda *_: SimpleNamespace(spec=CLOUDS, close=list))
    return machine


def session_for(options, local_ranks=None):
    placements = devices.local_placements(options, local_ranks)
    return session.Session(options, RunLog(logging.INFO, 0), None, None, placements=placements)


def planned(changes=(), **flags):
    launch = session_for(RunOptions(**flags))
    cfg = load_config("ppo_dapg", {"rollout_cfg.num_procs": "auto", **dict(changes)})
    config, _ = check_config.check_config(cfg, launch)
    return config, make_plan(config, launch.ranks(config.setup))


@pytest.mark.parametrize(
    ("flags", "each_gpu"),
    [
        (dict(), {"GPU-0": 16}),
        (dict(num_gpus=5), {f"GPU-{index}": 16 for index in range(5)}),
        (dict(gpu_ids=[0, 1, 2], sim_gpu_ids=[3, 4]), {"GPU-3": 15, "GPU-4": 15}),
        (dict(gpu_ids=[0, 1], sim_gpu_ids=[4, 4]), {"GPU-4": 16}),
    ],
)
def test_vulkan_processes_are_capped_on_each_gpu_and_dealt_over_all(machine, flags, each_gpu):
    config, plan = planned(**flags)
    training = [r.sim_gpus[i % len(r.sim_gpus)] for r in plan.ranks for i in range(r.num_procs)]
    assert Counter(training) == each_gpu
    for rank in plan.ranks:
        with worker.started_workers(config.eval_setup.on_gpus(rank.sim_gpus), list, rank.cores):
            pass
    assert Counter(machine.started) == each_gpu
    machine.started.clear()
    list(jobs.run_jobs(config.setup, print, [], 128))
    assert Counter(machine.started) == dict.fromkeys(each_gpu, 16)


@pytest.mark.parametrize(
    ("changes", "num_procs", "note"),
    [
        ({"env_cfg.camera_backend": "embree"}, 128, ""),
        ({"env_cfg.obs_mode": "state"}, 128, ""),
        ({"env_cfg.obs_mode": "none", "env_cfg.env_name": "Fill-v0"}, 16, "'auto' stops at 16"),
        ({"rollout_cfg.max_procs_per_gpu": 40}, 40, "'auto' stops at 40"),
        ({"rollout_cfg.num_procs": 50}, 50, "the driver may run out"),
    ],
)
def test_the_cap_binds_only_vulkan_and_a_written_number_is_kept(machine, changes, num_procs, note):
    plan = planned(changes)[1]
    said = "".join(each for each in plan.notes if "max_procs_per_gpu" in each)
    assert plan.totals.num_procs == num_procs and note in said and bool(note) == bool(said)


def test_the_demo_commands_use_every_visible_gpu(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,3")
    list(jobs.run_jobs(worker_setup(load_config("ppo_dapg")), print, [], 128))
    assert Counter(machine.started) == {"GPU-1": 16, "GPU-3": 16}


def test_maniskill3_is_capped_for_state_too_unless_it_renders_elsewhere(monkeypatch):
    monkeypatch.setattr(ManiSkill2Backend, "is_installed", False)
    monkeypatch.setattr(maniskill3.ManiSkill3Backend, "is_installed", True)
    monkeypatch.setattr(maniskill3, "has_gpu_driver", lambda _: True)
    setup = WorkerSetup(dict(env_name="PickCube-v1", camera_backend="vulkan"), gpus=("0", "1"))
    assert setup.max_procs() == 32 and setup.on_gpus(()).max_procs() is None
    assert replace(setup, env_cfg={**setup.env_cfg, "render_backend": "none"}).max_procs() is None


@pytest.mark.parametrize(
    ("gpu_ids", "asked", "chosen", "warns"),
    [([0], "auto", "vulkan", False), ([0, 2], "auto", "embree", True), ([1], "vulkan", "vulkan", True)],
)
def test_gpus_that_share_a_bus_number_are_not_left_to_sapien_2(
    machine, caplog, gpu_ids, asked, chosen, warns
):
    machine.buses = [7, 0, 0]
    config, _ = planned({"env_cfg.camera_backend": asked}, gpu_ids=gpu_ids)
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert config.setup.env_cfg["camera_backend"] == chosen and ("PCI bus" in "".join(warnings)) == warns


def test_a_forbidden_gpu_hides_no_other(machine, monkeypatch, caplog):
    machine.forbidden = (0, 2)
    assert [gpu.token for gpu in installed_gpus()] == ["GPU-1", "GPU-3", "GPU-4"]
    for mask, device, warns in (("GPU-3", "cuda:0", False), ("-1", "cpu", False), ("GPU-2", "cpu", True)):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
        assert devices.local_placements(RunOptions())[0].device == device
        assert ("NO GPU" in caplog.text) == warns


def test_a_uuid_is_trusted_where_nvml_is_broken():
    assert visible_gpus([Gpu("0"), Gpu("1")], {"CUDA_VISIBLE_DEVICES": "GPU-7"}) == [Gpu("GPU-7")]


@pytest.mark.parametrize(
    ("gpu_nodes", "shares"),
    [
        ([1, 0], [[2, 6, 3, 7], [0, 4, 1, 5]]),
        ([0, 1, 0, 1], [[0, 4], [2, 6], [1, 5], [3, 7]]),
        ([0] * 9, [[0, 4, 1, 5, 2, 6, 3, 7]] * 9),
    ],
)
def test_a_rank_gets_whole_cores_beside_its_gpu(tmp_path, monkeypatch, gpu_nodes, shares):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))
    for cpu in range(8):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        for name in ("topology", f"node{cpu % 4 // 2}"):
            (folder / name).mkdir(parents=True)
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    assert cpu_shares(gpu_nodes, tmp_path) == shares


def test_tasks_of_srun_keep_the_cores_that_slurm_gave_each(machine, monkeypatch):
    started = dict(RANK=1, LOCAL_RANK=1, WORLD_SIZE=4, MASTER_ADDR="first", MASTER_PORT=1)
    for name, value in dict(started, SLURM_NTASKS=4, SLURM_CPUS_PER_TASK=128).items():
        monkeypatch.setenv(name, str(value))
    others = [("elsewhere", 0), ("elsewhere", 2)]
    ranks = session._count_local_ranks(SimpleNamespace(gather=lambda own: [(own[0], 0), own, *others]))
    plans = session_for(RunOptions(), ranks).ranks(None)
    assert [(rank.device, rank.cores) for rank in plans] == [("cuda:0", 128), ("cuda:1", 128)]
