# Goes on online from a run of iql_pendulum.py, whose checkpoint --resume-from names. Steps are the env's.
_base_ = ["iql_pendulum.py"]

agent_cfg = dict(type="OnlineIQL")

train_cfg = dict(total_steps=4000, warm_steps=400, n_steps=8, n_updates=8)
rollout_cfg = dict(type="Rollout", num_procs=2)
replay_cfg = dict(type="ReplayMemory", capacity=100_000)
