# DAPG+PPO on PickCube from point clouds: the full-size config.
# Sizes and schedule are written per GPU, so 5 GPUs mean 15 simulators, 40,000 steps an update,
# a minibatch of 1,280 and 25e6 steps in all. --dry-run prints the table for your GPUs.
_base_ = ["_base_/ppo_pointnet.py", "_base_/pickcube_pointcloud.py", "_base_/evaluation.py"]

agent_cfg = dict(
    batch_size=256,
    dapg_lambda=0.1,
    dapg_damping=0.995,
    demo_replay_cfg=dict(
        type="ReplayMemory",
        # Scripted demonstrations, recorded on first use. Set buffer_filenames to use your own instead.
        record=dict(num=1000),
        dynamic_loading=True,
        capacity=2e4,
        num_samples=2e4,
        keys=["obs", "actions", "dones", "episode_dones"],
    ),
)

train_cfg = dict(
    on_policy=True,
    total_steps=5e6,
    warm_steps=0,
    n_steps=8e3,
    n_updates=1,
    n_eval=1e6,
    n_checkpoint=5e5,
    ep_stats_cfg=dict(info_keys_mode=dict(success=[True, "max", "mean"])),
)

rollout_cfg = dict(type="Rollout", num_procs=3, with_info=True)

replay_cfg = dict(
    type="ReplayMemory",
    capacity=8e3,
    sampling_cfg=dict(type="OneStepTransition", with_replacement=False),
)

eval_cfg = dict(num_procs=5)
