# Diffusion Policy from point clouds, with a U-Net that is small enough for a CPU.
_base_ = ["../_base_/imitation.py"]

agent_cfg = dict(
    type="DiffusionPolicy",
    obs_steps=1,
    # A retraced episode has about 30 steps, a third of a planned one.
    action_steps=4,
    unet_widths=[32, 64],
    blocks_per_level=1,
    kernel_size=3,
    prediction="velocity",
    sampler="ddim",
    ema_decay=0.999,
    batch_size=64,
    optim_cfg=dict(type="AdamW", lr=2e-3, weight_decay=0.01),
)
