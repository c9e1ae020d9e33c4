# PickCube from point clouds and 20 scripted demonstrations: clone them, then improve with DAPG+PPO.
_base_ = "../quickstart.py"

env_cfg = dict(horizon=50)
eval_cfg = dict(env_cfg=dict(horizon=None))

agent_cfg = dict(
    gamma=0.9,
    lmbda=0.9,
    num_epoch=4,
    clone_cfg=dict(steps=2000),
    demo_replay_cfg=dict(record=dict(num=20)),
    actor_cfg=dict(optim_cfg=dict(lr=1e-4)),
)

train_cfg = dict(total_steps=500_000, n_eval=20_000, n_checkpoint=20_000)
