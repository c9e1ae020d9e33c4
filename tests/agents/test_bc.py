import pytest
import torch

from pyrl.errors import InputError
from tests.agents.helpers import (
    ADAM,
    STATE_SPEC,
    FixedSampler,
    agent_cfg,
    build_agent,
    make_agent,
    random_transitions,
    through_a_file,
)

DEMOS = random_transitions(STATE_SPEC, 64)


@pytest.mark.parametrize("loss_type", ["mse_loss", "l1_loss", "smooth_l1_loss", "nll"])
def test_each_loss_has_its_formula_and_fits_the_demonstrations(loss_type):
    agent = make_agent("BC", batch_size=64, loss_type=loss_type, max_grad_norm=1.0)
    with torch.no_grad():
        distribution = agent.policy.actor.distribution(DEMOS.obs)
    error = distribution.mean - DEMOS.actions
    name, wanted = {
        "mse_loss": ("bc/mse_loss", error.square()),
        "l1_loss": ("bc/l1_loss", error.abs()),
        "smooth_l1_loss": (
            "bc/smooth_l1_loss",
            torch.where(error.abs() < 1, error**2 / 2, error.abs() - 0.5),
        ),
        "nll": (
            "bc/nll_loss",
            -torch.distributions.Normal(distribution.mean, distribution.std).log_prob(DEMOS.actions),
        ),
    }[loss_type]
    history = [agent.run_update(None, FixedSampler(DEMOS, shuffled=False)) for _ in range(150)]
    assert history[0][name] == pytest.approx(wanted.mean().item(), rel=1e-5)
    assert history[0]["bc/abs_err"] == pytest.approx(error.abs().mean().item(), rel=1e-5)
    assert history[-1]["bc/abs_err"] < 0.05


def test_max_grad_norm_clips():
    agent = make_agent("BC", max_grad_norm=0.01)
    assert agent.run_update(None, FixedSampler(DEMOS))["bc/grad_norm"] > 0.1
    gradients = [entry.grad.flatten() for entry in agent.policy.parameters() if entry.grad is not None]
    assert torch.cat(gradients).norm() == pytest.approx(0.01, rel=1e-4)


def test_a_torch_scheduler_steps_before_each_update_and_continues_after_a_resume():
    cfg = agent_cfg("BC")
    cfg["actor_cfg"]["lr_scheduler_cfg"] = dict(type="StepLR", step_size=2, gamma=0.5)
    first, second, demos = build_agent(cfg), build_agent(cfg), FixedSampler(DEMOS)
    rates = [first.run_update(None, demos)["bc/lr"] for _ in range(3)]
    second.load_state_dict(through_a_file(first.state_dict()))
    rates += [second.run_update(None, demos)["bc/lr"] for _ in range(2)]
    assert rates == pytest.approx([ADAM["lr"] * factor for factor in (1, 0.5, 0.5, 0.25, 0.25)])
    with pytest.raises(InputError, match="Keep one"):
        build_agent(cfg | dict(lr_schedule=dict(type="cosine")))


def test_bad_options_are_refused():
    with pytest.raises(InputError, match="agent_cfg.loss is not a known key. Did you mean 'loss_type'"):
        make_agent("BC", loss="nll")
    cfg = agent_cfg("BC", loss_type="nll")
    cfg["actor_cfg"]["head_cfg"] = dict(type="TanhHead")
    with pytest.raises(InputError, match="deterministic"):
        build_agent(cfg)
    with pytest.raises(InputError, match="agent_cfg.clone_cfg pretrains"):
        make_agent("BC", clone_cfg=dict(steps=1))


def test_it_asks_the_launcher_for_demonstrations():
    assert make_agent("BC").needs_demos


def test_tensors_that_nothing_trains_are_reported(caplog):
    cfg = agent_cfg("BC")
    cfg["actor_cfg"]["optim_cfg"] = ADAM | dict(param_cfg={".*linear0": None})
    build_agent(cfg)
    assert "No optimizer trains actor.backbone.mlp.linear0.weight (2 in all)" in caplog.text
