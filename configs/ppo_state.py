# Plain PPO on PickCube from the simulator's state: ppo_dapg_state.py without demonstrations.
_base_ = ["_base_/ppo_mlp.py", "_base_/pickcube_state.py", "_base_/evaluation.py"]

scale_cfg = dict(sizes="total", schedule="total")

agent_cfg = dict(batch_size=250)
train_cfg = dict(total_steps=400_000, n_steps=4000, n_eval=40_000, n_checkpoint=40_000)
rollout_cfg = dict(type="Rollout", num_procs="auto", envs_per_proc=4)
