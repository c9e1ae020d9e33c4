# GAIL on LiftCube from the simulator's state, with 100 scripted demonstrations.
_base_ = "pickcube_state.py"

env_cfg = dict(env_name="LiftCube-v0")
