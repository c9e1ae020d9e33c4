# GAIL on PickCube from point clouds, with 1,000 scripted demonstrations. It needs a GPU.
_base_ = "../sac/pickcube_pointcloud.py"

agent_cfg = dict(
    type="GAIL",
    batch_size=330,
    # The learned reward is positive, so an agent whose episodes ended at success would avoid it.
    ignore_dones=True,
    use_demo_for_policy_update=True,
    demo_replay_cfg=dict(type="ReplayMemory", record=dict(num=1000), max_memory="2GB"),
    discriminator_cfg=dict(
        type="ContinuousCritic",
        nn_cfg=dict(
            type="Visuomotor",
            visual_nn_cfg=dict(
                type="PointNet", feat_dim="pcd_all_channel", mlp_spec=[64, 128, 512], feature_transform=[]
            ),
            mlp_cfg=dict(
                type="LinearMLP", mlp_spec=["512 + agent_shape + action_shape", 256, 256, 1], norm_cfg=None
            ),
        ),
        optim_cfg=dict(type="Adam", lr=3e-4),
    ),
)

train_cfg = dict(n_steps=64)
