import copy

import pytest
import torch
from torch import nn

from pyrl.agents.common.gradients import GradientStep
from pyrl.agents.common.optimizers import Optimizer
from pyrl.distributed import Group
from pyrl.errors import InputError
from tests.agents.helpers import assert_same, through_a_file


def small_network(device="cpu"):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(3, 1))
    return layers.to(device, memory_format=torch.channels_last)


def descend(network, optimizer, steps):
    inputs = torch.linspace(-1, 1, 32, device=network[0].weight.device).view(4, 2, 2, 2)
    for _ in range(steps):
        network.zero_grad()
        network(inputs).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "cfg",
    [
        dict(type="Adam"),
        dict(type="Adam", lr=0.01, betas=(0.5, 0.9), eps=1e-3, weight_decay=0.1),
        dict(type="AdamW", lr=0.01),
        dict(type="Adam", lr=0.01, amsgrad=True),
        dict(type="SGD", lr=0.01, momentum=0.9),
        dict(type="RMSprop", lr=0.01),
        dict(type="NAdam", lr=0.01),
    ],
    ids=str,
)
def test_equals_torch_across_a_save(cfg, device):
    ours, theirs = small_network(device), small_network(device)
    options = {key: value for key, value in cfg.items() if key != "type"}
    descend(theirs, getattr(torch.optim, cfg["type"])(theirs.parameters(), **options), 10)
    first, second = Optimizer(ours, cfg, "optim_cfg"), Optimizer(ours, cfg, "optim_cfg")
    descend(ours, first, 5)
    second.load_state_dict(through_a_file(first.state_dict()))
    descend(ours, second, 5)
    assert_same(ours.state_dict(), theirs.state_dict(), 1e-6)


def test_param_cfg_excludes_tensors_and_sets_their_options():
    network = small_network()
    before = copy.deepcopy(network.state_dict())
    rules = {"0.bias": None, "2": dict(lr=0.1)}
    descend(network, Optimizer(network, dict(type="Adam", lr=0.001, param_cfg=rules), "optim_cfg"), 1)
    moved = {name: float((x - before[name]).abs().max()) for name, x in network.state_dict().items()}
    assert moved == pytest.approx({"0.weight": 0.001, "0.bias": 0, "2.weight": 0.1, "2.bias": 0.1}, rel=1e-3)


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        (None, "optim_cfg is missing"),
        (dict(type="Adamm"), "Did you mean 'Adam'"),
        (dict(type="LBFGS"), "optim_cfg.type"),
        (dict(type="Adam", lrr=1), "Did you mean 'lr'"),
        (dict(type="Adam", lr=-1), "optim_cfg.lr is -1"),
        (dict(type="Adam", lr="fast"), "optim_cfg.lr"),
        (dict(type="Adam", lr=float("nan")), "optim_cfg.lr"),
        (dict(type="Adam", betas=(0.9, 1.5)), "betas"),
        (dict(type="SGD", momentum=-1), "not accepted by SGD"),
        (dict(type="Adam", param_cfg={"(": None}), "not a regular expression"),
        (dict(type="Adam", param_cfg={"0": dict(rate=1)}), "param_cfg.0.rate"),
        (dict(type="Adam", param_cfg={".*": None}), "nothing to train"),
    ],
)
def test_bad_settings_are_refused(cfg, message):
    with pytest.raises(InputError, match=message):
        Optimizer(small_network(), cfg, "optim_cfg")


def test_a_pattern_that_matches_nothing_is_reported(caplog):
    Optimizer(small_network(), dict(type="Adam", param_cfg={"visual": None}), "optim_cfg")
    assert "'visual' matches no tensor" in caplog.text


@pytest.mark.parametrize("average", [torch.zeros(2), torch.full((3,), torch.nan)])
def test_a_damaged_state_is_refused(average):
    optimizer = Optimizer(small_network(), dict(type="Adam"), "optim_cfg")
    with pytest.raises(InputError, match="exp_avg of 0.bias"):
        optimizer.load_named_state({"0.bias": dict(step=1, exp_avg=average, exp_avg_sq=torch.ones(3))})


def test_rms_clipping_cuts_a_spike_in_one_element_and_leaves_the_other():
    holder = nn.ParameterDict({"x": nn.Parameter(torch.zeros(2))})
    optimizer = Optimizer(holder, dict(type="SGD", lr=0.0), "optim_cfg")
    step = GradientStep({"all": optimizer.named}, [optimizer], Group(), max_norm=0.1, rms_clip=2)
    for gradient in [[1.0, 1.0]] * 600 + [[10.0, 1.5]]:
        step.begin()
        loss = holder["x"] @ torch.tensor(gradient)
        step.accumulate(loss, {"loss": loss}, 1)
        step.reduce()
        step.apply()
    assert holder["x"].grad.tolist() == pytest.approx([2 * (0.99 + 0.01 * 100) ** 0.5, 1.5], rel=2e-3)
