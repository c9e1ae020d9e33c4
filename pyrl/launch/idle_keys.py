"""Names in the log each setting that is valid, but does nothing in this run.

Algorithms and networks name those of their keys that their other keys rule out. The rules here look across
sections, or need the env or the plan.
"""

import logging
from collections import defaultdict

from pyrl.agents.base import Algorithm
from pyrl.config.schema import Cfg, within
from pyrl.config.schema import no_effect as idle
from pyrl.engine.config import RunConfig
from pyrl.engine.job import Job
from pyrl.networks.actor_critic import ContinuousActor, ContinuousCritic
from pyrl.policies.actor import ActorPolicy
from pyrl.sim.multitask import TASK_ID
from pyrl.spaces import STATE, EnvSpec

logger = logging.getLogger(__name__)


def report_idle_keys(job: Job, algorithm: Algorithm | None) -> None:
    """There is no algorithm where a checkpoint is only evaluated."""
    config, evaluation = job.config, job.config.evaluation
    with within("", config.written):
        if config.setup is not None:
            _env(config.written, job.spec)
        if evaluation and not evaluation.save_traj:
            idle("eval_cfg.only_save_success_traj", because="save_traj is False")
        if evaluation and not evaluation.save_video:
            idle("eval_cfg.num_videos", "eval_cfg.video_size", "eval_cfg.fps", because="save_video is False")
        if algorithm is not None:
            _schedule(config)
            _buffers(config)
            _algorithm(job, algorithm)


def _schedule(config: RunConfig) -> None:
    runner, train = config.runner, config.train
    if (train.n_eval or 0) > 0 and config.evaluation is None and not (config.demos and config.demos.held_out):
        logger.warning("train_cfg.n_eval is set, but there is no eval_cfg, so nothing is evaluated.")
    if runner != "off_policy":
        because = "only an off-policy agent fills a replay buffer"
        idle("train_cfg.use_policy_to_warm_up", "train_cfg.save_replay", because=because)
    elif train.warm_steps == 0:
        idle("train_cfg.use_policy_to_warm_up", because="warm_steps is 0")
    if (train.n_checkpoint or 0) <= 0:
        idle("train_cfg.keep_checkpoints", because="without n_checkpoint, no numbered ones pile up")
    if runner == "offline":
        because = "an offline agent collects no steps"
        idle(*["train_cfg.n_steps"] * bool(train.n_steps), "train_cfg.ep_stats_cfg", because=because)
        idle("train_cfg.exact_resume", because="an offline run always resumes exactly")
        idle("rollout_cfg", because=f"{because}; only its limits apply, to evaluation")
        if train.n_log:
            idle("train_cfg.n_updates", because="n_log sets the length of an offline iteration")
        if config.scale.schedule == "per_gpu":
            idle("scale_cfg.schedule", because="all GPUs take each gradient step together")
        return
    if config.is_batched:
        idle("rollout_cfg.num_procs", "rollout_cfg.envs_per_proc", because="env_cfg.sim_backend is 'gpu'")
    else:
        idle("rollout_cfg.num_envs", because="env_cfg.sim_backend is not 'gpu'")
    if runner == "off_policy":
        idle("rollout_cfg.reset_each_iteration", because="an off-policy agent's episodes always carry over")
    elif not (config.log.tensorboard or config.log.wandb is not False):
        idle("train_cfg.n_log", because="log_cfg turns off TensorBoard and W&B")
    if config.rollout and not (config.rollout.with_info or train.curriculum_cfg):
        idle("train_cfg.ep_stats_cfg", because="rollout_cfg.with_info is False")


def _buffers(config: RunConfig) -> None:
    runner, replay = config.runner, config.replay
    if runner == "offline" and config.demo_key != "replay_cfg":
        idle("replay_cfg", because="it names no demonstrations, and an offline agent collects no steps")
    if replay and runner == "on_policy" and (replay.sampling.with_replacement or replay.sampling.no_random):
        because = "as in ManiSkill2-Learn, an epoch is a permutation of the rollout"
        idle("replay_cfg.sampling_cfg", because=because)
    if replay and not (replay.buffer_filenames or replay.record):
        idle(*(f"replay_cfg.{key}" for key in replay.file_keys), because="this buffer reads no files")
    for key, section in {"replay_cfg": replay, config.demo_key: config.demos}.items():
        if config.setup is not None:
            idle(f"{key}.obs_keys", because="the entries that env_cfg observes are read")
        if section and section.buffer_filenames is not None:
            idle(f"{key}.record", because="buffer_filenames names the demonstrations")
        elif section and section.record:
            idle(f"{key}.keys_map", f"{key}.allow_failed", because="pyrl records these demonstrations itself")
            if not section.record.push:
                idle(f"{key}.record.push_steps", because="push is 0")
    if config.demos and config.demos.max_memory and config.demos.capacity > 0:
        idle(f"{config.demo_key}.capacity", because="max_memory takes its place")


def _algorithm(job: Job, algorithm: Algorithm) -> None:
    config, totals = job.config, job.plan.totals
    if not isinstance(algorithm.policy, ActorPolicy):
        inputs = (
            f"{key} ({' x '.join(map(str, each.shape or (1,)))})"
            for key, each in algorithm.policy.inputs.items()
        )
        logger.info("The policy reads %s.", ", ".join(inputs))
    if isinstance(getattr(algorithm.policy, "actor", None), ContinuousActor):
        _inputs(algorithm.spec, algorithm)
    if config.agent.precision == "tf32" and job.plan.ranks[0].device == "cpu":
        idle("agent_cfg.precision", because="the CPU has no 'tf32'")
    has_statistics = (
        job.start.checkpoint is not None or algorithm.is_pretraining or config.runner == "offline"
    )
    if config.agent.freeze_normalizer and not has_statistics:
        idle("agent_cfg.obs_norm", because="freeze_normalizer is True, with no clone or checkpoint to fit it")
    may_be_unused = config.demos and not (algorithm.needs_demos or config.train.curriculum_cfg)
    if may_be_unused and (cause := algorithm.why_demos_are_unused()):
        logger.warning("%s has no effect while %s. Raise that.", config.demo_key, cause)
    algorithm.report_settings(config.written, totals.total_steps, totals.n_steps, job.plan.world_size)


def _inputs(spec: EnvSpec, algorithm: Algorithm) -> None:
    """So that neither an entry meant for the critic alone, nor one that nothing reads, goes unnoticed."""
    trunks = {"actor": algorithm.policy.actor}
    for name, optimizer in algorithm.optimizers.items():
        if isinstance(optimizer.network, ContinuousCritic):
            trunks[name] = optimizer.network.values[0]
    readers = defaultdict(list)
    for name, trunk in trunks.items():
        readers[trunk.describe_inputs(spec)].append(name)
    for inputs, names in readers.items():
        who = f"{', '.join(names[:-1])} and {names[-1]} read" if names[1:] else f"{names[0]} reads"
        logger.info("The %s %s.", who, inputs)
    read = {key for key in spec.obs if any(trunk.reads(key) for trunk in trunks.values())}
    # An entry may have a copy within the state.
    if unread := [
        key for key in spec.obs if key not in read | set(spec.state_names if STATE in read else ())
    ]:
        logger.info("Left out of their input: %s.", ", ".join(unread))


def _env(cfg: Cfg, spec: EnvSpec) -> None:
    mode = spec.identity.get("obs_mode")
    envs = {"env_cfg": cfg["env_cfg"], "eval_cfg.env_cfg": (cfg.get("eval_cfg") or {}).get("env_cfg") or {}}
    renders_sensors = any(env.get("render_mode") == "cameras" for env in envs.values())
    has_limit = spec.horizon is not None or any(env.get("horizon") for env in envs.values())
    rules = [
        (
            "n_points" in spec.identity,
            "n_points obs_frame n_goal_points point_sampling",
            "ManiSkill's point clouds",
        ),
        (str(mode).startswith("rgbd"), "img_size", "ManiSkill's 'rgbd' observations"),
        (mode is not None, "camera_backend render_mode", "ManiSkill's tasks"),
        (mode != "state" or renders_sensors, "camera_cfgs sensor_configs", "observations from cameras"),
        ("camera_backend" in spec.identity, "vary", "observations from cameras"),
        (TASK_ID in spec.state_names, "pad_tasks", "a list of tasks"),
        (has_limit, "time_horizon_factor", "a time limit"),
    ]
    for applies, keys, subject in rules:
        for name, env in envs.items() if not applies else ():
            # These two values are how a config says that it wants none, or has no wish.
            written = [f"{name}.{key}" for key in keys.split() if env.get(key) not in (-1, "auto")]
            idle(*written, because=f"it only applies to {subject}")
