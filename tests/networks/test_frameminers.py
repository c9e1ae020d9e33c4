import pytest
import torch

from pyrl.errors import InputError
from pyrl.networks.actor_critic import build_critic
from pyrl.networks.pointnet.frameminers import matrix_to_quaternion, move_poses, quaternion_to_matrix
from tests.networks.helpers import CLOUD, agent_cfg, as_tensors, build_policy, make_spec, pointnet, random_obs

HALF = 0.5**0.5
# A quarter turn about z, then a step along x.
FRAME = torch.tensor([[0.0, -1, 0, 1], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


def frameminers(**options):
    sizes = dict(num_frames=2, vis_feat_dim=16, action_dim="action_shape", robot_state_dim="agent_shape")
    return dict(type="FrameMiners", visual_nn_cfg=pointnet(), **sizes) | options


def test_a_known_pose_in_another_frame():
    quarter_turn_about_x = torch.tensor([[[1, 2, 3, HALF, HALF, 0, 0]]])
    expected = torch.tensor([[[-1, 1, 3, 0.5, 0.5, 0.5, 0.5]]])
    torch.testing.assert_close(move_poses(FRAME[None], quarter_turn_about_x), expected)


def test_quaternions_survive_the_round_trip_half_turns_included():
    torch.manual_seed(0)
    quaternions = torch.nn.functional.normalize(torch.cat([torch.eye(4), torch.randn(100, 4)]), dim=1)
    signs = quaternions.gather(1, quaternions.abs().argmax(1, keepdim=True)).sign()
    torch.testing.assert_close(matrix_to_quaternion(quaternion_to_matrix(quaternions)), quaternions * signs)


def test_goal_poses_replace_the_tail_of_the_state():
    spec = make_spec(CLOUD | {"frame_goal_related_poses": (2, 7)})
    obs = as_tensors(random_obs(spec, 3)) | {"to_frames": FRAME.expand(3, 2, 4, 4)}
    state = build_policy(agent_cfg(frameminers()), spec).actor.encode(obs)[:, -30:]
    assert torch.equal(state[:, :4], obs["state"][:, :4])
    assert torch.equal(
        state[:, -14:], move_poses(obs["to_frames"][:, 1], obs["frame_goal_related_poses"]).flatten(1)
    )


@pytest.mark.parametrize("action_dim", ["action_shape", "2 * action_shape"])
def test_a_q_function_depends_on_every_dimension_of_the_action(action_dim):
    spec = make_spec(CLOUD)
    cfg = dict(
        type="ContinuousCritic", nn_cfg=frameminers(is_critic=True, critic_mode="Q", action_dim=action_dim)
    )
    actions = torch.zeros(3, 2, requires_grad=True)
    build_critic(cfg, spec, takes_actions=True)(as_tensors(random_obs(spec, 3)), actions).sum().backward()
    assert actions.grad.all()
    with pytest.raises(InputError, match="critic_mode='V'"):
        build_critic(cfg, spec)


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(num_frames=3), "this env offers 2 frames"),
        (dict(vis_feat_dim=300), "vis_feat_dim expects an input of width 300, but gets 16"),
        (dict(robot_state_dim=9), "robot_state_dim expects an input of width 9, but gets 30"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        build_policy(agent_cfg(frameminers(**options)), make_spec(CLOUD))
