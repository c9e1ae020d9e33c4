"""Names in the log each setting that is valid, but does nothing in this run.

Agents and networks name those of their keys that their other keys rule out. The rules here look across
sections, or need the env or the plan.
"""

import logging
from collections import defaultdict
from functools import partial
from typing import TYPE_CHECKING

from pyrl.agents.base import Agent
from pyrl.agents.gail import GAIL
from pyrl.agents.ppo import PPO
from pyrl.agents.sac import SAC
from pyrl.config.schema import Cfg, no_effect
from pyrl.data.buffer_config import BufferConfig
from pyrl.networks.actor_critic import ContinuousCritic
from pyrl.spaces import EnvSpec

if TYPE_CHECKING:
    from pyrl.engine.job import Job
    from pyrl.engine.recipe import Recipe

logger = logging.getLogger(__name__)


def report_idle_keys(recipe: "Recipe") -> None:
    """What the config alone shows of a training run."""
    for report in (_schedule, _buffers, _demos):
        report(recipe)


def _schedule(recipe: "Recipe") -> None:
    idle, regime, train = partial(no_effect, cfg=recipe.cfg), recipe.regime, recipe.train
    if regime != "off_policy":
        because = "only an off-policy agent fills a replay buffer"
        idle("train_cfg.use_policy_to_warm_up", "train_cfg.save_replay", because=because)
    elif train.warm_steps == 0:
        idle("train_cfg.use_policy_to_warm_up", because="warm_steps is 0")
    if (train.n_checkpoint or 0) <= 0:
        idle("train_cfg.keep_checkpoints", because="without n_checkpoint, no numbered ones pile up")
    if regime == "offline":
        because = "an offline agent collects no steps"
        idle(*["train_cfg.n_steps"] * bool(train.n_steps), "train_cfg.ep_stats_cfg", because=because)
        idle("rollout_cfg", because=f"{because}; only its limits apply, to evaluation")
        if train.n_log:
            idle("train_cfg.n_updates", because="n_log sets the length of an offline iteration")
        if recipe.scale.schedule == "per_gpu":
            idle("scale_cfg.schedule", because="all GPUs take each gradient step together")
        return
    if recipe.is_batched:
        idle("rollout_cfg.num_procs", "rollout_cfg.envs_per_proc", because="env_cfg.sim_backend is 'gpu'")
    else:
        idle("rollout_cfg.num_envs", because="env_cfg.sim_backend is not 'gpu'")
    if regime == "off_policy":
        idle("rollout_cfg.reset_each_iteration", because="an off-policy agent's episodes always carry over")
    elif not (recipe.log.tensorboard or recipe.log.wandb is not False):
        idle("train_cfg.n_log", because="log_cfg turns off TensorBoard and W&B")
    if recipe.rollout and not (recipe.rollout.with_info or train.curriculum):
        idle("train_cfg.ep_stats_cfg", because="rollout_cfg.with_info is False")


def _buffers(recipe: "Recipe") -> None:
    idle, regime, replay = partial(no_effect, cfg=recipe.cfg), recipe.regime, recipe.replay
    if regime == "offline" and recipe.demo_key != "replay_cfg":
        idle("replay_cfg", because="it names no demonstrations, and an offline agent collects no steps")
    if replay and regime == "on_policy" and (replay.sampling.with_replacement or replay.sampling.no_random):
        because = "as in ManiSkill2-Learn, an epoch is a permutation of the rollout"
        idle("replay_cfg.sampling_cfg", because=because)
    reads_files = replay and (replay.buffer_filenames or replay.record)
    for name in ["recent_traj_replay_cfg"] + ["replay_cfg"] * (not reads_files):
        used = {"type", "capacity", "sampling_cfg", *BufferConfig.IGNORED_KEYS}
        others = sorted(((recipe.cfg.get(name) or {}).keys() & BufferConfig.model_fields.keys()) - used)
        idle(*(f"{name}.{key}" for key in others), because="this buffer reads no files")


def _demos(recipe: "Recipe") -> None:
    idle = partial(no_effect, cfg=recipe.cfg)
    if recipe.demos is None:
        keys = (f"agent_cfg.dapg_{name}" for name in ("lambda", "damping", "schedule"))
        idle(*keys, because="there are no demonstrations")
    for key, memory in {"replay_cfg": recipe.replay, recipe.demo_key: recipe.demos}.items():
        if memory and memory.buffer_filenames is not None:
            idle(f"{key}.record", because="buffer_filenames names the demonstrations")
        elif memory and memory.record:
            idle(f"{key}.keys_map", f"{key}.allow_failed", because="pyrl records these demonstrations itself")
            if not memory.record.push:
                idle(f"{key}.record.push_steps", because="push is 0")
    if recipe.demos and recipe.demos.max_memory and recipe.demos.capacity > 0:
        idle(f"{recipe.demo_key}.capacity", because="max_memory takes its place")


def report_unused_demos(recipe: "Recipe", agent: Agent) -> None:
    if recipe.demos is None or agent.needs_demos or recipe.train.curriculum:
        return
    if isinstance(agent, SAC) or (isinstance(agent, PPO) and agent.dapg_lambda == 0):
        weight = "demo_ratio" if isinstance(agent, SAC) else "dapg_lambda"
        logger.warning("%s has no effect while agent_cfg.%s is 0. Raise that.", recipe.demo_key, weight)


def report_idle_in_job(job: "Job", agent: Agent | None) -> None:
    """What takes the env or the plan to see. There is no agent where a checkpoint is only evaluated."""
    cfg, evaluation = job.recipe.cfg, job.recipe.evaluation
    idle = partial(no_effect, cfg=cfg)
    if job.setup is not None:
        _env(cfg, job.spec)
    if evaluation and not evaluation.save_traj:
        idle("eval_cfg.only_save_success_traj", because="save_traj is False")
    if evaluation and not evaluation.save_video:
        idle("eval_cfg.num_videos", "eval_cfg.video_size", "eval_cfg.fps", because="save_video is False")
    if agent is None:
        return
    _inputs(job.spec, agent)
    options = cfg["agent_cfg"]
    if options.get("precision") == "tf32" and job.plan.ranks[0].device == "cpu":
        idle("agent_cfg.precision", because="the CPU has no 'tf32'")
    has_statistics = job.start.checkpoint is not None or agent.cloning_steps_left or agent.regime == "offline"
    if options.get("freeze_normalizer") and not has_statistics:
        idle("agent_cfg.obs_norm", because="freeze_normalizer is True, with no clone or checkpoint to fit it")
    if isinstance(agent, (PPO, SAC)):
        _terminations(job, agent)
    if isinstance(agent, GAIL):
        _discriminator(job, agent)


def _inputs(spec: EnvSpec, agent: Agent) -> None:
    """So that neither an entry meant for the critic alone, nor one that nothing reads, goes unnoticed."""
    trunks = {"actor": agent.policy.actor}
    for name in ("critic", "discriminator"):
        if isinstance(network := getattr(agent, name, None), ContinuousCritic):
            trunks[name] = network.values[0]
    readers = defaultdict(list)
    for name, trunk in trunks.items():
        readers[trunk.describe_inputs(spec)].append(name)
    for inputs, names in readers.items():
        who = f"{', '.join(names[:-1])} and {names[-1]} read" if names[1:] else f"{names[0]} reads"
        logger.info("The %s %s.", who, inputs)
    if unread := [key for key in spec.obs if not any(trunk.reads(key) for trunk in trunks.values())]:
        logger.info("Left out of their input: %s.", ", ".join(unread))


def _env(cfg: Cfg, spec: EnvSpec) -> None:
    mode = spec.identity.get("obs_mode")
    envs = {"env_cfg": cfg["env_cfg"], "eval_cfg.env_cfg": (cfg.get("eval_cfg") or {}).get("env_cfg") or {}}
    films_sensors = any(env.get("render_mode") == "cameras" for env in envs.values())
    has_limit = spec.horizon is not None or any(env.get("horizon") for env in envs.values())
    rules = [
        ("n_points" in spec.identity, "n_points obs_frame n_goal_points", "ManiSkill's point clouds"),
        (str(mode).startswith("rgbd"), "img_size", "ManiSkill's 'rgbd' observations"),
        (mode is not None, "camera_backend render_mode", "ManiSkill's tasks"),
        (mode != "state" or films_sensors, "camera_cfgs sensor_configs", "observations from cameras"),
        (has_limit, "time_horizon_factor", "a time limit"),
    ]
    for applies, keys, subject in rules:
        for name, env in envs.items() if not applies else ():
            # These two values are how a config says that it wants none, or has no wish.
            written = [f"{name}.{key}" for key in keys.split() if env.get(key) not in (-1, "auto")]
            no_effect(*written, because=f"it only applies to {subject}", cfg=cfg)


def _terminations(job: "Job", agent: Agent) -> None:
    cfg = job.recipe.cfg
    choice, are_hidden = cfg["agent_cfg"].get("ignore_dones"), cfg["env_cfg"].get("ignore_dones")
    if choice is False and are_hidden and "dones" not in agent.demo_fields:
        logger.info("agent_cfg.ignore_dones has no effect: env_cfg.ignore_dones hides every termination.")
    if choice is None and not (are_hidden or isinstance(agent, GAIL) or "obs_mode" in job.spec.identity):
        logger.info(
            "agent_cfg.ignore_dones is True by default, so values bootstrap through terminations. If this "
            "task can end in failure, as CartPole and Hopper do, set it to False."
        )


def _discriminator(job: "Job", agent: GAIL) -> None:
    collection = job.plan.totals.n_steps / job.plan.world_size
    unit, length = ("episodes", job.spec.horizon) if agent.counts_episodes else ("collections", collection)
    # The agent that a launcher checks stands for one rank.
    between = agent.discriminator_interval // agent.group.size * job.plan.world_size
    if length and (count := job.plan.totals.total_steps / length) < between:
        logger.warning(
            "agent_cfg.discriminator_update_freq trains the discriminator once in %s %s, but the run has "
            "%s of full length, so it may never train. Raise it.",
            *(f"{between:,}", unit, f"{int(count):,}"),
        )
