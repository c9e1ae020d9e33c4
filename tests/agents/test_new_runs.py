"""Starting a new run from another's checkpoint: what is kept is said, and can be chosen."""

import logging

import pytest
import torch

from pyrl.compat.checkpoint import ReferenceCheckpoint
from pyrl.engine.checkpoint import Checkpoint, RunProgress
from pyrl.engine.restore import Start, restore_algorithm
from tests.agents.helpers import (
    STATE_SPEC,
    FixedSampler,
    agent_cfg,
    assert_same,
    build_agent,
    iterate,
    make_agent,
    random_transitions,
    through_a_file,
)


@pytest.fixture(autouse=True)
def every_line(caplog):
    caplog.set_level(logging.INFO, "pyrl")


def started_from(earlier, cfg):
    agent = build_agent(cfg, seed=1)
    checkpoint = Checkpoint({}, earlier.spec, through_a_file(earlier.state_dict()), RunProgress(seed=0), [])
    restore_algorithm(agent, Start(RunProgress(seed=1), checkpoint))
    return agent


def clone_for(kind, **options):
    """A BC agent whose demonstrations hold one number that never varies."""
    demos = random_transitions(STATE_SPEC, 16)
    demos.obs["state"][:, 1] = 0.5
    agent = make_agent("BC", actor_cfg=agent_cfg(kind)["actor_cfg"], **options)
    iterate(agent, 0, FixedSampler(demos))
    return agent


@pytest.mark.parametrize("choice", [None, True, False])
@pytest.mark.parametrize("kind", ["PPO", "BC", "SAC", "GAIL"])
def test_whether_a_checkpoints_statistics_move_is_said_and_can_be_chosen(kind, choice, caplog):
    cfg = agent_cfg(kind, obs_norm=True, freeze_normalizer=choice)
    agent = started_from(clone_for(kind, obs_norm=True), cfg)
    iterate(agent, 1)
    frozen = kind in ("PPO", "BC") if choice is None else choice
    assert (agent.policy.normalizer.stats.count == 16) == frozen
    assert f"agent_cfg.freeze_normalizer={not frozen}" in caplog.text
    assert ("saturate if they move: state[1]." in caplog.text) == frozen


@pytest.mark.parametrize("kind", ["PPO", "SAC"])
def test_a_clone_of_raw_observations_starts_an_agent_with_obs_norm(kind, caplog):
    clone, cfg = clone_for(kind), agent_cfg(kind, obs_norm=True)
    agent, obs = started_from(clone, cfg), {"state": torch.randn(5, 3)}
    assert_same(agent.policy(obs), clone.policy(obs))
    assert "trained without agent_cfg.obs_norm" in caplog.text
    resumed = build_agent(cfg)
    resumed.load_state_dict(agent.state_dict())
    iterate(resumed, 1)
    assert_same(resumed.policy.normalize(obs), obs)


@pytest.mark.parametrize(
    ("kind", "changes", "key"),
    [
        ("PPO", {}, "actor_cfg.head_cfg.init_log_std"),
        ("PPO", dict(critic_warmup_epoch=1), "critic_warmup_epoch"),
        ("PPO", dict(clone_cfg=dict(steps=5)), "clone_cfg"),
        ("SAC", dict(alpha=1.0), "alpha"),
    ],
)
def test_a_key_that_the_checkpoint_overrides_is_named(kind, changes, key, caplog):
    earlier, cfg = make_agent(kind), agent_cfg(kind, **changes)
    iterate(earlier, 0)
    if "init_log_std" in key:
        cfg["actor_cfg"]["head_cfg"]["init_log_std"] = 0
    started_from(earlier, cfg)
    assert [line.split(" has no effect")[0] for line in caplog.messages] == [f"agent_cfg.{key}"]


def test_a_clone_whose_spread_is_dropped_takes_the_configs_and_stays_a_clone(caplog):
    clone, cfg = clone_for("PPO"), agent_cfg("PPO", obs_norm=True, critic_warmup_epoch=1, num_epoch=0)
    cfg["actor_cfg"]["head_cfg"]["init_log_std"] = 0
    agent, obs = build_agent(cfg, seed=1), {"state": torch.randn(5, 3)}
    kept = {name: x for name, x in clone.policy.state_dict().items() if not name.endswith("log_std")}
    restore_algorithm(agent, Start(RunProgress(seed=0), ReferenceCheckpoint(kept, is_partial=True)))
    iterate(agent, 0)
    assert not agent.policy.actor.head.log_std.any() and "has no effect" not in caplog.text
    assert_same(agent.policy(obs), clone.policy(obs))
