# PPO for a Gymnasium task that is observed as vectors. A config adds env_cfg.env_name, and for discrete
# actions a CategoricalHead, as gymnasium/ppo_cartpole.py does.
_base_ = ["ppo_mlp.py", "evaluation.py"]

scale_cfg = dict(sizes="total", schedule="total")

agent_cfg = dict(
    gamma=0.99,
    batch_size=256,
    num_epoch=10,
    # Do not bootstrap after a termination: in many Gymnasium tasks it is the only penalty for failure.
    ignore_dones=False,
    lr_schedule=dict(type="linear"),
    actor_cfg=dict(
        # The env clips actions. Learning from clipped ones would drive a mean ever further past its bound.
        head_cfg=dict(clip_return=False),
        nn_cfg=dict(mlp_spec=["obs_shape", 64, 64, "action_shape"]),
        optim_cfg=dict(lr=1e-3),
    ),
    critic_cfg=dict(nn_cfg=dict(mlp_spec=["obs_shape", 64, 64, 1]), optim_cfg=dict(lr=1e-3)),
)

train_cfg = dict(total_steps=60_000, n_steps=2000, n_checkpoint=20_000)
# A step of such an env costs less than the message that asks for it, so each process holds several envs.
rollout_cfg = dict(type="Rollout", num_procs=2, envs_per_proc=4, reset_each_iteration=False)
