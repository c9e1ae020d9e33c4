# PegInsertionSide from state: clone scripted demonstrations, then refine with DAPG+PPO.
_base_ = "../ppo_dapg_state.py"

env_cfg = dict(env_name="PegInsertionSide-v0", horizon=None, extra_wrappers=dict(type="PegOffsets"))

agent_cfg = dict(
    gamma=0.95,
    batch_size=500,
    num_epoch=4,
    clone_cfg=dict(steps=15_000, batch_size=128, loss_type="l1_loss"),
    demo_replay_cfg=dict(record=dict(num=300, noise=0.02)),
    # An action of 1 moves the hand 100 mm, so this noise is about 3 mm: the clearance of the hole.
    actor_cfg=dict(head_cfg=dict(init_log_std=-3.5), optim_cfg=dict(lr=3e-6)),
)

train_cfg = dict(total_steps=8000, n_steps=4000, n_eval=None, n_checkpoint=None)
