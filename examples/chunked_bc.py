"""Behaviour cloning that reads a history of states and predicts a chunk of actions, as ACT does.

Run it with `pyrl run examples/chunked_bc_config.py`.
"""

import torch
from pydantic import Field
from torch import nn

import pyrl
from pyrl.registry import AGENTS
from pyrl.spaces import EnvSpec


class ChunkedPolicy(pyrl.Policy):
    """Predicts `action_steps` actions from the last `obs_steps` states, and takes them one by one."""

    def __init__(self, spec: EnvSpec, obs_steps: int, action_steps: int, width: int):
        super().__init__(spec)
        if list(spec.obs) != ["state"] or spec.num_choices is not None:
            raise pyrl.InputError("ChunkedPolicy needs a state and continuous actions. Set obs_mode='state'.")
        self.history_shape = (obs_steps, *spec.obs["state"].shape)
        self.chunk_shape = (action_steps, *spec.action.shape)
        self.mlp = nn.Sequential(
            nn.Flatten(),
            nn.Linear(obs_steps * self.history_shape[1], width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, action_steps * self.chunk_shape[1]),
            nn.Unflatten(1, self.chunk_shape),
        )
        # Buffers are checkpointed with the weights. These two scale the actions of the data set to [-1, 1].
        self.register_buffer("center", torch.zeros(spec.action.shape))
        self.register_buffer("radius", torch.ones(spec.action.shape))

    def scaled_chunk(self, history: torch.Tensor) -> torch.Tensor:
        return self.mlp(self.normalize({"state": history})["state"]).float()

    def initial_state(self, num_envs: int) -> dict:
        """pyrl keeps this for each env, and restores it whenever that env begins an episode."""
        return {
            "history": torch.zeros(num_envs, *self.history_shape),
            "chunk": torch.zeros(num_envs, *self.chunk_shape),
            "steps": torch.zeros(num_envs, dtype=torch.long),
        }

    def step(self, obs: dict, state: dict, deterministic: bool):
        # Each env is at its own step, so choices are made with torch.where, and not with `if`.
        newest, steps = obs["state"][:, None].float(), state["steps"][:, None, None]
        # As in the samples, an episode's first state stands in for those before it.
        history = torch.where(steps == 0, newest, torch.cat([state["history"][:, 1:], newest], dim=1))
        predicted = self.center + self.radius * self.scaled_chunk(history)
        chunk = torch.where(steps % self.chunk_shape[0] == 0, predicted, state["chunk"])
        return chunk[:, 0], {"history": history, "chunk": chunk.roll(-1, dims=1), "steps": state["steps"] + 1}


@AGENTS.register_module()
class HistoryBC(pyrl.Algorithm):
    class Config(pyrl.Algorithm.Config):
        obs_steps: int = Field(2, ge=2)
        action_steps: int = Field(4, ge=2)
        width: int = Field(256, ge=1)
        optim_cfg: dict = dict(type="AdamW", lr=1e-3)

    runner = "offline"
    console_metrics = {"chunked_bc/loss": "loss"}

    @classmethod
    def build_policy(cls, cfg: Config, spec: EnvSpec) -> ChunkedPolicy:
        return ChunkedPolicy(spec, cfg.obs_steps, cfg.action_steps, cfg.width)

    @classmethod
    def demo_request(cls, cfg: Config) -> pyrl.SampleSpec:
        return pyrl.SampleSpec(obs_steps=cfg.obs_steps, action_steps=cfg.action_steps)

    def __init__(self, cfg: Config, context: pyrl.Context):
        super().__init__(cfg, context)
        self.optimizer = self.add_optimizer("policy", self.policy, cfg.optim_cfg)

    def update(self, data: None, demos: pyrl.Sampler, progress: float) -> dict:
        if self.updates == 0:
            actions = demos.statistics()["actions"]
            self.policy.center.copy_((actions.max + actions.min) / 2)
            self.policy.radius.copy_(((actions.max - actions.min) / 2).clamp(min=1e-3))
        return self.optimize(self.optimizer, self.loss, demos.sample(self.cfg.batch_size))

    def loss(self, batch: pyrl.Batch):
        # The states are (N, obs_steps, size), and the actions (N, action_steps, size).
        target = (batch.actions - self.policy.center) / self.policy.radius
        errors = (self.policy.scaled_chunk(batch.obs["state"]) - target).abs().mean(dim=2)
        # The mask leaves out the padding after an episode's end.
        loss = (errors * batch.action_mask).mean()
        return loss, {"chunked_bc/loss": loss}
