# StackCube from point clouds: clone scripted demonstrations, then refine with DAPG+PPO.
_base_ = "../quickstart.py"

# ThinCloud drops the grey robot, so its 64 points show the two cubes.
env_cfg = dict(
    env_name="StackCube-v0",
    n_goal_points=-1,
    n_points=1200,
    extra_wrappers=dict(type="ThinCloud", n_points=64, min_chroma=60),
)

agent_cfg = dict(
    clone_cfg=dict(steps=30_000, lr=2e-3, loss_type="l1_loss"),
    # With 64 points a cloud, all demonstrations fit in memory.
    demo_replay_cfg=dict(record=dict(num=1000), capacity=-1, dynamic_loading=False),
    actor_cfg=dict(
        head_cfg=dict(init_log_std=-2.5),
        optim_cfg=dict(lr=3e-6),
        nn_cfg=dict(visual_nn_cfg=dict(xyz_scale=15)),
    ),
    critic_cfg=dict(optim_cfg=dict(lr=3e-6)),
)

train_cfg = dict(total_steps=4000)
