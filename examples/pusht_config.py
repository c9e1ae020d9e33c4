# Diffusion Policy on Push-T, sized for one core. Set buffer_filenames to pusht_cchi_v7_replay.zarr.
custom_imports = dict(imports=["pusht"])

scale_cfg = dict(sizes="total", schedule="total")

env_cfg = dict(env_name="PushTKeypoints-v0")

agent_cfg = dict(
    type="DiffusionPolicy",
    unet_widths=[32, 64],
    blocks_per_level=1,
    prediction="velocity",
    sampler="ddim",
    # An action is a target for the agent, whose position the state begins with.
    actions_relative_to="state",
    ema_decay=0.999,
    batch_size=128,
    optim_cfg=dict(type="AdamW", lr=2e-3, weight_decay=0.01),
    demo_replay_cfg=dict(type="ReplayMemory", buffer_filenames="pusht_cchi_v7_replay.zarr"),
)

train_cfg = dict(total_steps=40_000, n_log=1000, n_checkpoint=10_000)
eval_cfg = dict(type="Evaluation", num=100, num_procs="auto", save_traj=False)
