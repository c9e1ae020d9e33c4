import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyrl.config.load import load_config
from pyrl.engine.plan import RankPlan, check_sizes_fit, make_plan
from pyrl.errors import InputError
from pyrl.launch.cores import usable_cores
from pyrl.launch.devices import Gpu, place_ranks, visible_gpus
from pyrl.launch.options import RunOptions
from pyrl.launch.session import Session
from tests.runs import parsed, toy_config

GPUS = [Gpu(f"GPU-{letter * 4}") for letter in "abcdef"]


def plan_for(cfg, ranks, **options):
    return make_plan(parsed(cfg), [RankPlan(cores=4)] * ranks, **options)


@pytest.mark.parametrize(("cores", "num_procs"), [(4, 4), (8, 8), (9, 8), (64, 8)])
def test_auto_starts_no_process_that_would_never_step(cores, num_procs):
    plan = make_plan(parsed("from_demos/pointcloud"), [RankPlan(cores=cores)])
    assert plan.totals.num_procs == num_procs
    assert any("keeps only 8 simulator" in note for note in plan.notes) == (cores > num_procs)


def test_five_gpus_multiply_what_the_five_gpu_config_says():
    totals = plan_for(load_config("ppo_dapg"), 5).totals
    assert (totals.num_procs, totals.n_steps, totals.batch_size) == (15, 40_000, 1280)
    assert (totals.total_steps, totals.n_eval, totals.n_checkpoint) == (25e6, 5e6, 2.5e6)


@pytest.mark.parametrize(
    "options",
    [*(RunOptions(num_gpus=n) for n in (1, 2, 3, 5, 8)), RunOptions(gpu_ids=[0, 1, 2], sim_gpu_ids=[3, 4])],
)
def test_table_9_is_the_same_on_any_number_of_gpus(options):
    gpus = [Gpu(f"GPU-{index}") for index in range(8)]
    ranks = Session(options, None, None, None, placements=place_ranks(options, gpus, gpus)).ranks(None)
    totals = make_plan(parsed("paper/pickcube_pointcloud"), ranks).totals
    assert (totals.n_steps, totals.batch_size, totals.total_steps) == (20_000, 300, 25e6)


@given(st.integers(1, 9), st.integers(9, 300), st.integers(9, 50), st.integers(9, 2000), st.booleans())
def test_shares_add_up_and_a_run_ends_exactly(ranks, n_steps, batch_size, total_steps, as_total):
    written = "total" if as_total else "per_gpu"
    changes = {
        "train_cfg": dict(n_steps=n_steps, total_steps=total_steps),
        "agent_cfg.batch_size": batch_size,
        "rollout_cfg.num_procs": "auto",
        "scale_cfg": dict(sizes=written, schedule=written),
    }
    plan, factor = plan_for(toy_config(changes), ranks), 1 if as_total else ranks
    for key, total in (
        ("n_steps", n_steps * factor),
        ("batch_size", batch_size * factor),
        # One for each of the 4 cores, as long as each process, with its 2 envs, gets a step.
        ("num_procs", sum(min(4, (rank.n_steps + 1) // 2) for rank in plan.ranks)),
    ):
        shares = [getattr(rank, key) for rank in plan.ranks]
        assert sum(shares) == getattr(plan.totals, key) == total and max(shares) - min(shares) <= 1
    left = total_steps * factor
    while left > 0:
        sizes = plan.next_collection(left)
        assert min(sizes) >= 1 and sum(sizes) < plan.totals.n_steps + ranks
        left -= sum(sizes)
    assert left == 0


def test_a_resumed_run_keeps_its_schedule_on_other_gpus():
    totals = plan_for(toy_config(), 3, schedule_factor=2).totals
    assert (totals.total_steps, totals.n_steps) == (240, 120)
    as_total = toy_config({"scale_cfg.schedule": "total"})
    assert plan_for(as_total, 3, schedule_factor=2).totals.total_steps == 120


def test_a_capacity_that_disagrees_is_explained():
    plan = plan_for(toy_config({"replay_cfg": dict(type="ReplayMemory", capacity=7)}), 1)
    assert plan.totals.n_steps == 40 and "n_steps decides" in plan.notes[0]


def test_sizes_that_do_not_fit_are_refused():
    with pytest.raises(InputError, match="num_procs is 1 in total"):
        plan_for(toy_config({"scale_cfg.sizes": "total"}), 2)
    cfg = toy_config({"agent_cfg.batch_size": 41})
    with pytest.raises(InputError, match=r"\(82 in total\) exceeds train_cfg.n_steps \(80"):
        check_sizes_fit(parsed(cfg), plan_for(cfg, 2))


@pytest.mark.parametrize(
    ("mask", "expected"),
    [("2,3", "cd"), ("GPU-ee, 0", "ea"), ("1,9,2", "b"), ("", ""), ("-1", ""), (None, "abcdef")],
)
def test_the_mask_is_read_as_cuda_reads_it(mask, expected):
    environment = {} if mask is None else {"CUDA_VISIBLE_DEVICES": mask}
    assert "".join(gpu.token[-1] for gpu in visible_gpus(GPUS, environment)) == expected


def placed(visible=GPUS, installed=GPUS, **flags):
    placements = place_ranks(RunOptions(**flags), installed, visible)
    return [(p.device, "".join(gpu.token[-1] for gpu in p.sim_gpus)) for p in placements]


def test_placement():
    assert placed() == [("cuda:0", "a")]
    assert placed(GPUS[2:4], gpu_ids=[1, 0]) == [("cuda:1", "d"), ("cuda:0", "c")]
    assert placed(gpu_ids=[0, 1], sim_gpu_ids=[3, 4]) == [("cuda:0", "d"), ("cuda:1", "e")]
    assert placed(gpu_ids=[0, 1, 2], sim_gpu_ids=[3, 4]) == [
        ("cuda:0", "de"),
        ("cuda:1", "ed"),
        ("cuda:2", "de"),
    ]
    assert placed(num_gpus=2, device="cpu") == placed([], [], gpu_ids=[3, 7]) == [("cpu", "")] * 2
    assert placed([]) == [("cpu", "")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(visible=GPUS[:2], gpu_ids=[2]), "asks for GPU 2"),
        (dict(visible=[], gpu_ids=[0]), "asks for GPU 0"),
        (dict(sim_gpu_ids=[6]), "--sim-gpu-ids asks"),
        (dict(gpu_ids=[1, 1]), "repeats"),
        (dict(gpu_ids=[0], num_gpus=2), "disagrees"),
        (dict(visible=[], installed=[], device="cuda"), "no NVIDIA device"),
    ],
)
def test_wrong_devices_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        placed(**flags)


@pytest.mark.parametrize(
    ("files", "environment", "cores"),
    [
        ({}, {}, 64),
        ({}, {"SLURM_CPUS_PER_TASK": "6"}, 6),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, {}, 3),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, {}, 64),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "400000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            {},
            4,
        ),
    ],
)
def test_usable_cores(tmp_path, monkeypatch, files, environment, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(environment, tmp_path) == cores
