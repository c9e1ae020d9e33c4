# DAPG+PPO on ManiSkill3's batched simulation, from state. Each GPU of --gpu-ids steps 4,096 instances.
# Sizes and schedule are written per GPU. These settings are not tuned.
_base_ = ["../_base_/ppo_mlp.py", "../_base_/pickcube_state.py", "../_base_/evaluation.py"]

env_cfg = dict(env_name="PickCube-v1", sim_backend="gpu")

agent_cfg = dict(
    batch_size=2048,
    num_epoch=8,
    gamma=0.9,
    dapg_lambda=0.1,
    dapg_damping=0.98,
    demo_replay_cfg=dict(type="ReplayMemory", record=dict(num=300)),
)

# Each instance takes 16 steps between updates. Episodes carry over from one update to the next.
rollout_cfg = dict(type="Rollout", num_envs=4096)
train_cfg = dict(n_steps=16 * 4096, total_steps=160 * 16 * 4096, n_eval=2e6, n_checkpoint=1e6)
# Each evaluation process simulates on the CPU, and takes GPU memory to render.
eval_cfg = dict(num_procs=5)
