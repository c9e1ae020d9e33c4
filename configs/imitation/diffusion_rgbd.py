# Diffusion Policy at its default size, on two 128x128 RGB-D cameras and demonstrations as they were planned.
# For a GPU. To use a pretrained encoder, set agent_cfg.visual_nn_cfg to
# dict(type="PretrainedEncoder", pretrained="microsoft/resnet-18", frozen=False).
_base_ = ["../_base_/evaluation.py"]

scale_cfg = dict(sizes="total", schedule="total")

env_cfg = dict(env_name="PickCube-v0", obs_mode="rgbd", control_mode="pd_ee_delta_pose", reward_mode="sparse")

agent_cfg = dict(
    type="DiffusionPolicy",
    visual_nn_cfg=dict(type="ResNet", depth=18, pooling="keypoints"),
    obs_aug=dict(shift=6, colour=0.2),
    demo_replay_cfg=dict(type="ReplayMemory", record=dict(num=200, expert="planner")),
)

train_cfg = dict(total_steps=50_000, n_log=500, n_eval=10_000, n_checkpoint=10_000)
