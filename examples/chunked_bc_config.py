# The chunked policy of chunked_bc.py on PickCube, from the simulator's state and scripted demonstrations.
_base_ = ["../configs/_base_/pickcube_state.py", "../configs/_base_/evaluation.py"]

custom_imports = dict(imports=["chunked_bc"])

scale_cfg = dict(sizes="total")

agent_cfg = dict(
    type="HistoryBC",
    obs_steps=2,
    action_steps=4,
    batch_size=256,
    obs_norm=True,
    lr_schedule=dict(type="cosine"),
    demo_replay_cfg=dict(type="ReplayMemory", record=dict(num=400)),
)

train_cfg = dict(total_steps=6000, n_log=500, n_checkpoint=2000)
