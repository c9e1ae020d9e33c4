"""Networks are in training mode while they are trained, and what is frozen does not change."""

import pytest
import torch
from torch import nn

from pyrl.registry import NETWORKS
from tests.agents.helpers import ADAM, CLOUD_SPEC, agent_cfg, assert_same, build_agent, iterate, mlp, weights

KINDS = ["PPO", "BC", "SAC", "GAIL"]


@NETWORKS.register_module(force=True)
class Modal(nn.Module):
    """Layers that depend on the mode, and a pretrained BatchNorm that `train` keeps switched off."""

    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        self.pretrained, self.norm = nn.BatchNorm1d(inputs), nn.BatchNorm1d(inputs)
        self.gru = nn.GRU(inputs, 8)
        self.last = nn.utils.parametrizations.spectral_norm(nn.Linear(8, outputs))
        self.modes = []

    def train(self, mode=True):
        super().train(mode)
        self.pretrained.eval()
        return self

    def forward(self, obs):
        self.modes.append((torch.is_grad_enabled(), {self.gru.training, self.last.training}))
        return self.last(self.gru(self.norm(self.pretrained(obs["state"]))[None])[0][0])


def modal(inputs, outputs):
    return dict(type="Modal", inputs=inputs, outputs=outputs)


@pytest.mark.parametrize("kind", KINDS)
def test_a_users_network_is_switched_by_its_own_train_method(kind):
    cfg = agent_cfg(kind)
    cfg["actor_cfg"]["nn_cfg"] = modal(3, 2 if kind in ("PPO", "BC") else 4)
    agent = build_agent(cfg)
    network = agent.policy.actor.backbone
    iterate(agent, 0)
    assert {True} == set.union(*(modes for learning, modes in network.modes if learning))
    assert network.norm.num_batches_tracked > 0 and network.pretrained.num_batches_tracked == 0
    assert not any(module.training for module in agent.policy.modules())


def test_batch_norm_learns_only_in_the_gradient_steps_of_its_own_network():
    cfg = agent_cfg("GAIL")
    cfg["critic_cfg"]["nn_cfg"] = cfg["discriminator_cfg"]["nn_cfg"] = modal(5, 1)
    agent = build_agent(cfg)
    before = agent.discriminator.values[0].backbone.last.parametrizations.weight[0]._v.clone()
    iterate(agent, 0)
    target, discriminator = (net.values[0].backbone for net in (agent.target_critic, agent.discriminator))
    assert target.norm.num_batches_tracked == 0
    assert discriminator.norm.num_batches_tracked == cfg["discriminator_update_n"]
    assert not torch.equal(discriminator.last.parametrizations.weight[0]._v, before)


def test_the_critics_epochs_leave_the_actors_batch_norm_alone():
    cfg = agent_cfg("PPO", critic_warmup_epoch=3)
    cfg["actor_cfg"]["nn_cfg"] = mlp(3, 16, 2, norm_cfg=dict(type="BN1d"))
    agent = build_agent(cfg)
    iterate(agent, 0)
    assert weights(agent)["policy.actor.backbone.mlp.norm0.num_batches_tracked"] == 2 * 3


def with_batch_norm(kind, **options):
    cfg = agent_cfg(kind, CLOUD_SPEC, **options)
    cfg["actor_cfg"]["nn_cfg"]["visual_nn_cfg"]["norm_cfg"] = dict(type="BN1d")
    return cfg


@pytest.mark.parametrize("way", ["freeze_visual_nn", "param_cfg"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_frozen_encoder_keeps_its_statistics(kind, way):
    cfg = with_batch_norm(kind, **(dict(num_epoch=1, batch_size=24) if kind == "PPO" else {}))
    if way == "freeze_visual_nn":
        cfg["actor_cfg"]["nn_cfg"][way] = True
    else:
        for section in cfg.keys() & {"actor_cfg", "critic_cfg"}:
            cfg[section]["optim_cfg"] = ADAM | dict(param_cfg={".*visual_nn": None})
    agent = build_agent(cfg, CLOUD_SPEC)
    before = {name: value.clone() for name, value in agent.policy.actor.encoder.state_dict().items()}
    metrics = iterate(agent, 0)
    assert_same(dict(agent.policy.actor.encoder.state_dict()), before)
    if kind == "PPO":
        assert metrics["ppo/max_p_ratio"] == pytest.approx(1, abs=1e-5)


def test_a_frozen_encoder_stays_in_evaluation_mode_whoever_calls_train():
    cfg = with_batch_norm("PPO")
    cfg["actor_cfg"]["nn_cfg"]["freeze_visual_nn"] = True
    agent = build_agent(cfg, CLOUD_SPEC)
    agent.policy.train(), agent.critic.train()
    assert agent.policy.actor.backbone.final_mlp.training
    assert not any(module.training for module in agent.policy.actor.encoder.modules())
