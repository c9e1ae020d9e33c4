# Offline, a step is a gradient step. More GPUs share a minibatch instead of enlarging it.
scale_cfg = dict(sizes="total", schedule="total")

agent_cfg = dict(
    type="BC",
    loss_type="mse_loss",
    lr_schedule=dict(type="cosine"),
    actor_cfg=dict(
        type="ContinuousActor",
        # With this head, the checkpoint can also start PPO through --resume-from.
        head_cfg=dict(type="GaussianHead", init_log_std=-2, predict_std=False),
        optim_cfg=dict(type="Adam", lr=1e-3),
    ),
    # Scripted demonstrations, recorded on first use. Set buffer_filenames to use your own instead.
    demo_replay_cfg=dict(type="ReplayMemory", record=dict(num=400)),
)

train_cfg = dict(n_steps=0, n_updates=500)
