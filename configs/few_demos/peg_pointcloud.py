# PegInsertionSide from point clouds: clone scripted demonstrations, then refine with DAPG+PPO.
# It is untuned, and has no measured score.
_base_ = "stackcube_pointcloud.py"

env_cfg = dict(env_name="PegInsertionSide-v0")

agent_cfg = dict(
    demo_replay_cfg=dict(record=dict(num=500, noise=0.02)),
    # The hole leaves 3 mm of play, and a noise of 1 is 100 mm.
    actor_cfg=dict(head_cfg=dict(init_log_std=-3.5), optim_cfg=dict(lr=3e-6)),
    critic_cfg=dict(optim_cfg=dict(lr=3e-6)),
)
