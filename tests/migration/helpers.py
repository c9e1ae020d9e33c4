"""Configs of each kind of agent, and what a change to one of them does."""

import copy

import torch

from pyrl.agents.base import Context
from pyrl.agents.build import build_algorithm
from pyrl.engine.checkpoint import RunProgress
from pyrl.engine.config import check_for_training
from pyrl.engine.job import Job
from pyrl.engine.plan import RankPlan, make_plan
from pyrl.engine.restore import Start
from pyrl.launch.idle_keys import report_idle_keys
from tests.agents.helpers import STATE_SPEC, agent_cfg
from tests.runs import parsed


def config_of(kind, spec=STATE_SPEC, **options):
    """A whole config on the toy env. Its networks fit `spec`, so it is for checking, not for running."""
    cfg = dict(agent_cfg=agent_cfg(kind, spec, **options), env_cfg=dict(type="gym", env_name="Reach-v9"))
    if kind != "BC":
        cfg |= dict(rollout_cfg=dict(type="Rollout"), replay_cfg=dict(type="ReplayMemory", capacity=40))
        cfg["train_cfg"] = dict(n_steps=40)
    return copy.deepcopy(cfg)


def checked_agent(cfg, changes=(), spec=STATE_SPEC):
    """The agent of a config, after the checks that a run makes."""
    config = parsed(cfg, changes, spec)
    check_for_training(config)
    torch.manual_seed(0)
    return build_algorithm(config.algorithm, config.agent, Context(spec, has_demos=config.demos is not None))


def report_settings(cfg, changes=(), spec=STATE_SPEC, device="cpu"):
    """Log what a run would say of its settings."""
    config = parsed(cfg, changes, spec)
    check_for_training(config)
    job = Job(config, spec, make_plan(config, [RankPlan(device)]), None, Start(RunProgress(0)))
    report_idle_keys(job, job.build_algorithm(Context(spec, has_demos=config.demos is not None)))
