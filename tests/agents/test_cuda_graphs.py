"""Queued and graphed steps compute what the plain ones do. Without a GPU, they are only queued."""

import logging
import math
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from pyrl import cuda_graphs
from pyrl.agents.common.gradients import GradientStep
from pyrl.agents.common.optimizers import Optimizer
from pyrl.cuda_graphs import Graphed
from pyrl.distributed import Group
from pyrl.errors import RunError
from tests.agents.helpers import (
    CLOUD_SPEC,
    STATE_SPEC,
    FixedSampler,
    agent_cfg,
    as_numbers,
    assert_same,
    build_agent,
    iterate,
    make_agent,
    queue_steps,
    random_transitions,
    through_a_file,
    weights,
)

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
COMMON = dict(obs_norm=True, lr_schedule=dict(type="cosine"), micro_batch_size=5)
AGENTS = {
    "PPO": dict(clone_cfg=dict(steps=4, batch_size=8), critic_warmup_epoch=2, dapg_damping=0.5),
    "PPO with a KL stop": dict(max_kl=0.002, num_epoch=4, rms_grad_clip=1.0),
    "BC": dict(max_grad_norm=0.1),
    "SAC": dict(target_update_interval=2, demo_ratio=0.5, imitation_coeff=1.0),
    "GAIL": {},
}


def fast(name, device, **options):
    return queue_steps(
        make_agent(name.split()[0], CLOUD_SPEC, device=device, **COMMON, **AGENTS[name], **options)
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", AGENTS)
def test_the_fast_path_learns_what_the_plain_one_does(name, device, monkeypatch, caplog):
    agent = fast(name, device)
    monkeypatch.setenv("PYRL_CUDA_GRAPHS", "0")
    plain = fast(name, device)
    for step in plain.gradient_steps:
        step.is_queued = False
    epochs = []
    for seed in range(9):
        found, wanted = (as_numbers(iterate(each, seed)) for each in (agent, plain))
        assert found == pytest.approx(wanted, rel=2e-3, abs=1e-4)
        epochs.append(found.get("ppo/num_actor_epoch"))
    assert_same(weights(agent), weights(plain), 2e-4)
    assert "KL" not in name or min(epochs) < 4
    if device == "cuda":
        assert "without" not in caplog.text
        assert any(all(graphed.graphs for graphed in step.graphs) for step in agent.gradient_steps)
        assert not name.startswith("PPO") or agent.acting.graphs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_a_resume_is_exact_whether_its_steps_are_eager_or_replayed(name, device):
    alone, reloaded, resumed = (fast(name, device) for _ in range(3))
    for seed in range(9):
        for agent in (alone, reloaded, resumed):
            iterate(agent, seed)
        if seed % 4 == 3:
            state, resumed = through_a_file(alone.state_dict()), fast(name, device, seed=seed)
            resumed.load_state_dict(state)
            reloaded.load_state_dict(state)
    assert_same(weights(resumed), weights(alone))
    assert_same(weights(reloaded), weights(alone))


@pytest.mark.parametrize("device", DEVICES)
def test_a_queued_step_that_is_not_finite_is_dropped_with_those_behind_it(device):
    agent, good = queue_steps(make_agent("BC", device=device)), random_transitions(STATE_SPEC, 8)
    for seed in range(4):
        iterate(agent, seed)
    bad, before = random_transitions(STATE_SPEC, 1), through_a_file(agent.state_dict())
    bad.actions[0, 0] = math.nan
    for batch in (bad, good):
        agent.run_update(None, FixedSampler(batch, device=device))
    with pytest.raises(RunError, match="bc/mse_loss is not finite"):
        agent.check_updates()
    after = agent.state_dict()
    assert_same(after["policy"], before["policy"])
    assert_same(after["optimizers"]["actor"]["moments"], before["optimizers"]["actor"]["moments"])


@pytest.mark.parametrize("name", AGENTS)
def test_calls_repeat_their_signature_so_that_a_gpu_captures_each_graph_once(name, monkeypatch):
    calls = []

    def counted(graphed, *arguments, call=Graphed.__call__):
        calls[-1].add((graphed, cuda_graphs._signature(arguments, [])))
        return call(graphed, *arguments)

    monkeypatch.setattr(Graphed, "__call__", counted)
    agent = fast(name, "cpu")
    for seed in range(8):
        calls.append(set())
        iterate(agent, seed)
    assert calls[-1] and calls[-1] == calls[-2] == calls[-3]


@pytest.mark.parametrize("queued", [False, True])
def test_only_a_name_that_begins_with_max_is_a_maximum_and_many_terms_fit(queued):
    holder = nn.ParameterDict({"x": nn.Parameter(torch.zeros(()))})
    optimizer = Optimizer(holder, dict(type="Adam"), "optim_cfg")
    step = GradientStep({"all": optimizer.named}, [optimizer], Group())
    step.is_queued = queued

    def loss(value, count=40):
        value = holder["x"] + value
        return value, {"my/softmax_loss": value, "my/max_q": -value} | {
            f"my/{n}": value for n in range(count)
        }

    report = as_numbers(step.take(loss, [((1.0,), 0.5), ((3.0,), 0.5)]))
    assert (report["my/softmax_loss"], report["my/max_q"], report["my/39"]) == (2, -1, 2)
    with pytest.raises(RunError, match="reports 102 values"):
        step.take(loss, [((1.0, 100), 1)])


@pytest.mark.gpu
def test_batch_norm_counts_each_batch_once_and_sgd_still_steps(monkeypatch):
    cfg = agent_cfg("BC")
    cfg["actor_cfg"]["nn_cfg"]["norm_cfg"] = dict(type="BN1d")
    cfg["actor_cfg"]["optim_cfg"] = dict(type="SGD", lr=0.1)
    agent = build_agent(cfg, device="cuda")
    monkeypatch.setenv("PYRL_CUDA_GRAPHS", "0")
    plain = build_agent(cfg, device="cuda")
    for seed in range(6):
        iterate(agent, seed), iterate(plain, seed)
    assert agent.gradient_steps[0].graphs[0].graphs
    assert_same(weights(agent), weights(plain), 1e-5)


def drifts(x, calls):
    return x * (1 if len(calls) < 6 else 2)


def breaks_in_a_capture(x, calls):
    return x + torch.rand_like(x).sum().item() * 0 if torch.cuda.is_current_stream_capturing() else x + 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, calls: x * x.sum().item(), "waits for the GPU"),
        (lambda x, calls: x * np.random.default_rng().normal(), "other results"),
        (drifts, "other results"),
        (breaks_in_a_capture, "cannot be captured"),
    ],
)
def test_what_a_graph_cannot_repeat_runs_eagerly_after_one_line(function, cause, caplog, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_CALLS_BETWEEN_CHECKS", 8)
    calls, x = [], torch.ones(3, device="cuda")
    graphed = Graphed(lambda x: function(x, calls), "It", x.device)
    with caplog.at_level(logging.INFO, "pyrl"):
        for _ in range(12):
            calls.append(graphed(x))
    assert len(caplog.records) == 1 and cause in caplog.text and not graphed.graphs
    assert torch.rand(2, device="cuda").isfinite().all(), "random numbers can still be sampled"
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_an_argument_that_cannot_be_compared_runs_eagerly_after_one_line(caplog):
    graphed = Graphed(np.sum, "The loss", torch.device("cpu"))
    graphed.is_on = True
    assert [graphed(np.ones(size)) for size in (2, 3)] == [2, 3]
    assert caplog.text.count("runs without a CUDA graph") == 1 and "ndarray" in caplog.text


def test_a_new_closure_at_each_call_is_reported_and_not_kept_alive(caplog):
    graphed, held = Graphed(lambda loss: loss(), "It", torch.device("cpu")), weakref.WeakSet()
    graphed.is_on = True
    for number in range(200):
        held.add(closure := lambda number=number: number)
        assert graphed(closure) == number
    assert len(held) == 1 and len(caplog.records) == 1 and "new lambda" in caplog.text


@pytest.mark.gpu
def test_a_graph_samples_the_numbers_that_the_seed_gives():
    x = torch.zeros(5, device="cuda")
    graphed = Graphed(torch.randn_like, "It", x.device)
    torch.manual_seed(3)
    found = [graphed(x) for _ in range(6)]
    torch.manual_seed(3)
    assert graphed.graphs and torch.equal(
        torch.stack(found), torch.stack([torch.randn_like(x) for _ in range(6)])
    )
