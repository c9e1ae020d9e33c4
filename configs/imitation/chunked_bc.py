# Clones action chunks from point clouds, on 10 planned demonstrations that are retraced into 500.
_base_ = ["../_base_/imitation.py"]

agent_cfg = dict(
    type="ChunkedBC",
    action_steps=4,
    batch_size=64,
    optim_cfg=dict(type="AdamW", lr=2e-3, weight_decay=0.01),
)
