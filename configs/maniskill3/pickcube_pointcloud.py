# The point-cloud quick start on ManiSkill3. Without a GPU, most of its time is the software camera's.
_base_ = "../quickstart.py"

# The one camera sees the cube in a few dozen pixels, so more of them are kept.
env_cfg = dict(env_name="PickCube-v1", n_points=480)

agent_cfg = dict(demo_replay_cfg=dict(record=dict(num=200)))
