# SAC on PickCube from the simulator's state, with half of each batch from 100 scripted demonstrations.
_base_ = ["../_base_/sac_mlp.py", "../_base_/pickcube_state.py", "../_base_/evaluation.py"]

scale_cfg = dict(sizes="total", schedule="total")

# A demonstration takes about 20 steps, so short training episodes waste less on going nowhere.
env_cfg = dict(horizon=50)
eval_cfg = dict(env_cfg=dict(horizon=200))

agent_cfg = dict(
    gamma=0.9,
    alpha=0.05,
    update_coeff=0.01,
    backup_entropy=False,
    obs_norm=True,
    demo_ratio=0.5,
    demo_replay_cfg=dict(type="ReplayMemory", record=dict(num=100)),
    # LayerNorm keeps Q from growing without bound on actions that the demonstrations do not cover.
    critic_cfg=dict(nn_cfg=dict(norm_cfg=dict(_delete_=True, type="LN1d"))),
)

train_cfg = dict(
    total_steps=100_000, warm_steps=2000, n_steps=8, n_updates=4, n_eval=10_000, n_checkpoint=10_000
)
rollout_cfg = dict(type="Rollout", num_procs=2, envs_per_proc=2)
replay_cfg = dict(type="ReplayMemory", capacity=1e6)
