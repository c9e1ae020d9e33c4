"""Builds an algorithm as a run does, without the run."""

import torch

from pyrl.agents.base import Algorithm, Context
from pyrl.agents.build import build_algorithm, find_algorithm, parse_agent_cfg
from pyrl.config.schema import Cfg
from pyrl.spaces import EnvSpec


def algorithm_of(agent_cfg: Cfg, spec: EnvSpec, device: torch.device) -> Algorithm:
    kind = find_algorithm(agent_cfg)
    return build_algorithm(kind, parse_agent_cfg(kind, agent_cfg, spec)[0], Context(spec, device))
