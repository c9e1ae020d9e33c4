# One cloud policy for three tasks. The state ends with the task's id, and each has its own demonstrations.
_base_ = "chunked_bc.py"

# PickCube's state is the longest, since it has a goal.
env_cfg = dict(env_name=["PickCube-v0", "LiftCube-v0", "StackCube-v0"], pad_tasks=True)

train_cfg = dict(total_steps=20_000)
eval_cfg = dict(num=300)
