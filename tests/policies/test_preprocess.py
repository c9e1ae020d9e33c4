"""`policy.preprocess` against what training saw, and an export's preprocessing against that."""

from contextlib import closing

import numpy as np
import pytest
import torch

from pyrl.errors import InputError
from pyrl.networks.inputs import point_features
from pyrl.policies.base import Policy
from pyrl.policies.export import export_policy
from pyrl.policies.raw_inputs import RawInputs, sampling_weights
from pyrl.sim.batched_observations import Clouds
from pyrl.sim.make import make_env
from pyrl.sim.point_sampling import PointSampling
from pyrl.spaces import ArraySpec, EnvSpec, leaves
from tests.policies.exported import Exported

CLOUD = dict(obs_mode="pointcloud", obs_frame="ee", n_points=64, n_goal_points=8)
SAMPLED = CLOUD | dict(point_sampling=dict(candidates=256))
REMEMBERED = CLOUD | dict(point_sampling=dict(candidates=256, first_view=24))
CASES = {
    "cloud": CLOUD,
    "sampled cloud": SAMPLED,
    "remembered cloud": REMEMBERED,
    "images": dict(obs_mode="rgbd", img_size=(24, 16)),
    "relative poses": dict(obs_mode="state", relative_poses=True),
}


class Scene:
    """An env's first observation, and the same moment as stock ManiSkill2 and a real robot report it."""

    def __init__(self, **env_cfg):
        with closing(make_env(dict(env_name="PickCube-v0", camera_backend="embree") | env_cfg)) as env:
            self.policy, self.obs = Policy(env.spec), env.reset(3)
            task = env.native
            if env_cfg["obs_mode"] == "state":
                self.raw = task.get_obs()
                return
            inner = env
            while not hasattr(inner, "_camera"):
                inner = getattr(inner, "_inner", None) or inner._env
            self.readings = {"agent": task._get_obs_agent(), "extra": task._get_obs_extra()}
            images = {
                name: dict(rgb=each.rgb, depth=each.depth) for name, each in inner._camera.images().items()
            }
            lenses = task.get_camera_params()
        self.raw = self.readings | {"image": images, "camera_param": lenses}
        half_pixel = np.array([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])
        cameras = {
            name: dict(
                rgb=images[name]["rgb"],
                depth=images[name]["depth"][..., 0],
                intrinsics=lens["intrinsic_cv"] - half_pixel,
                pose=np.linalg.inv(lens["extrinsic_cv"]),
            )
            for name, lens in lenses.items()
        }
        self.real = self.readings | {"cameras": cameras}


@pytest.fixture(scope="module")
def scenes():
    made = {}
    return lambda case: made.get(case) or made.setdefault(case, Scene(**CASES[case]))


def distances(xyz, others):
    return np.linalg.norm(xyz[:, None] - others, axis=2).min(1)


def every_point(scene):
    """Of the whole picture, in the hand's frame."""
    identity = scene.policy.spec.identity | dict(
        n_points=2 * 128 * 128, point_sampling=None, n_goal_points=-1
    )
    obs = {key: entry for key, entry in scene.policy.spec.obs.items() if key != "seg"}
    policy = Policy(EnvSpec(obs, identity=identity, state_names=scene.policy.spec.state_names))
    return policy.preprocess(scene.raw)["xyz"][0]


@pytest.mark.maniskill2
@pytest.mark.parametrize("case", CASES)
def test_preprocess_gives_what_training_saw(scenes, case):
    scene = scenes(case)
    for raw in (scene.raw, getattr(scene, "real", scene.raw)):
        batch = scene.policy.preprocess(raw)
        assert {key: value.shape for key, value in batch.items()} == {
            k: (1, *v.shape) for k, v in scene.obs.items()
        }
        for key in scene.obs.keys() - ({"xyz", "rgb"} if "xyz" in batch else set()):
            np.testing.assert_allclose(batch[key][0], scene.obs[key], rtol=0, atol=1e-6)
        if "xyz" in batch:
            # Other pixels are sampled, but both must lie on the same surfaces, and end with the goal.
            assert distances(scene.obs["xyz"][:64], every_point(scene)).max() < 1e-3
            assert distances(batch["xyz"][0, :64], every_point(scene)).max() < 1e-3
            assert distances(batch["xyz"][0, 64:], scene.obs["xyz"][64:]).max() < 0.03
            assert batch["rgb"][0, 64:].tolist() == [[0, 1, 0]] * 8


@pytest.mark.maniskill2
@pytest.mark.parametrize("case", CASES)
def test_an_exports_preprocessing_is_the_policys(scenes, case):
    scene = scenes(case)
    module = RawInputs(scene.policy, ["hand_camera", "base_camera"] if "cloud" in case else ())
    given = dict(leaves(scene.real if "cloud" in case else scene.raw))
    raw = {
        key: np.array(given.get(key, scene.raw), entry["dtype"])[None] for key, entry in module.inputs.items()
    }
    made, wanted = (
        module({k: torch.from_numpy(v) for k, v in raw.items()})[0],
        scene.policy.preprocess(scene.raw),
    )
    for key in wanted.keys() - ({"xyz", "rgb"} if "cloud" in case else set()):
        np.testing.assert_allclose(
            made[key], wanted[key], rtol=0, atol=1 if key == "rgb" else 2e-3 if key == "depth" else 1e-4
        )
    if "cloud" in case:
        assert distances(made["xyz"][0, :64].numpy(), every_point(scene)).max() < 1e-3
        # A remembered point may also be drawn from the present view.
        assert len(made["xyz"][0].unique(dim=0)) >= (48 if "seg" in made else 72)
        assert made["rgb"][0, 64:].tolist() == [[0, 1, 0]] * 8


class Centre(Policy):
    """Acts with the cloud's mean, and the end of the state."""

    def step(self, obs, state, deterministic):
        return torch.cat([point_features(obs).mean(1), obs["state"][:, -2:]], 1), state


@pytest.mark.slow
@pytest.mark.onnx
@pytest.mark.maniskill2
def test_an_onnx_file_samples_a_real_cameras_points_as_training_did(scenes, tmp_path):
    scene, path = scenes("sampled cloud"), tmp_path / "policy.onnx"
    policy = Centre(scene.policy.spec)
    export_policy(policy, policy.spec, path, RawInputs(policy, list(scene.real["cameras"])))
    batch = {key: np.repeat(np.array(value)[None], 60, 0) for key, value in leaves(scene.real)}
    file = Exported(path)
    exported = np.concatenate([file.act(batch) for _ in range(3)])
    own = np.concatenate([policy.act(policy.preprocess(scene.real)) for _ in range(180)])
    plain = Centre(scenes("cloud").policy.spec)
    uniform = np.concatenate([plain.act(plain.preprocess(scene.real)) for _ in range(20)])
    error = np.abs(exported.mean(0) - own.mean(0)).max()
    # A sample's mean colour deviates by 0.03, so the bound is almost five standard errors.
    assert error < 0.015 < np.abs(uniform.mean(0) - own.mean(0)).max() / 3


class Redness(Policy):
    """Acts with the most red over green among the remembered points, and among the others."""

    def step(self, obs, state, deterministic):
        points = point_features(obs)
        red, is_remembered = points[..., 3] - points[..., 4], points[..., 6]
        return torch.stack([(red * is_remembered).amax(1), (red * (1 - is_remembered)).amax(1)] * 4, 1), state


@pytest.mark.maniskill2
@pytest.mark.parametrize(
    "suffix", [None, ".pt2", pytest.param(".onnx", marks=[pytest.mark.onnx, pytest.mark.slow])]
)
def test_a_deployed_policy_remembers_the_cube_that_its_cameras_have_lost(scenes, suffix, tmp_path):
    scene = scenes("remembered cloud")
    policy, cameras = Redness(scene.policy.spec), scene.real["cameras"]
    grey = scene.real | {"cameras": {k: each | {"rgb": each["rgb"] * 0} for k, each in cameras.items()}}
    if suffix:
        export_policy(policy, policy.spec, path := tmp_path / f"p{suffix}", RawInputs(policy, list(cameras)))

    def sees_red(*episode):
        policy.reset()
        if not suffix:
            return [(policy.act(policy.preprocess(raw))[0, :2] > 0.3).tolist() for raw in episode]
        file = Exported(path)
        batches = ({key: np.array(value)[None] for key, value in leaves(raw)} for raw in episode)
        return [(file.act(batch)[0, :2] > 0.3).tolist() for batch in batches]

    assert sees_red(scene.real, grey) == [[True, True], [True, False]]
    assert sees_red(grey, scene.real) == [[False, False], [False, True]]
    blank = scene.real | {"cameras": {k: each | {"depth": each["depth"] * 0} for k, each in cameras.items()}}
    assert sees_red(blank, scene.real) == [[False, False], [True, True]]


@pytest.mark.parametrize("even_shades", [False, True])
def test_an_exports_sampling_weights_are_trainings(even_shades):
    rng, sampling = np.random.default_rng(0), PointSampling(cell=0.05, even_shades=even_shades)
    xyz, rgb = (
        rng.normal(0, 0.1, (500, 3)).astype(np.float32),
        rng.integers(256, size=(500, 3), dtype=np.uint8),
    )
    clouds = Clouds(torch.tensor(xyz)[None], torch.tensor(rgb)[None], (torch.arange(500) < 400)[None])
    weights = sampling_weights(sampling, clouds, torch.tensor(xyz[:1]))[0]
    np.testing.assert_allclose(weights[:400], sampling.weights(xyz[:400], rgb[:400], xyz[0]), rtol=1e-4)
    assert not weights[400:].any()


@pytest.mark.maniskill2
def test_wrappers_and_task_ids_are_applied():
    wrappers = [
        dict(type="ThinCloud", n_points=16),
        dict(type="RememberPoints", colour=(255, 0, 0), n_points=4),
    ]
    scene = Scene(**CLOUD, extra_wrappers=wrappers)
    assert [scene.policy.preprocess(scene.raw)["xyz"].shape for _ in range(2)] == [(1, 20, 3)] * 2
    with pytest.raises(InputError, match="ThinCloud, RememberPoints"):
        RawInputs(scene.policy)
    scene = Scene(env_name=["PickCube-v0", "LiftCube-v0"], obs_mode="state", pad_tasks=True)
    np.testing.assert_array_equal(
        scene.policy.preprocess(scene.raw, "LiftCube-v0")["state"][0], scene.obs["state"]
    )
    with pytest.raises(InputError, match="trained on PickCube-v0, LiftCube-v0"):
        scene.policy.preprocess(scene.raw)


@pytest.mark.maniskill2
def test_a_robot_may_give_millimetres_holes_and_its_readings_in_any_order(scenes):
    scene = scenes("images")
    cameras = {
        name: dict(rgb=each["rgb"], depth=(each["depth"] * 1000).round().astype(np.uint16))
        for name, each in scene.real["cameras"].items()
    }
    agent = dict(reversed(scene.readings["agent"].items()), temperature=[40.0])
    batch = scene.policy.preprocess(scene.readings | {"agent": agent, "cameras": cameras})
    np.testing.assert_array_equal(batch["state"][0], scene.obs["state"])
    np.testing.assert_allclose(batch["depth"][0], scene.obs["depth"], atol=5e-3)
    scene = scenes("cloud")
    blind = {name: each | {"depth": each["depth"] * np.nan} for name, each in scene.real["cameras"].items()}
    assert np.isfinite(scene.policy.preprocess(scene.real | {"cameras": blind})["xyz"]).all()


@pytest.mark.maniskill2
@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda raw, camera: raw["extra"].pop("goal_pos"), "extra/goal_pos is missing"),
        (lambda raw, camera: raw["agent"].update(qpos=np.zeros(7)), r"agent/qpos has shape \(7,\)"),
        (lambda raw, camera: raw.pop("cameras"), "has no pictures"),
        (lambda raw, camera: camera.pop("pose"), "has no pose"),
        (lambda raw, camera: camera.update(intrinsics=np.zeros((3, 3))), "invertible 3x3"),
        (lambda raw, camera: camera.update(depth=np.ones((4, 4))), "Align the depth"),
        (lambda raw, camera: camera.update(rgb=camera["rgb"] / 255), "uint8"),
    ],
)
def test_a_wrong_observation_is_named(scenes, change, said):
    scene = scenes("cloud")
    camera = dict(scene.real["cameras"]["base_camera"])
    raw = {part: dict(entries) for part, entries in scene.readings.items()} | {"cameras": {"front": camera}}
    change(raw, camera)
    with pytest.raises(InputError, match=said):
        scene.policy.preprocess(raw)


def test_a_gymnasium_observation_is_converted_as_in_training():
    obs = {"rgb": ArraySpec((3, 40, 32), "uint8"), "state": ArraySpec((5,), "float32")}
    policy = Policy(
        EnvSpec(obs, identity={"env_name": "Own-v0"}, state_names={"arm": (0, 2), "mode": (2, 5)})
    )
    pixels = np.random.default_rng(0).integers(256, size=(40, 32, 3), dtype=np.uint8)
    batch = policy.preprocess({"pixels": pixels, "mode": 1, "arm": [0.5, 2]})
    assert batch["state"].tolist() == [[0.5, 2, 0, 1, 0]]
    np.testing.assert_array_equal(batch["rgb"][0], pixels.transpose(2, 0, 1))


def test_a_data_sets_entries_keep_their_names():
    obs = {
        "observation.images.top": ArraySpec((40, 32, 3), "uint8"),
        "observation.state": ArraySpec((2,), "float32"),
    }
    raw = {key: np.ones(entry.shape, entry.dtype) for key, entry in obs.items()}
    batch = Policy(EnvSpec(obs)).preprocess(raw)
    assert {key: value.shape[1:] for key, value in batch.items()} == {k: v.shape for k, v in raw.items()}


@pytest.mark.maniskill2
def test_real_cameras_keep_their_order_and_a_blind_one_is_pointed_out(scenes, caplog):
    scene = scenes("images")
    hand, base = (scene.real["cameras"][name] for name in ("hand_camera", "base_camera"))
    renamed = scene.policy.preprocess(scene.real | {"cameras": {"wrist": hand, "base_camera": base}})
    assert (renamed["rgb"] == scene.policy.preprocess(scene.real)["rgb"]).all()
    cloud = scenes("cloud")
    dark = {name: each | {"depth": 0 * each["depth"]} for name, each in cloud.real["cameras"].items()}
    with caplog.at_level("WARNING", "pyrl"):
        Policy(cloud.policy.spec).preprocess(cloud.real | {"cameras": dark})
    assert "acts blind" in caplog.text
    with pytest.raises(InputError, match="cameras is"):
        cloud.policy.preprocess(cloud.real | {"cameras": [hand]})
