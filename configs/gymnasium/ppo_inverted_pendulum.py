# PPO with continuous actions, on MuJoCo's InvertedPendulum, which needs pyrl's mujoco extra.
# A return of 950 counts as solved, and 1000 is the most.
_base_ = "../_base_/ppo_gymnasium.py"

env_cfg = dict(env_name="InvertedPendulum-v5")

# Exploration noise scales with the action range, and balancing needs only a small part of that range.
agent_cfg = dict(actor_cfg=dict(head_cfg=dict(init_log_std=-2)))
# MuJoCo renders with OpenGL, which a server may lack.
eval_cfg = dict(save_video=False)
