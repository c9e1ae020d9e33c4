"""Policies for driving a collector by hand."""

import torch


def no_state(num_envs):
    return {}


def stateless(act):
    """`act` maps observations to actions and extras."""

    def explore(obs, state):
        actions, extras = act(obs)
        return actions, state, extras

    return explore


def counters(num_envs):
    """Each env starts from a number of its own, so that a mix-up of envs shows."""
    return {"steps": torch.zeros(num_envs), "before": torch.arange(num_envs) + 100.0}


def counting(act):
    """Counts the steps of each episode. Its extras and its new state are views of the state it was given."""

    def explore(obs, state):
        actions, extras = act(obs)
        return actions, {"steps": state["steps"] + 1, "before": state["steps"]}, {**extras, **state}

    return explore


def assert_counted(rollout, steps):
    """`steps` is how far each sample's episode had come, by the env's own count."""
    first = torch.arange(len(rollout), device=steps.device) % rollout.num_envs + 100.0
    assert torch.equal(rollout.extras["steps"], steps)
    assert torch.equal(rollout.extras["before"], torch.where(steps == 0, first, steps - 1))
