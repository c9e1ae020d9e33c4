# Table 9 of the ManiSkill2 paper on StackCube, which has no goal position to mark.
_base_ = "pickcube_pointcloud.py"

env_cfg = dict(env_name="StackCube-v0", n_goal_points=-1)
