"""Our envs beside stock ones that SAPIEN draws. With `-s`, the figures of docs/cameras.md are printed."""

from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image
from scipy.spatial import KDTree

from pyrl.sim.experts.base import find_expert
from pyrl.sim.maniskill2.cameras import EmbreeCameras
from pyrl.sim.maniskill2.simulator import sapien
from pyrl.sim.observations import GROUND_HEIGHT
from pyrl.sim.vulkan.choice import probe_vulkan
from tests.sim.maniskill2.helpers import OPTIONS, make, marker_pixels, with_goal_in_view

pytestmark = [pytest.mark.vulkan, pytest.mark.slow]

TASKS = ["PickCube-v0", "LiftCube-v0", "StackCube-v0", "PegInsertionSide-v0", "PlugCharger-v0"]
STEPS, STEPS_BETWEEN_PICTURES = 40, 8


@pytest.fixture(scope="module", autouse=True)
def renderer():
    """Lavapipe spends half a minute on the first picture after its last renderer has gone."""
    return sapien.SapienRenderer(offscreen_only=True)


def stock_env(env_name, obs_mode="state", **keys):
    return gym.make(env_name, obs_mode=obs_mode, **{**OPTIONS, **keys}).unwrapped


def scripted(env):
    """Grasps the object where the task has an expert, and otherwise drives the hand into the table."""
    if env.settings.env_name in TASKS[:4]:
        expert = find_expert(env.settings.env_name)(env)
        return lambda: expert.act({}).astype(np.float32)
    rng = np.random.default_rng(0)
    return lambda: (rng.uniform(-0.6, 0.6, 7) + [0, 0, 0.4, 0, 0, 0, 0]).astype(np.float32)


def contacts(task):
    """Sorted, since SAPIEN orders them by their addresses in memory."""
    return sorted(
        (each.actor0.name, each.actor1.name, [point.impulse.tolist() for point in each.points])
        for each in task._scene.get_contacts()
    )


@pytest.mark.parametrize("name", TASKS)
def test_physics_with_no_vulkan_is_the_stock_env_s_bit_for_bit(name):
    ours, stock = make("state", name), stock_env(name)
    first = stock.reset(seed=1, options=dict(reconfigure=True))[0]
    assert (ours.reset(1, exact=True)["state"] == first.astype(np.float32)).all()
    act, fingers_pushed = scripted(ours), False
    for _ in range(STEPS):
        action = act()
        step, (obs, reward, terminated, _, info) = ours.step(action), stock.step(action)
        assert (ours.get_state() == stock.get_state()).all()
        assert (step.obs["state"] == obs.astype(np.float32)).all()
        step.info.pop("strict_success", None)
        np.testing.assert_equal((step.reward, step.terminated, step.info), (reward, terminated, info))
        assert contacts(ours.native) == contacts(stock)
        fingers_pushed |= any("finger" in a + b and np.any(impulses) for a, b, impulses in contacts(stock))
    assert fingers_pushed


class Pixels(NamedTuple):
    rgb: np.ndarray
    depth: np.ndarray
    labels: np.ndarray
    xyz: np.ndarray

    @property
    def kept(self):
        return (self.depth > 0) & (self.xyz[..., 2] > GROUND_HEIGHT)


def pixel_pairs(ours, stock):
    """For each camera, ours and SAPIEN's. Our points go to the world through SAPIEN's matrices."""
    stock.update_render()
    stock.take_picture()
    images = EmbreeCameras(ours.native).images()
    for name, textures in stock.get_images().items():
        image, params, position = images[name], stock.get_camera_params()[name], textures["Position"][..., :3]
        rows, columns = np.indices(position.shape[:2]) + 0.5
        rays = np.dstack([columns, rows, np.ones_like(rows)]) @ np.linalg.inv(params["intrinsic_cv"]).T
        rotation, shift = params["cam2world_gl"][:3, :3], params["cam2world_gl"][:3, 3]
        xyz = rays * image.depth * [1, -1, -1] @ rotation.T + shift
        rgb = np.clip(textures["Color"][..., :3] * 255, 0, 255).astype(int)
        yield (
            Pixels(image.rgb, image.depth[..., 0], image.segmentation, xyz),
            Pixels(rgb, -position[..., 2], textures["Segmentation"], position @ rotation.T + shift),
        )


def compare(keys, camera_cfgs):
    """The pixels of a scripted episode, ours and SAPIEN's, and the distances of our clouds from SAPIEN's."""
    ours = make("pointcloud", **keys, camera_cfgs=camera_cfgs, enable_segmentation=True)
    stock = stock_env(**keys, camera_cfgs={**camera_cfgs, "add_segmentation": True})
    ours.reset(2, exact=True)
    stock.reset(seed=2, options=dict(reconfigure=True))
    act, pairs, distances = scripted(ours), [], []
    for index in range(STEPS):
        action, look = act(), index % STEPS_BETWEEN_PICTURES == 0
        obs = ours.step(action, observe=look).obs
        stock.step(action)
        if look:
            pairs += pixel_pairs(ours, stock)
            cloud = np.concatenate([theirs.xyz[theirs.kept] for _, theirs in pairs[-2:]])
            distances.append(KDTree(cloud - stock.agent.robot.pose.p).query(obs["xyz"])[0])
    sides = [Pixels(*map(np.array, zip(*side, strict=True))) for side in zip(*pairs, strict=True)]
    return *sides, np.array(distances)


OTHER_CAMERAS = dict(
    width=96,
    height=60,
    fov=1.1,
    near=0.04,
    base_camera=dict(p=[0.6, 0.1, 0.3], q=[0, -0.17365, 0, 0.98481], far=1.5),
    hand_camera=dict(hide_link=True),
)


@pytest.mark.parametrize(
    ("name", "camera_cfgs"), [*((name, {}) for name in TASKS), ("shelf", {}), ("shelf", OTHER_CAMERAS)]
)
def test_embree_draws_what_sapien_draws(name, camera_cfgs, shelf):
    ours, theirs, distances = compare(shelf if name == "shelf" else dict(env_name=name), camera_cfgs)
    both, errors = ours.kept & theirs.kept, np.abs(ours.rgb - theirs.rgb)
    shares = {
        "kept pixels": both.sum() / (ours.kept | theirs.kept).sum(),
        "points": (np.linalg.norm(ours.xyz - theirs.xyz, axis=-1)[both] <= 1e-3).mean(),
        "sampled points": (distances <= 1e-3).mean(),
        "depths": np.isclose(ours.depth, theirs.depth, atol=2e-3, rtol=2e-3).mean(),
        "actor ids": (ours.labels == theirs.labels)[..., 1].mean(),
        # Where two boxes of one actor share a face, rounding decides which of them shows.
        "visual ids": (ours.labels == theirs.labels)[..., 0].mean(),
    }
    figures = ", ".join(f"{key} {share:.2%}" for key, share in shares.items())
    print(f"\n{name}: {figures}, colour {errors.mean():.3f}, colour of kept pixels {errors[both].mean():.3f}")
    assert shares.pop("visual ids") >= 0.98
    assert min(shares.values()) >= 0.99 and shares["points"] >= 0.995
    assert errors.mean() <= 3
    # The ground fills most of a picture, and would hide a wrong material in the mean.
    for visual in np.unique(theirs.labels[..., 0]):
        pixels = (theirs.labels[..., 0] == visual) & (ours.labels[..., 0] == visual)
        assert pixels.sum() < 50 or errors[pixels].mean() <= 3, f"visual {visual}"


@pytest.mark.parametrize(
    "kind",
    ["scan", "egad", "clutter", "kit", "obstacles", "drawer", "door", "chair", "bucket", "faucet", "scoop"],
)
def test_embree_draws_and_films_each_kind_of_asset_as_sapien_does(kind, stand_ins, tmp_path):
    cameras = dict(width=128, height=96, add_segmentation=True)
    keys = dict(stand_ins[kind], camera_cfgs=cameras, render_camera_cfgs=dict(width=192, height=192))
    ours, stock = make("rgbd", **keys), stock_env(**keys, render_mode="rgb_array")
    ours.reset(3, exact=True)
    stock.reset(seed=3, options=dict(reconfigure=True))
    # Filming comes first, so that a marker that stayed would show in the cameras.
    frames = ours.render(192), stock.render()
    pairs = list(pixel_pairs(ours, stock))
    rows = [
        [frame, *(np.pad(x.rgb, ((0, 96), (0, 0), (0, 0))) for x in side)]
        for frame, *side in zip(frames, *pairs, strict=True)
    ]
    Image.fromarray(np.vstack([np.hstack(row) for row in rows]).astype(np.uint8)).save(
        tmp_path / f"{kind}.png"
    )

    mine, theirs = (Pixels(*map(np.array, zip(*side, strict=True))) for side in zip(*pairs, strict=True))
    errors, same = np.abs(mine.rgb - theirs.rgb), (mine.labels == theirs.labels).all(axis=-1)
    film_errors = np.abs(frames[0].astype(int) - frames[1]).max(axis=-1)
    depths = np.isclose(mine.depth, theirs.depth, atol=2e-3, rtol=2e-3).mean()
    film = (film_errors <= 8).mean()
    print(
        f"\n{kind}: ids {same.mean():.2%}, depths {depths:.2%}, colour {errors.mean():.3f}, film {film:.2%}"
    )
    assert min(same.mean(), depths, film) >= 0.998
    for visual in np.unique(theirs.labels[..., 0]):
        pixels = (theirs.labels[..., 0] == visual) & same
        assert pixels.sum() < 20 or errors[pixels].mean() <= 3, f"visual {visual}"
    # A marker is too small to count in the shares above.
    green = [((frame[..., 1] - frame[..., ::2].max(axis=-1).astype(int)) > 15).sum() for frame in frames]
    assert abs(green[0] - green[1]) <= 2 + green[1] / 10
    assert green[1] > 0 or kind not in ("scan", "egad", "clutter", "obstacles")


def test_the_vulkan_backend_gives_the_stock_env_s_images_and_points():
    stock = stock_env("PickCube-v0", "image")
    textures = stock.reset(seed=4)[0]["image"]
    rgbd, cloud = (make(mode, camera_backend="vulkan").reset(4) for mode in ("rgbd", "pointcloud"))
    for index, name in enumerate(["hand_camera", "base_camera"]):
        rgb = np.clip(textures[name]["Color"][..., :3] * 255, 0, 255).astype(np.uint8)
        assert (rgbd["rgb"][3 * index : 3 * index + 3] == rgb.transpose(2, 0, 1)).all()
        assert (rgbd["depth"][index] == -textures[name]["Position"][..., 2].astype(np.float16)).all()
    embree = make("pointcloud", n_points=5000).reset(4)
    distances, rows = KDTree(embree["xyz"]).query(cloud["xyz"])
    assert (distances < 1e-3).mean() >= 0.99
    assert np.abs(cloud["rgb"].astype(int) - embree["rgb"][rows]).mean() <= 3


@pytest.mark.parametrize("mode", ["state", "rgbd"])
def test_vulkan_films_the_marker_and_keeps_it_out_of_observations(mode):
    small = dict(render_camera_cfgs=dict(width=96, height=96))
    env, embree = make(mode, camera_backend="vulkan", **small), make(mode)
    for each in (env, embree):
        (with_goal_in_view if mode == "rgbd" else lambda env: env.reset(0))(each)
    frame = env.render(96)
    assert marker_pixels(frame) > 10 and np.abs(frame.astype(int) - embree.render(96)).mean() <= 3
    if mode == "rgbd":
        assert (
            marker_pixels(env.step(np.zeros(7, np.float32)).obs["rgb"].reshape(2, 3, -1).swapaxes(1, 2)) == 0
        )


def test_a_plain_gym_make_is_the_same_before_and_after_one_of_our_envs():
    def plain_pictures(env):
        textures = env.reset(seed=0, options=dict(reconfigure=True))[0]["image"]
        assert type(env._scene) is sapien.Scene
        assert isinstance(env.obj.get_visual_bodies()[0], sapien.RenderBody)
        assert marker_pixels(255 * textures["base_camera"]["Color"][..., :3]) == 0
        return np.array([camera["Color"] for camera in textures.values()])

    older = stock_env("PickCube-v0", "image")
    expected = plain_pictures(older)
    ours = make("rgbd")
    first = ours.reset(0, exact=True)["rgb"]
    for env in (older, stock_env("PickCube-v0", "image")):
        assert (plain_pictures(env) == expected).all()
    assert (ours.reset(0, exact=True)["rgb"] == first).all()


def test_the_probe_finds_a_driver_that_draws_with_light():
    report = probe_vulkan(None, time_limit=600)
    assert report.works and report.lit and report.hardware == ("llvmpipe" not in report.device)
