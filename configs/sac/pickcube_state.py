# SAC on PickCube from the simulator's state, with half of each batch from 100 scripted demonstrations.
_base_ = ["../_base_/sac_mlp.py", "../_base_/pickcube_state.py", "../_base_/evaluation.py"]

scale_cfg = dict(sizes="total", schedule="total")

# A demonstration takes about 20 steps, so short training episodes waste fewer steps on failures.
env_cfg = dict(horizon=40)
eval_cfg = dict(env_cfg=dict(horizon=200))

agent_cfg = dict(
    batch_size=128,
    gamma=0.9,
    # ManiSkill's episodes terminate on success, after which the reward is at its highest.
    ignore_dones=True,
    alpha=0.05,
    # Success needs the arm at rest, which the noise of the default target entropy would rarely allow.
    target_entropy=-12,
    update_coeff=0.01,
    backup_entropy=False,
    obs_norm=True,
    lr_schedule=dict(type="cosine", start=0.5, final=0.05),
    demo_ratio=0.5,
    # Without this imitation loss, the policy often stops short of the goal, where Q is overestimated.
    imitation_coeff=10,
    demo_replay_cfg=dict(type="ReplayMemory", record=dict(num=100)),
    alpha_optim_cfg=dict(lr=1e-3),
    actor_cfg=dict(
        nn_cfg=dict(mlp_spec=["obs_shape", 128, 128, "action_shape * 2"]), optim_cfg=dict(lr=1e-3)
    ),
    critic_cfg=dict(
        # LayerNorm keeps Q from growing without bound on actions that the demonstrations do not cover.
        nn_cfg=dict(
            mlp_spec=["obs_shape + action_shape", 128, 128, 1], norm_cfg=dict(_delete_=True, type="LN1d")
        ),
        optim_cfg=dict(lr=1e-3),
    ),
)

train_cfg = dict(
    total_steps=16_000, warm_steps=1000, n_steps=16, n_updates=10, n_eval=4000, n_checkpoint=4000
)
rollout_cfg = dict(type="Rollout", num_procs="auto", envs_per_proc=8)
replay_cfg = dict(type="ReplayMemory", capacity=1e6)
