"""Configs of each kind of agent, and what a change to one of them does."""

import copy

import torch

from pyrl.agents.base import AgentContext
from pyrl.config.load import load_config
from pyrl.engine.recipe import check_for_training, read_recipe
from tests.agents.helpers import STATE_SPEC, agent_cfg


def config_of(kind, spec=STATE_SPEC, **options):
    """A whole config on the toy env. Its networks fit `spec`, so it is for checking, not for running."""
    cfg = dict(agent_cfg=agent_cfg(kind, spec, **options), env_cfg=dict(type="gym", env_name="Reach-v9"))
    if kind != "BC":
        cfg |= dict(rollout_cfg=dict(type="Rollout"), replay_cfg=dict(type="ReplayMemory", capacity=40))
        cfg["train_cfg"] = dict(n_steps=40)
    return copy.deepcopy(cfg)


def checked_agent(cfg, changes=(), spec=STATE_SPEC):
    """The agent of a config, after the checks that a run makes."""
    recipe = read_recipe(load_config(cfg, changes))
    check_for_training(recipe)
    torch.manual_seed(0)
    return recipe.build_agent(AgentContext(spec), recipe.batch_size)
