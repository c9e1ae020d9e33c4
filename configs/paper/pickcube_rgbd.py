# Table 9 of the ManiSkill2 paper from two 128x128 RGB-D cameras, written as totals.
_base_ = "../ppo_dapg_rgbd.py"

scale_cfg = dict(sizes="total", schedule="total")

agent_cfg = dict(batch_size=300)

train_cfg = dict(total_steps=25e6, n_steps=20_000, n_eval=5e6, n_checkpoint=2.5e6)
replay_cfg = dict(capacity=20_000)
rollout_cfg = dict(num_procs="auto")
