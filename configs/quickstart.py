# ppo_dapg.py, shrunk to a few minutes on two CPU cores: record, clone, DAPG+PPO, evaluate.
_base_ = "ppo_dapg.py"

scale_cfg = dict(sizes="total", schedule="total")

env_cfg = dict(n_points=224, n_goal_points=32)

agent_cfg = dict(
    batch_size=200,
    clone_cfg=dict(steps=3000, batch_size=64, lr=1e-3),
    demo_replay_cfg=dict(record=dict(num=300)),
    actor_cfg=dict(
        # Low exploration noise and learning rate, so that PPO does not undo the cloned policy.
        head_cfg=dict(init_log_std=-2),
        optim_cfg=dict(lr=3e-5),
        nn_cfg=dict(
            visual_nn_cfg=dict(mlp_spec=[32, 64, 128]),
            mlp_cfg=dict(mlp_spec=["128 + agent_shape", 256, 256, "action_shape"]),
        ),
    ),
    critic_cfg=dict(
        optim_cfg=dict(lr=1e-4),
        nn_cfg=dict(mlp_cfg=dict(mlp_spec=["128 + agent_shape", 256, 256, 1])),
    ),
)

train_cfg = dict(total_steps=6000, n_steps=2000, n_eval=None, n_checkpoint=None)
rollout_cfg = dict(num_procs="auto", envs_per_proc=2)
replay_cfg = dict(capacity=-1)
eval_cfg = dict(num_procs="auto")
