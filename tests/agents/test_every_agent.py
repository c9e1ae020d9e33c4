"""What holds for all algorithms: resuming, non-finite values, accumulation, precision and host syncs."""

import functools
import math
import re
import shutil
import warnings

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from pyrl.agents.common.cloning import CloningConfig
from pyrl.agents.common.schedules import Schedule
from pyrl.errors import InputError, RunError
from pyrl.networks.pointnet import fused
from pyrl.registry import AGENTS, entries
from tests.agents.helpers import (
    CLOUD_SPEC,
    STATE_SPEC,
    FixedSampler,
    as_numbers,
    assert_same,
    collect,
    iterate,
    make_agent,
    queue_steps,
    random_transitions,
    through_a_file,
    weights,
)
from tests.conftest import REPOSITORY

KINDS = ["PPO", "BC", "SAC", "GAIL"]
STATEFUL = {
    "PPO": dict(clone_cfg=dict(steps=2), critic_warmup_epoch=2, rms_grad_clip=1.0, dapg_damping=0.5),
    "BC": {},
    "SAC": dict(target_update_interval=2, demo_ratio=0.5),
    "GAIL": {},
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_after_every_iteration_is_exact(kind):
    build = functools.partial(
        make_agent, kind, CLOUD_SPEC, obs_norm=True, lr_schedule=dict(type="cosine"), **STATEFUL[kind]
    )
    alone, resumed = build(), build()
    for seed in range(5):
        assert_same(iterate(alone, seed), iterate(resumed, seed))
        state = through_a_file(resumed.state_dict())
        resumed = build(seed=seed + 1)
        resumed.load_state_dict(state)
    assert_same(weights(alone), weights(resumed))


@pytest.mark.parametrize(
    ("saved", "loading", "message"),
    [
        (dict(kind="SAC"), dict(kind="GAIL"), "no weights for the discriminator"),
        (dict(kind="GAIL"), dict(kind="SAC"), "holds discriminator"),
        (dict(kind="PPO"), dict(kind="PPO", rew_norm=False), "holds rew_rms"),
        (dict(kind="PPO"), dict(kind="PPO", obs_norm=True), "lacks normalizer.*obs_norm=False"),
        (dict(kind="BC", obs_norm=True), dict(kind="PPO"), "Set agent_cfg.obs_norm=True"),
        (dict(kind="PPO"), dict(kind="SAC"), "sizes differ"),
    ],
)
def test_a_checkpoint_of_another_agent_is_refused(saved, loading, message):
    with pytest.raises(InputError, match=message):
        make_agent(**loading).load_state_dict(make_agent(**saved).state_dict())


def test_a_bc_checkpoint_starts_ppo_as_a_clone():
    cloned = make_agent("BC", CLOUD_SPEC, seed=5)
    agent = make_agent("PPO", CLOUD_SPEC, critic_warmup_epoch=2, num_epoch=0, clone_cfg=dict(steps=9))
    agent.load_state_dict(cloned.state_dict())
    assert "ppo/critic_mse" in iterate(agent, 0)
    assert_same(agent.policy.state_dict(), cloned.policy.state_dict())


@pytest.mark.parametrize(
    ("kind", "options", "source"),
    [
        ("PPO", {}, "dapg/demo_nll_loss"),
        ("PPO", dict(clone_cfg=dict(steps=1)), "clone/mse_loss"),
        ("BC", {}, "bc/mse_loss"),
        ("SAC", dict(demo_ratio=0.5), "sac/q"),
    ],
)
def test_a_nan_in_the_demonstrations_never_reaches_the_weights(kind, options, source):
    agent, demos = make_agent(kind, **options), random_transitions(STATE_SPEC, 1)
    demos.actions[0, 0] = math.nan
    before = [entry.detach().clone() for entry in agent.policy.parameters()]
    with pytest.raises(RunError, match=f"{source} is not finite"):
        iterate(agent, 0, FixedSampler(demos))
    assert_same([entry.detach() for entry in agent.policy.parameters()], before)
    assert all(value.isfinite().all() for value in weights(agent).values())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_non_finite_gradient_is_named_and_not_applied(kind, fault):
    agent = make_agent(kind)
    agent.policy.actor.backbone.mlp.linear1.bias.register_hook(lambda gradient: gradient + fault)
    with pytest.raises(RunError, match="gradient of actor.backbone.mlp.linear1.bias is not finite"):
        iterate(agent, 0)
    assert all(value.isfinite().all() for value in weights(agent).values())


@pytest.mark.parametrize("kind", KINDS)
def test_accumulating_micro_batches_equals_one_pass(kind, monkeypatch):
    # Each micro-batch samples its own noise, so only constant noise can be compared.
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.full_like(like, 0.3))
    whole, accumulated = make_agent(kind, CLOUD_SPEC), make_agent(kind, CLOUD_SPEC, micro_batch_size=3)
    for seed in range(2):
        assert_same(iterate(whole, seed), iterate(accumulated, seed), 1e-4)
    assert_same(weights(whole), weights(accumulated), 1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16_stays_close_to_float32(kind, device):
    exact, fast = (make_agent(kind, CLOUD_SPEC, device=device, precision=p) for p in ("float32", "bfloat16"))
    wanted, found = as_numbers(iterate(exact, 0)), as_numbers(iterate(fast, 0))
    losses = [name for name in wanted if name.endswith(("_loss", "_err"))]
    assert [found[name] for name in losses] != [wanted[name] for name in losses]
    assert [found[n] for n in losses] == pytest.approx([wanted[n] for n in losses], rel=0.05, abs=0.02)
    assert collect(fast, 2).actions.dtype == torch.float32


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_the_default_compiler_gives_the_same_update():
    from torch._dynamo.utils import counters

    plain, compiled = make_agent("BC"), make_agent("BC", compile=True)
    counters["inductor"].clear()
    for seed in range(2):
        assert_same(iterate(plain, seed), iterate(compiled, seed), 1e-5)
    assert_same(weights(plain), weights(compiled), 1e-5)
    assert counters["inductor"], "nothing was compiled"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["PPO", "SAC"])
def test_the_losses_trace_as_one_graph(kind, monkeypatch):
    compiler = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", compiler)
    plain, compiled = make_agent(kind), make_agent(kind, compile=True)
    for seed in range(2):
        assert_same(iterate(plain, seed), iterate(compiled, seed), 1e-5)
    assert_same(weights(plain), weights(compiled), 1e-5)


class Reads(TorchFunctionMode):
    """Notes the calls that hand a tensor's values to Python without running an operator."""

    def __init__(self, log):
        super().__init__()
        self.log = log

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in ("tolist", "numpy", "cpu", "__array__"):
            self.log.append(function.__name__)
        return function(*args, **(kwargs or {}))


class Waits(TorchDispatchMode):
    """Notes the operators whose result, or its shape, the host needs the values for."""

    def __init__(self, log):
        super().__init__()
        self.log = log

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        if function is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        if waits:
            self.log.append(str(function))
        return function(*args, **(kwargs or {}))


def host_syncs(work):
    log = []
    with Reads(log), Waits(log):
        work()
    return log


def test_the_sync_counter_sees_what_makes_a_gpu_wait():
    x = torch.ones(2)
    for read in (x.tolist, x.nonzero, x.cpu, x.unique, x[0].item, lambda: bool(x[0]), lambda: x[x > 0]):
        assert len(host_syncs(read)) == 1
    assert host_syncs(lambda: x[torch.zeros(1, dtype=torch.int64)] + 1) == []


def prepared_update(kind, spec, device="cpu", queued=False, **options):
    """An update whose data is already on the device."""
    agent = make_agent(kind, spec, device=device, obs_norm=True, micro_batch_size=5, **options)
    if queued:
        queue_steps(agent)
    sampler = FixedSampler(random_transitions(spec, 8), shuffled=False, device=device)
    ready = sampler.sample(8)
    sampler.sample = lambda count: ready
    data = collect(agent, 24) if kind == "PPO" else sampler
    return lambda: agent.run_update(data, sampler)


@pytest.mark.parametrize("spec", [STATE_SPEC, CLOUD_SPEC], ids=["state", "cloud"])
@pytest.mark.parametrize(
    ("kind", "options", "steps"),
    [("PPO", dict(critic_warmup_epoch=1, max_kl=9.0), 3 * 3), ("BC", {}, 1), ("SAC", {}, 2)],
)
def test_one_host_sync_for_each_gradient_step(kind, options, steps, spec, monkeypatch):
    # PointNet lists its winners this way on a GPU.
    monkeypatch.setattr(fused, "distinct_winners", fused.repeated_winners)
    assert host_syncs(prepared_update(kind, spec, **options)) == ["tolist"] * steps


@pytest.mark.parametrize("spec", [STATE_SPEC, CLOUD_SPEC], ids=["state", "cloud"])
@pytest.mark.parametrize(
    ("kind", "options", "epochs"),
    [("PPO", dict(critic_warmup_epoch=1, max_kl=9.0), 3), ("BC", {}, 0), ("SAC", {}, 0)],
)
def test_queued_steps_wait_only_at_the_end_of_an_epoch(kind, options, epochs, spec, monkeypatch):
    monkeypatch.setattr(fused, "distinct_winners", fused.repeated_winners)
    syncs = host_syncs(prepared_update(kind, spec, queued=True, **options))
    assert len(syncs) == 2 * epochs


@pytest.mark.gpu
@pytest.mark.parametrize("spec", [STATE_SPEC, CLOUD_SPEC], ids=["state", "cloud"])
@pytest.mark.parametrize(("kind", "epochs"), [("PPO", 2), ("BC", 0), ("SAC", 0)])
def test_cuda_itself_counts_no_sync_inside_an_epoch(kind, epochs, spec):
    update = prepared_update(kind, spec, "cuda")
    for _ in range(4):
        update()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            update()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(entry.message) for entry in caught) == 2 * epochs


def test_the_docs_name_every_key_and_metric():
    documented = set(re.findall(r"`([\w/]+)`", (REPOSITORY / "docs/algorithms.md").read_text()))
    sections = [entries(AGENTS)[kind].Config for kind in KINDS] + [CloningConfig, Schedule]
    keys = {key for section in sections for key in section.model_fields}
    agents = [make_agent(kind, CLOUD_SPEC, **STATEFUL[kind]) for kind in KINDS]
    metrics = {name.split("/")[1] for agent in agents for seed in range(3) for name in iterate(agent, seed)}
    assert (keys | metrics) - documented == set()
