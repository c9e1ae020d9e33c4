# SAC on Gymnasium's Pendulum, which needs no ManiSkill. A return above -200 counts as solved.
_base_ = ["../_base_/sac_mlp.py", "../_base_/evaluation.py"]

scale_cfg = dict(sizes="total", schedule="total")

env_cfg = dict(type="gym", env_name="Pendulum-v1")

agent_cfg = dict(
    batch_size=128,
    gamma=0.98,
    update_coeff=0.01,
    alpha_optim_cfg=dict(lr=1e-3),
    actor_cfg=dict(nn_cfg=dict(mlp_spec=["obs_shape", 64, 64, "action_shape * 2"]), optim_cfg=dict(lr=1e-3)),
    critic_cfg=dict(nn_cfg=dict(mlp_spec=["obs_shape + action_shape", 64, 64, 1]), optim_cfg=dict(lr=2e-3)),
)

train_cfg = dict(total_steps=10_000, warm_steps=1000, n_steps=8, n_updates=8, n_eval=2000, n_checkpoint=5000)
rollout_cfg = dict(type="Rollout", num_procs=2)
replay_cfg = dict(type="ReplayMemory", capacity=100_000)
# Pendulum renders with pygame, which pyrl does not install.
eval_cfg = dict(save_video=False)
