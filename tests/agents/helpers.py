"""Small agents, made-up data and the golden files in pyrl's forms."""

import copy
import io
import json

import torch

from pyrl.agents.base import Context
from pyrl.agents.build import build_algorithm, find_algorithm, parse_agent_cfg
from pyrl.compat.checkpoint import ReferenceCheckpoint, load_reference_algorithm
from pyrl.data.batch import Batch, Rollout
from pyrl.distributed import Group
from pyrl.spaces import ArraySpec, EnvSpec

BOUNDS = ((-1.0, -1.0), (1.0, 1.0))
STATE_SPEC = EnvSpec({"state": ArraySpec((3,), "float32")}, *BOUNDS)
CLOUD_SPEC = EnvSpec(
    {"xyz": ArraySpec((12, 3), "float32"), "rgb": ArraySpec((12, 3), "uint8"), **STATE_SPEC.obs}, *BOUNDS
)
ADAM = dict(type="Adam", lr=3e-3)


def mlp(*widths, **options):
    return dict(type="LinearMLP", mlp_spec=list(widths), **{"norm_cfg": None, **options})


def network(spec, outputs, extra_inputs=0, encoder=True):
    if "xyz" not in spec.obs:
        return mlp(3 + extra_inputs, 16, outputs)
    pointnet = dict(type="PointNet", feat_dim=6, mlp_spec=[8, 8], feature_transform=[])
    return dict(
        type="Visuomotor",
        visual_nn_cfg=pointnet if encoder else None,
        mlp_cfg=mlp(11 + extra_inputs, 16, outputs),
    )


def agent_cfg(kind, spec=STATE_SPEC, **options):
    """A small agent of that kind. On clouds, its actor and critic share an encoder."""
    off_policy, visual = kind in ("SAC", "GAIL"), "xyz" in spec.obs
    head = dict(type="TanhGaussianHead") if off_policy else dict(type="GaussianHead", predict_std=False)
    actor = dict(type="ContinuousActor", nn_cfg=network(spec, 4 if off_policy else 2), head_cfg=head)
    cfg = dict(type=kind, batch_size=8, actor_cfg=actor | dict(optim_cfg=ADAM))
    if kind != "BC":
        critic = dict(type="ContinuousCritic", optim_cfg=ADAM, num_heads=1 + off_policy)
        cfg["critic_cfg"] = critic | dict(nn_cfg=network(spec, 1, 2 * off_policy, encoder=False))
        cfg["shared_backbone"] = visual
    if kind == "PPO":
        cfg["num_epoch"] = 2
    if kind == "GAIL":
        cfg["discriminator_cfg"] = dict(type="ContinuousCritic", optim_cfg=ADAM, nn_cfg=network(spec, 1, 2))
        cfg |= dict(discriminator_batch_size=8, discriminator_update_freq=1, discriminator_update_n=2)
    return copy.deepcopy(cfg | options)


def build_agent(cfg, spec=STATE_SPEC, group=None, device="cpu", seed=0):
    algorithm = find_algorithm(cfg)
    parsed, _ = parse_agent_cfg(algorithm, cfg, spec)
    torch.manual_seed(seed)
    return build_algorithm(algorithm, parsed, Context(spec, torch.device(device), group or Group()))


def make_agent(kind, spec=STATE_SPEC, group=None, device="cpu", seed=0, **options):
    return build_agent(agent_cfg(kind, spec, **options), spec, group, device, seed)


def random_obs(spec, count, generator):
    return {
        key: torch.randint(256, (count, *entry.shape), generator=generator, dtype=torch.uint8)
        if entry.dtype == "uint8"
        else torch.randn(count, *entry.shape, generator=generator)
        for key, entry in spec.obs.items()
    }


def random_transitions(spec, count, seed=0):
    """Transitions whose action is a simple function of the state."""
    generator = torch.Generator().manual_seed(seed)
    obs, next_obs = random_obs(spec, count, generator), random_obs(spec, count, generator)
    if spec.num_choices:
        actions = (obs["state"][:, 0] > 0).long()
    else:
        actions = 0.5 * obs["state"][:, :1].tanh().expand(-1, len(spec.action_low)).contiguous()
    rewards = torch.randn(count, generator=generator)
    return Batch(obs, actions, rewards, next_obs, torch.rand(count, generator=generator) < 0.2)


def pick(batch, indices, device="cpu"):
    def select(value):
        if isinstance(value, dict):
            return {key: select(entry) for key, entry in value.items()}
        return None if value is None else value[indices].to(device)

    return Batch(*map(select, vars(batch).values()))


class FixedSampler:
    """A sampler over fixed samples: at random, or always the first ones."""

    def __init__(self, batch, shuffled=True, device="cpu"):
        self.batch, self.shuffled, self.device = batch, shuffled, device
        self.requests = []

    def __len__(self):
        return len(self.batch.actions)

    def sample(self, count):
        self.requests.append(count)
        indices = torch.randint(len(self), (count,)) if self.shuffled else torch.arange(count) % len(self)
        return pick(self.batch, indices, self.device)


def as_rollout(batch, cuts, extras=None):
    """Consecutive steps of one env, with every next observation stored apart."""
    count = len(cuts)
    obs = {key: torch.cat([value, batch.next_obs[key]]) for key, value in batch.obs.items()}
    next_rows = torch.arange(count, 2 * count, device=cuts.device)
    return Rollout(obs, 1, next_rows, batch.actions, batch.rewards, batch.dones, cuts, extras or {})


def collect(agent, count=24, seed=0, reward=None):
    """A rollout of the agent's own actions on random observations, in episodes of four steps."""
    batch = pick(random_transitions(agent.spec, count, seed), slice(None), agent.device)
    actions, _, extras = agent.collect_actions(batch.obs, {})
    rewards = batch.rewards if reward is None else reward(batch.obs, actions)
    cuts = (torch.arange(count, device=agent.device) % 4 == 3) | batch.dones
    return as_rollout(Batch(batch.obs, actions, rewards, batch.next_obs, batch.dones), cuts, extras)


def weights(agent):
    state = agent.state_dict()
    sections = {"policy": state["policy"], **state["networks"]}
    return {f"{part}.{name}": x.clone() for part, tensors in sections.items() for name, x in tensors.items()}


def assert_same(first, second, tolerance=0.0):
    torch.testing.assert_close(first, second, atol=tolerance, rtol=tolerance)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def golden_agent(golden, name, load=True, **options):
    described = json.loads((golden / f"{name}.json").read_text())
    shapes = (
        described["obs_shape"]
        if isinstance(described["obs_shape"], dict)
        else {"state": described["obs_shape"]}
    )
    obs = {
        key: ArraySpec(
            tuple(shape) if isinstance(shape, list) else (shape,), "uint8" if key == "rgb" else "float32"
        )
        for key, shape in shapes.items()
    }
    spec = EnvSpec(obs, tuple(described["action_low"]), tuple(described["action_high"]))
    agent = build_agent(described["agent_cfg"] | options, spec)
    if load:
        state = torch.load(golden / f"{name}.ckpt", weights_only=True)["state_dict"]
        load_reference_algorithm(agent, ReferenceCheckpoint(state))
    return agent


def section(arrays, prefix):
    return {k.removeprefix(prefix): torch.from_numpy(arrays[k]) for k in arrays if k.startswith(prefix)}


def queue_steps(agent):
    """Have a CPU agent decide on its steps in tensors, as one on a GPU does."""
    for step in agent.gradient_steps:
        step.is_queued = True
    return agent


def as_numbers(metrics):
    return {name: float(value) for name, value in metrics.items()}


def iterate(agent, seed, demos=None):
    """One iteration as the engine runs it, on made-up data."""
    metrics = _update(agent, seed, demos)
    agent.check_updates()
    return metrics


def _update(agent, seed, demos):
    torch.manual_seed(seed)
    demos = demos or FixedSampler(random_transitions(agent.spec, 16, seed=1000), device=agent.device)
    if agent.is_pretraining:
        return agent.cloning.step(demos)
    progress = seed % 10 / 10
    if agent.runner == "offline":
        return agent.run_update(None, demos, progress)
    if agent.runner == "on_policy":
        return agent.run_update(collect(agent, 24, seed), demos, progress)
    fresh = random_transitions(agent.spec, 16, seed)
    agent.observe(Rollout.from_transitions(fresh), 1)
    return agent.run_update(FixedSampler(fresh, device=agent.device), demos, progress)
