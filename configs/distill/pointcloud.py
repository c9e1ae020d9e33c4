# All stages in one command: a teacher retraces, clones and improves from state, and is then distilled into a
# point-cloud student. To use a trained teacher, give its checkpoint as agent_cfg.teacher.
_base_ = ["../_base_/pickcube_pointcloud.py", "../_base_/evaluation.py"]

teacher_cfg = dict(_base_="../from_demos/state.py")

scale_cfg = dict(sizes="total", schedule="total")

env_cfg = dict(
    n_points=256,
    point_sampling=dict(candidates=1200),
    n_goal_points=-1,
    camera_backend="embree",
    reward_mode="sparse",
    ignore_dones=False,
    # Only the teacher reads this state.
    critic_state=True,
    relative_poses=True,
    # An untrained student wanders off, and would fill the buffer with places that never matter.
    horizon=60,
)
eval_cfg = dict(env_cfg=dict(horizon=200))

agent_cfg = dict(
    type="DAgger",
    batch_size=64,
    obs_norm=True,
    lr_schedule=dict(type="cosine", start=0.5),
    actor_cfg=dict(
        type="ContinuousActor",
        head_cfg=dict(type="GaussianHead", predict_std=False),
        nn_cfg=dict(
            type="Visuomotor",
            visual_nn_cfg=dict(
                type="PointNet",
                feat_dim="pcd_all_channel",
                mlp_spec=[32, 64, 128],
                feature_transform=[],
                xyz_scale=10,
            ),
            mlp_cfg=dict(
                type="LinearMLP", mlp_spec=["128 + agent_shape", 256, 256, "action_shape"], norm_cfg=None
            ),
        ),
        optim_cfg=dict(type="Adam", lr=1e-3),
    ),
)

train_cfg = dict(
    total_steps=24_000,
    warm_steps=500,
    n_steps=64,
    n_updates=24,
    n_log=2000,
    n_checkpoint=12_000,
    save_replay=True,
    exact_resume=True,
)
rollout_cfg = dict(type="Rollout", num_procs="auto", envs_per_proc=8)
replay_cfg = dict(type="ReplayMemory", capacity=500_000)
