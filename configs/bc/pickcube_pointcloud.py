# Behaviour cloning on PickCube from point clouds, small enough for a CPU.
_base_ = ["../_base_/bc.py", "../_base_/pickcube_pointcloud.py", "../_base_/evaluation.py"]

env_cfg = dict(n_points=224, n_goal_points=32)

agent_cfg = dict(
    batch_size=64,
    actor_cfg=dict(
        nn_cfg=dict(
            type="Visuomotor",
            visual_nn_cfg=dict(
                type="PointNet", feat_dim="pcd_all_channel", mlp_spec=[32, 64, 128], feature_transform=[]
            ),
            mlp_cfg=dict(
                type="LinearMLP",
                mlp_spec=["128 + agent_shape", 256, 256, "action_shape"],
                norm_cfg=None,
                zero_init_output=True,
            ),
        ),
    ),
)

train_cfg = dict(total_steps=4000, n_checkpoint=2000)
