# SAC on Gymnasium's Pendulum, with the prioritised replay buffer of prioritized_replay.py.
_base_ = ["../configs/sac/pendulum.py"]

custom_imports = dict(imports=["prioritized_replay"])

replay_cfg = dict(type="PrioritizedReplay", alpha=0.6, beta=0.4)
train_cfg = dict(save_replay=True)
