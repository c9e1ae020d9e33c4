# Table 9 of the ManiSkill2 paper (arXiv 2302.04659), written as totals: the same on any number of GPUs.
# The paper learns from the official demonstrations; give them as demo_replay_cfg.buffer_filenames.
_base_ = "../ppo_dapg.py"

scale_cfg = dict(sizes="total", schedule="total")

# Only the critic's loss and the demonstrations train the shared encoder.
agent_cfg = dict(batch_size=300, max_kl=0.1, detach_actor_feature=True)

train_cfg = dict(total_steps=25e6, n_steps=20_000, n_eval=5e6, n_checkpoint=2.5e6)
replay_cfg = dict(capacity=20_000)
rollout_cfg = dict(num_procs="auto")
