# PegInsertionSide from point clouds: clone scripted demonstrations, then refine with DAPG+PPO.
_base_ = "stackcube_pointcloud.py"

env_cfg = dict(
    env_name="PegInsertionSide-v0",
    n_points=2400,
    extra_wrappers=[
        # Once lined up, the peg hides the hole from both cameras, so keep earlier points of the box's colour.
        dict(type="RememberPoints", colour=(255, 210, 137), n_points=192),
        dict(type="ThinCloud", n_points=160, cell=0.004, min_chroma=8, even_colours=True),
    ],
)

# The actor reads the keypoints' 96 numbers and the two finger positions. Given the joint velocities too, a
# cloned policy would extrapolate its own motion and ignore the hole (causal confusion).
_read = ["features", "state[7:9]"]

agent_cfg = dict(
    obs_norm=True,
    clone_cfg=dict(steps=60_000, lr=3e-3),
    # Pushes make the expert show how to recover when the peg is in front of the box but misses the hole.
    demo_replay_cfg=dict(record=dict(num=900, push=0.3, push_steps=44)),
    actor_cfg=dict(
        nn_cfg=dict(
            visual_nn_cfg=dict(
                _delete_=True, type="PointKeypoints", feat_dim="pcd_all_channel", xyz_scale=20
            ),
            mlp_cfg=dict(columns=_read, mlp_spec=[98, 256, 256, "action_shape"]),
        ),
        # An action of 1 moves the hand 100 mm, so this noise is about 3 mm: the clearance of the hole.
        head_cfg=dict(init_log_std=-3.5),
        optim_cfg=dict(lr=1e-6),
    ),
    critic_cfg=dict(
        nn_cfg=dict(mlp_cfg=dict(mlp_spec=["96 + agent_shape", 256, 256, 1])), optim_cfg=dict(lr=1e-6)
    ),
)
