import numpy as np
import pytest

from pyrl.camera import points, primitives
from pyrl.camera.points import PointSampler
from pyrl.camera.world import World
from tests.camera.scenes import WHITE, looking_down, random_scene, shape


def whole_cloud(world, views, floor):
    """From whole pictures, in pixel order: rows of position, colour and labels."""
    rows = []
    for picture, (lens, pose) in zip(world.photograph(views), views, strict=True):
        y, x = np.mgrid[0.5 : lens.height, 0.5 : lens.width]
        rays = np.stack([(x - lens.cx) / lens.fx, (y - lens.cy) / lens.fy, np.ones_like(x)], -1)
        xyz = rays * picture.depth[..., None] @ pose[:3, :3].T + pose[:3, 3]
        rows.append(
            np.dstack([xyz, picture.rgb, picture.labels])[(picture.depth > 0) & (xyz[..., 2] > floor)]
        )
    return np.concatenate(rows)


def rows_in(cloud, sample):
    distances = np.abs(np.hstack(sample)[:, None] - cloud).max(axis=2)
    assert distances.min(axis=1).max() < 1e-4
    return distances.argmin(axis=1)


def table():
    """A box that is sunk into the ground, and a ball above it."""
    shapes = [
        shape(primitives.square(), scale=(10, 10, 1)),
        shape(primitives.cube(), (-0.5, 0, 0), (0.4, 0.4, 0.4), labels=(2, 2)),
        shape(primitives.sphere(), (0.5, 0, 0.5), (0.4, 0.4, 0.4), labels=(3, 3)),
    ]
    return World([(each,) for each in shapes], WHITE), [looking_down(2), looking_down(3)]


# The cameras of these scenes are above the floor in some, and under it in others.
@pytest.mark.parametrize("seed", range(6))
def test_a_short_cloud_is_every_point_above_the_floor_in_pixel_order(seed):
    world, _, views = random_scene(seed)
    sample = PointSampler(10_000, -0.2).sample(world, views, np.random.default_rng(0))
    np.testing.assert_allclose(np.hstack(sample), whole_cloud(world, views, -0.2), atol=1e-4)


def test_every_point_is_as_likely_as_any_other_to_be_drawn_and_to_come_first():
    world, views = table()
    cloud, sampler, rng = whole_cloud(world, views, 1e-4), PointSampler(40, 1e-4), np.random.default_rng(0)
    draws = np.array([rows_in(cloud, sampler.sample(world, views, rng)) for _ in range(200)])
    assert all(len(set(draw)) == 40 for draw in draws)
    for rows in (draws, draws[:, :4]):
        share = rows.shape[1] / len(cloud)
        counts = np.bincount(rows.ravel(), minlength=len(cloud))
        assert 0.6 < counts.var() / (len(draws) * share * (1 - share)) < 1.4


@pytest.mark.parametrize("guess", [0.001, 0.9, 50.0])
def test_the_guess_of_how_many_rays_hit_does_not_change_the_sample(guess, monkeypatch):
    world, views = table()
    expected = PointSampler(40, 1e-4).sample(world, views, np.random.default_rng(1))
    monkeypatch.setattr(points, "_FIRST_YIELD", guess)
    sample = PointSampler(40, 1e-4).sample(world, views, np.random.default_rng(1))
    np.testing.assert_allclose(np.hstack(sample), np.hstack(expected), atol=1e-6)


def test_most_pixels_and_all_of_the_ground_get_no_ray():
    world, views = table()
    sampler, rng = PointSampler(40, 1e-4), np.random.default_rng(0)
    sampler.sample(world, views, rng)
    world.rays_cast = 0
    sampler.sample(world, views, rng)
    assert 40 < world.rays_cast < 100


def test_with_nothing_above_the_floor_the_cloud_is_empty():
    world, views = table()
    sample = PointSampler(40, 1.5).sample(world, views, np.random.default_rng(0))
    assert [column.shape for column in sample] == [(0, 3), (0, 3), (0, 2)]
