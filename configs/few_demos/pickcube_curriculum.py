# pickcube.py, with its first episodes starting from the demonstrations' states.
_base_ = "pickcube.py"

train_cfg = dict(curriculum_cfg=dict(step_size=8, min_episodes=2, success_rate=0.1, hand_over_by=0.2))
