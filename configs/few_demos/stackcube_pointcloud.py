# StackCube from point clouds: clone scripted demonstrations, then refine with DAPG+PPO.
_base_ = "../quickstart.py"

env_cfg = dict(env_name="StackCube-v0", n_points=320, n_goal_points=-1)

agent_cfg = dict(
    clone_cfg=dict(steps=14_000, lr=2e-3, loss_type="l1_loss"),
    demo_replay_cfg=dict(record=dict(num=700)),
    actor_cfg=dict(head_cfg=dict(init_log_std=-2.5), optim_cfg=dict(lr=1e-5)),
    critic_cfg=dict(optim_cfg=dict(lr=1e-5)),
)

train_cfg = dict(total_steps=4000)
