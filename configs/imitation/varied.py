# A cloud policy that ignores looks: each episode has other colours, light, cameras and distractors.
_base_ = "chunked_bc.py"

# Neither grey nor blue, which leaves those to test with.
_colours = [(1, 0, 0), (0, 0.8, 0), (1, 0.8, 0), (1, 0.3, 0), (0.8, 0, 0.6), (0, 0.7, 0.6), (0.3, 0.15, 0.05)]

env_cfg = dict(
    vary=dict(
        colours=_colours,
        light=0.3,
        camera_shift=0.005,
        camera_turn=0.02,
        distractors=1,
        distractor_colours=_colours,
    ),
    # Without colours, the sample is the same for a cube that is as grey as the robot.
    point_sampling=dict(even_colours=False),
)

agent_cfg = dict(obs_aug=dict(colour=0.4, grey=0.3))
