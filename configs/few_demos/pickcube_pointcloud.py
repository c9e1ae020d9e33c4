# PickCube from point clouds and 20 scripted demonstrations: clone them, then improve with DAPG+PPO.
_base_ = "../quickstart.py"

# ThinCloud drops the grey robot, so its 32 points show the cube. The goal is in the state.
env_cfg = dict(
    horizon=50,
    n_points=600,
    n_goal_points=-1,
    extra_wrappers=dict(type="ThinCloud", n_points=32, min_chroma=60),
)
eval_cfg = dict(env_cfg=dict(horizon=None))

# Given the arm's joints, the actor would overfit twenty episodes. So beside PointNet's 128 features, it
# reads only the two finger positions and the goal in the hand's frame.
_read = ["features", "state[7:9]", "state[24:27]"]

agent_cfg = dict(
    gamma=0.9,
    lmbda=0.9,
    num_epoch=4,
    obs_norm=True,
    clone_cfg=dict(steps=2000),
    demo_replay_cfg=dict(record=dict(num=20)),
    actor_cfg=dict(
        nn_cfg=dict(
            visual_nn_cfg=dict(xyz_scale=10),
            mlp_cfg=dict(columns=_read, mlp_spec=[133, 256, 256, "action_shape"]),
        )
    ),
    critic_cfg=dict(optim_cfg=dict(lr=3e-5)),
)

train_cfg = dict(total_steps=12_000, n_eval=6000)
