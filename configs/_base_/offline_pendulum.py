# Pendulum, from the set that `python tools/record_mixed_pendulum.py demos/pendulum_mixed.hdf5` writes.
# The env only scores the policy. Offline, a step is a gradient step.
_base_ = ["evaluation.py"]

scale_cfg = dict(sizes="total", schedule="total")

env_cfg = dict(type="gym", env_name="Pendulum-v1")

agent_cfg = dict(
    batch_size=256,
    obs_norm=True,
    actor_cfg=dict(
        type="ContinuousActor",
        nn_cfg=dict(type="LinearMLP", mlp_spec=["obs_shape", 64, 64, "action_shape"], norm_cfg=None),
        optim_cfg=dict(type="Adam", lr=1e-3),
    ),
    # Failures are part of what offline RL learns from.
    demo_replay_cfg=dict(
        type="ReplayMemory", buffer_filenames="demos/pendulum_mixed.hdf5", allow_failed=True
    ),
)

train_cfg = dict(total_steps=8000, n_log=1000)
# Pendulum renders with pygame, which pyrl does not install.
eval_cfg = dict(save_video=False)
