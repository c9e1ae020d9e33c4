# DDPG on Gymnasium's Pendulum. A return above -200 counts as solved.
_base_ = ["../td3/pendulum.py"]

agent_cfg = dict(type="DDPG", update_coeff=0.01, critic_cfg=dict(num_heads=1))
