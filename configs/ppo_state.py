# Plain PPO on PickCube from the simulator's state: ppo_dapg_state.py without demonstrations.
_base_ = ["_base_/ppo_mlp.py", "_base_/pickcube_state.py", "_base_/evaluation.py"]

scale_cfg = dict(sizes="total", schedule="total")

# The task takes about 25 steps, so short training episodes waste fewer steps on failures.
# Evaluation keeps the task's own limit of 200.
env_cfg = dict(horizon=50)
eval_cfg = dict(env_cfg=dict(horizon=None))

agent_cfg = dict(batch_size=125, num_epoch=10, gamma=0.9)
train_cfg = dict(total_steps=200_000, n_steps=2000, n_eval=40_000, n_checkpoint=20_000)
rollout_cfg = dict(type="Rollout", num_procs="auto", envs_per_proc=8)
