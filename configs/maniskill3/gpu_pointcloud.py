# ppo_dapg.py on ManiSkill3's batched simulation. Each GPU of --gpu-ids steps and renders 256 instances.
# Sizes and schedule are written per GPU. These settings are not tuned.
_base_ = ["../_base_/ppo_pointnet.py", "../_base_/pickcube_pointcloud.py", "../_base_/evaluation.py"]

env_cfg = dict(env_name="PickCube-v1", sim_backend="gpu")

agent_cfg = dict(
    batch_size=256,
    dapg_lambda=0.1,
    dapg_damping=0.995,
    demo_replay_cfg=dict(type="ReplayMemory", record=dict(num=1000)),
)

rollout_cfg = dict(type="Rollout", num_envs=256)
train_cfg = dict(n_steps=32 * 256, total_steps=600 * 32 * 256, n_eval=1e6, n_checkpoint=5e5)
# Each evaluation process simulates on the CPU, and takes GPU memory to render.
eval_cfg = dict(num_procs=5)
