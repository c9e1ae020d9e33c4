# A new task inherits ppo_dapg.py and changes env_name. LiftCube has no goal position to mark.
_base_ = "ppo_dapg.py"

env_cfg = dict(env_name="LiftCube-v0", n_goal_points=-1)
