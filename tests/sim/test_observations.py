import numpy as np
import pytest

from pyrl.errors import InputError
from pyrl.sim.observations import Cloud, Image, pointcloud_observation, rgbd_observation, sample_cloud
from pyrl.sim.settings import EnvSettings

HALF = np.sqrt(0.5)
AGENT = {
    "qpos": np.array([0.1, 0.2]),
    "qvel": np.array([0.3, 0.4]),
    "base_pose": np.array([-1, 0, 0, 1, 0, 0, 0.0]),
}
# The right hand is turned a quarter about z.
HANDS = {
    "left_tcp_pose": np.array([0, 2, 0, 1, 0, 0, 0.0]),
    "right_tcp_pose": np.array([1, 0, 0, HALF, 0, 0, HALF]),
}
ONE_POINT = Cloud(np.array([[1.0, 1, 1]]), np.array([[9, 8, 7]], np.uint8))


def nested(data, prefix):
    return {name.removeprefix(prefix): data[name] for name in data if name.startswith(prefix)}


def golden_readings(data):
    order = {"agent": ("qpos", "qvel", "base_pose"), "extra": ("tcp_pose", "goal_pos")}
    return {group: {key: data[f"raw/{group}/{key}"] for key in keys} for group, keys in order.items()}


def observe_cloud(extra, cloud=ONE_POINT, agent=AGENT, **keys):
    settings = EnvSettings("Task-v0", **{"n_points": 1, **keys})
    return pointcloud_observation({"agent": agent, "extra": extra}, cloud, settings, np.random.default_rng(0))


def observe_images(extra, images, **keys):
    return rgbd_observation({"agent": AGENT, "extra": extra}, images, EnvSettings("Task-v0", **keys))


def flat_image(value, size=4, segmentation=None):
    return Image(np.full((size, size, 3), value, np.uint8), np.full((size, size, 1), value / 8), segmentation)


class GoldenDraws:
    """Makes the random choices that the reference made."""

    def __init__(self, seed):
        self._state = np.random.RandomState(seed)
        self.uniform = self._state.uniform

    def choice(self, rows, count, replace):
        return rows[self._state.permutation(len(rows))[:count]]


@pytest.mark.parametrize("frame", ["base", "world", "ee"])
def test_point_clouds_equal_the_golden_ones(golden, frame):
    data = np.load(golden / "wrapper_pointcloud.npz")
    counts = {key: int(data[key]) for key in ("n_points", "n_goal_points")}
    rng, xyzw = GoldenDraws(int(data["numpy_seed"])), data["raw/pointcloud/xyzw"]
    cloud = sample_cloud(
        Cloud(xyzw[:, :3], data["raw/pointcloud/rgb"]), xyzw[:, 3] > 0.5, counts["n_points"], rng
    )
    obs = pointcloud_observation(
        golden_readings(data), cloud, EnvSettings("", obs_frame=frame, **counts), rng
    )
    expected = nested(data, f"{frame}/")
    assert obs.keys() == expected.keys() - {"full_xyz"}
    for key, value in obs.items():
        assert value.dtype == (np.uint8 if key == "rgb" else np.float32)
        np.testing.assert_allclose(
            value / 255 if key == "rgb" else value, expected[key], atol=1e-5, err_msg=key
        )


@pytest.mark.parametrize(("prefix", "size"), [("obs/", None), ("obs_img_size_64_48/", (64, 48))])
def test_images_equal_the_golden_ones(golden, prefix, size):
    data = np.load(golden / "wrapper_rgbd.npz")
    images = {name: Image(**nested(data, f"raw/image/{name}/")) for name in ("base_camera", "hand_camera")}
    obs = rgbd_observation(golden_readings(data), images, EnvSettings("", img_size=size))
    expected = nested(data, prefix)
    assert {key: value.dtype for key, value in obs.items()} == {key: expected[key].dtype for key in expected}
    # Resizing truncates, so rounding in the last place can cost a whole step.
    np.testing.assert_allclose(obs["rgb"].astype(int), expected["rgb"], atol=size is not None)
    assert (obs["rgb"] == expected["rgb"]).mean() > 0.99
    np.testing.assert_allclose(obs["depth"], expected["depth"], rtol=1e-3 if size else 0)
    np.testing.assert_allclose(obs["state"], expected["state"], atol=1e-6)


def test_two_hands_and_a_goal_pose_in_the_right_hand_s_frame():
    extra = {**HANDS, "goal_pose": np.array([1, 3, 0, 1, 0, 0, 0.0]), "angle": 0.5}
    extra |= {"joint_axis": np.array([1.0, 0, 0]), "link_pos": np.array([1.0, 0, 5])}
    obs = observe_cloud(extra, obs_frame="ee")
    # Into this frame, (x, y, z) goes to (y, 1 - x, z).
    np.testing.assert_allclose(obs["xyz"], [(1, 0, 1)], atol=1e-6)
    base, right, left, goal = (0, 2, 0), (0, 0, 0), (2, 1, 0), (3, 0, 0)
    # Trained weights depend on the two differences being moved like points.
    goal_minus_right, goal_minus_left, axis, link = (3, 1, 0), (1, 0, 0), (0, -1, 0), (0, 0, 5)
    landmarks = [base, right, left, goal, goal_minus_right, goal_minus_left, axis, link]
    np.testing.assert_allclose(obs["frame_related_states"], landmarks, atol=1e-6)
    poses = [(3, 0, 0, HALF, 0, 0, -HALF), (4, 0, 0, 0, 0, 0, -1), (1, 0, 0, HALF, 0, 0, -HALF)]
    np.testing.assert_allclose(obs["frame_goal_related_poses"], poses, atol=1e-6)
    origins = [(2, 0, 0), (0, 0, 0), (1, -2, 0), (0, -3, 0)]
    np.testing.assert_allclose(obs["to_frames"][:, :3, 3], origins, atol=1e-6)
    state = [0.1, 0.2, 0.3, 0.4, *np.ravel(landmarks), *np.ravel(poses), 0.5]
    np.testing.assert_allclose(obs["state"], state, atol=1e-6)


def test_the_controller_s_state_is_in_image_observations_only():
    agent = {**AGENT, "controller": {"arm": {"target_pose": np.full(7, 77.0)}}}
    assert 77 not in observe_cloud(HANDS, agent=agent)["state"]
    obs = rgbd_observation({"agent": agent, "extra": {}}, {"base_camera": flat_image(1)}, EnvSettings(""))
    assert obs["state"][-7:].tolist() == [77] * 7


def test_ground_and_invalid_points_go_and_a_short_cloud_repeats():
    xyz = np.array([(0, 0, 1), (1, 0, 1e-4), (2, 0, 1), (3, 0, 1)])
    valid, rng = np.array([True, True, False, True]), np.random.default_rng(0)
    cloud = sample_cloud(Cloud(xyz, np.zeros((4, 3), np.uint8)), valid, 5, rng)
    assert observe_cloud({}, cloud, n_points=5)["xyz"][:, 0].tolist() == [1, 4, 1, 4, 1]


def test_an_empty_cloud_keeps_its_shape():
    obs = observe_cloud({}, ONE_POINT.take(np.zeros(0, int)), n_points=3)
    assert obs["xyz"].tolist() == [[1, 0, 0]] * 3 and obs["rgb"].tolist() == [[0, 0, 0]] * 3


@pytest.mark.parametrize(("key", "labels"), [("seg", [[True]]), ("segs", [[5, 6, 0, 0]])])
def test_segmentation_reaches_the_cloud_and_goal_points_belong_to_nothing(key, labels):
    cloud = ONE_POINT._replace(segmentation=np.array(labels))
    obs = observe_cloud({"goal_pos": np.zeros(3)}, cloud, n_goal_points=2)
    assert obs[key].tolist() == labels + [[0] * len(labels[0])] * 2
    assert obs["rgb"][1:].tolist() == [[0, 255, 0]] * 2


def test_cameras_stack_hand_first_and_goal_images_follow_resized():
    images = {"side": flat_image(3), "base_camera": flat_image(2), "hand_camera": flat_image(1)}
    goals = {"target_rgb": np.full((2, 8, 8, 3), 40, np.uint8), "target_depth": np.full((2, 8, 8), 5.0)}
    obs = observe_images({**goals, "target_points": np.ones((9, 4)), "goal": np.full((6, 6), 7.0)}, images)
    assert (obs["rgb"] == np.repeat([1, 2, 3, 40, 40], 3)[:, None, None]).all()
    assert (obs["depth"] == np.array([0.125, 0.25, 0.375, 5, 5, 7])[:, None, None]).all()
    assert (obs["rgb"].shape, obs["depth"].shape, obs["state"].shape) == ((15, 4, 4), (6, 4, 4), (11,))


def test_two_hands_in_an_image_observation():
    obs = observe_images({**HANDS, "goal_pos": np.array([5.0, 5, 5])}, {"base_camera": flat_image(1)})
    expected = [5, 5, 5, *HANDS["right_tcp_pose"], *HANDS["left_tcp_pose"], 4, 5, 5, 5, 3, 5]
    np.testing.assert_allclose(obs["state"][11:], expected, atol=1e-6)


def test_resizing_never_blends_ids():
    ids = np.tile([10, 20, 20, 90], (4, 1))[..., None]
    obs = observe_images({}, {"base_camera": flat_image(1, segmentation=ids)}, img_size=(3, 2))
    assert obs["segs"].tolist() == [[[10, 20, 90]] * 2]


@pytest.mark.parametrize(
    ("observe", "message"),
    [
        (lambda: observe_cloud({}, obs_frame="ee"), "obs_frame is 'ee'.*no tcp_pose"),
        (lambda: observe_cloud(HANDS, n_goal_points=5), "n_goal_points is 5.*no goal"),
        (lambda: observe_images({}, {"a": flat_image(1), "b": flat_image(1, 8)}), "differ in size.*img_size"),
        (lambda: EnvSettings.from_cfg(dict(env_name="", obs_frame="obj")), "obs_frame"),
        (lambda: EnvSettings.from_cfg(dict(env_name="", n_points=1e9)), "n_points.*limit"),
        (lambda: EnvSettings.from_cfg(dict(env_name="", n_goal_points=1e9)), "n_goal_points.*limit"),
        (lambda: EnvSettings.from_cfg(dict(env_name="", img_size=(64, 50_000))), "img_size.*limit"),
    ],
)
def test_what_cannot_be_observed_is_refused(observe, message):
    with pytest.raises(InputError, match=message):
        observe()
