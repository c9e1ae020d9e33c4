# PPO with discrete actions, on CartPole. A return of 475 counts as solved, and 500 is the most.
_base_ = "../_base_/ppo_gymnasium.py"

env_cfg = dict(env_name="CartPole-v1")

agent_cfg = dict(actor_cfg=dict(head_cfg=dict(_delete_=True, type="CategoricalHead")))
# CartPole renders with pygame, which pyrl does not install.
eval_cfg = dict(save_video=False)
