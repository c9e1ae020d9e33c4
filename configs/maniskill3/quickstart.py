# ManiSkill3's PickCube from state, in a few minutes on two CPU cores: record, clone, DAPG+PPO, evaluate.
_base_ = ["../_base_/ppo_mlp.py", "../_base_/pickcube_state.py", "../_base_/evaluation.py"]

scale_cfg = dict(sizes="total", schedule="total")

env_cfg = dict(env_name="PickCube-v1")

agent_cfg = dict(
    batch_size=200,
    num_epoch=2,
    clone_cfg=dict(steps=4000, batch_size=128, lr=1e-3),
    demo_replay_cfg=dict(type="ReplayMemory", record=dict(num=200)),
    # Low exploration noise and learning rate, so that PPO does not undo the cloned policy.
    actor_cfg=dict(head_cfg=dict(init_log_std=-2), optim_cfg=dict(lr=3e-5)),
)

train_cfg = dict(total_steps=4000, n_steps=2000)
rollout_cfg = dict(type="Rollout", num_procs="auto", envs_per_proc=2)
