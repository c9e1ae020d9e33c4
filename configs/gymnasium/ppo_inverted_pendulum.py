# PPO with continuous actions, on MuJoCo's InvertedPendulum, which needs pyrl's mujoco extra.
# A return of 950 counts as solved, and 1000 is the most.
_base_ = "../_base_/ppo_gymnasium.py"

env_cfg = dict(env_name="InvertedPendulum-v5")

# Noise is a share of the actions' range, of which balancing uses little.
agent_cfg = dict(actor_cfg=dict(head_cfg=dict(init_log_std=-2)))
# MuJoCo draws with OpenGL, which a server may lack.
eval_cfg = dict(save_video=False)
