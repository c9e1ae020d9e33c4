# PPO on the simulator of toy_backend.py.
_base_ = ["../configs/_base_/ppo_gymnasium.py"]

custom_imports = dict(imports=["toy_backend"])

env_cfg = dict(env_name="Puck", friction=0.3)
train_cfg = dict(total_steps=20_000)
eval_cfg = dict(save_video=False)
