# ACT from point clouds, with transformers that are small enough for a CPU.
_base_ = ["../_base_/imitation.py"]

agent_cfg = dict(
    type="ACT",
    # A retraced episode has about 30 steps, a third of a planned one.
    action_steps=4,
    width=64,
    feedforward_size=128,
    encoder_layers=1,
    decoder_layers=2,
    dropout=0,
    batch_size=64,
    optim_cfg=dict(type="AdamW", lr=1e-3, weight_decay=0.01),
)
