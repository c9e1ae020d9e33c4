# PegInsertionSide from point clouds: clone scripted demonstrations, then refine with DAPG+PPO.
_base_ = "stackcube_pointcloud.py"

env_cfg = dict(
    env_name="PegInsertionSide-v0",
    n_points=2400,
    extra_wrappers=[
        # Once the peg is lined up, it hides the hole from both cameras. This is the box's colour.
        dict(type="RememberPoints", colour=(255, 210, 137), n_points=192),
        dict(type="ThinCloud", n_points=160, cell=0.004, min_chroma=8, even_colours=True),
    ],
)

# The 96 numbers of the keypoints, and the two fingers. Given the joints' velocities, a clone learns to go on
# as it is going, and never looks for the hole.
_read = ["features", "state[7:9]"]

agent_cfg = dict(
    obs_norm=True,
    clone_cfg=dict(steps=60_000, lr=3e-3),
    # Without pushes, the peg is never seen before the box and off the hole.
    demo_replay_cfg=dict(record=dict(num=900, push=0.3, push_steps=44)),
    actor_cfg=dict(
        nn_cfg=dict(
            visual_nn_cfg=dict(
                _delete_=True, type="PointKeypoints", feat_dim="pcd_all_channel", xyz_scale=20
            ),
            mlp_cfg=dict(columns=_read, mlp_spec=[98, 256, 256, "action_shape"]),
        ),
        # The hole leaves 3 mm of play, and a noise of 1 is 100 mm.
        head_cfg=dict(init_log_std=-3.5),
        optim_cfg=dict(lr=1e-6),
    ),
    critic_cfg=dict(
        nn_cfg=dict(mlp_cfg=dict(mlp_spec=["96 + agent_shape", 256, 256, 1])), optim_cfg=dict(lr=1e-6)
    ),
)
