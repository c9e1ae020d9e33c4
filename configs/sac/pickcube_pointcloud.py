# SAC on PickCube from point clouds, at ManiSkill2-Learn's sizes.
# It needs a GPU, and 8 GB of host memory for each rank.
_base_ = ["../_base_/sac_pointnet.py", "../_base_/pickcube_pointcloud.py", "../_base_/evaluation.py"]

train_cfg = dict(total_steps=5e6, warm_steps=8000, n_steps=32, n_updates=4, n_eval=5e5, n_checkpoint=5e5)
rollout_cfg = dict(type="Rollout", num_procs=4)
replay_cfg = dict(type="ReplayMemory", capacity=4e5)
