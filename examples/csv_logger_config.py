# PPO on CartPole, with the hook of csv_logger.py: the run ends once its episodes last 200 steps.
_base_ = ["../configs/gymnasium/ppo_cartpole.py"]

custom_imports = dict(imports=["csv_logger"])

custom_hooks = [dict(type="CsvLogger", metric="env/lens_mean", stop_at=200)]
