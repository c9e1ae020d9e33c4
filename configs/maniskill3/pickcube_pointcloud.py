# The point-cloud quick start on ManiSkill3. Without a GPU it renders in software, so the run is shorter.
_base_ = "../quickstart.py"

# The one camera sees the cube in a few dozen pixels, so the cloud has more points than in quickstart.py.
env_cfg = dict(env_name="PickCube-v1", n_points=480)

agent_cfg = dict(clone_cfg=dict(steps=1500), demo_replay_cfg=dict(record=dict(num=100)))
train_cfg = dict(total_steps=800, n_steps=400)
eval_cfg = dict(num=20, num_videos=1)
