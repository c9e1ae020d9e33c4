# The baseline of offline RL: cloning all of a mixed-quality set.
_base_ = ["../_base_/offline_pendulum.py"]

agent_cfg = dict(type="BC", actor_cfg=dict(head_cfg=dict(type="TanhHead")))
