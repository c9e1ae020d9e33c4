import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pyrl.camera import primitives, world
from pyrl.camera.scene import Lens, Lights, Texture
from pyrl.camera.shading import light_rows, shade
from pyrl.camera.solids import outline_of
from pyrl.camera.textures import load_texture, sample_texture
from pyrl.camera.tracing import HIT
from pyrl.camera.world import World
from pyrl.utils.jit import compiler
from tests.camera.scenes import WHITE, looking_down, plain_picture, random_scene, shape

CENTRE = (12, 16)


def photograph(*shapes, lights=WHITE, height=2.0):
    return World([(each,) for each in shapes], lights).photograph([looking_down(height)])[0]


def encoded(linear):
    return int(255 * linear ** (1 / 2.2))


@pytest.mark.parametrize("seed", range(8))
def test_pictures_equal_those_of_a_plain_renderer(seed, monkeypatch):
    monkeypatch.setattr(world, "_BAND_PIXELS", 200)
    scene, bodies, views = random_scene(seed)
    for picture, view in zip(scene.photograph(views), views, strict=True):
        depth, label = plain_picture(bodies, scene.poses, view)
        np.testing.assert_array_equal(picture.labels, np.stack([label, label // 2], -1))
        np.testing.assert_allclose(picture.depth, depth, atol=1e-4)


@settings(max_examples=40)
@given(arrays(np.float32, st.tuples(st.integers(1, 40), st.just(3)), elements=st.floats(-4, 4, width=32)))
def test_an_outline_holds_its_points_even_when_they_are_flat_or_in_line(points):
    directions = primitives.unit(np.random.default_rng(0).normal(size=(300, 3)))
    reach = (directions @ outline_of(points)).max(axis=1)
    assert (reach >= (directions @ points.T).max(axis=1)).all()


def test_a_ball_is_outlined_more_tightly_than_by_its_box():
    assert np.linalg.norm(outline_of(primitives.sphere().vertices), axis=0).max() < 1.3


def test_depth_is_along_the_axis_and_the_sky_is_zero():
    picture = photograph(shape(primitives.square(), labels=(7, 3)))
    # At 2 m, with a focal length of 12.5 pixels, the square reaches 6.25 pixels from the centre.
    covered = np.zeros((25, 33), bool)
    covered[6:19, 10:23] = True
    np.testing.assert_allclose(picture.depth, 2 * covered, atol=1e-6)
    assert (picture.labels[covered] == (7, 3)).all()
    assert not picture.rgb[~covered].any() and not picture.labels[~covered].any()


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("entry", [(0, 3), (2, 3), (slice(3), slice(3))])
def test_a_body_whose_pose_has_blown_up_hides_nothing(value, entry):
    ground, cube = shape(primitives.square()), shape(primitives.cube(), scale=(0.1, 0.1, 0.1))
    scene = World([(ground,), (cube,)], WHITE)
    scene.poses[1][entry] = value
    np.testing.assert_array_equal(scene.photograph([looking_down(2)])[0].depth, photograph(ground).depth)


def test_every_byte_is_the_gamma_of_its_light():
    light = np.linspace(-0.1, 1.1, 20_001, dtype=np.float32)
    materials = np.zeros((len(light), 9), np.float32)
    materials[:, 3] = light
    tables = np.ones((1, 3, 3), np.float32), np.eye(4, dtype=np.float32)[None], light_rows(Lights())
    rgb = shade(np.zeros(len(light), HIT), materials, *tables)
    np.testing.assert_array_equal(rgb[:, 0], np.floor(255 * light.astype(float).clip(0, 1) ** (1 / 2.2)))


def test_an_empty_world_is_all_sky():
    assert not any(image.any() for image in photograph())


def test_a_camera_inside_a_body_sees_out():
    picture = photograph(shape(primitives.cube(), (0, 0, 2), (0.3, 0.3, 0.3)), shape(primitives.square()))
    assert picture.depth[CENTRE] == pytest.approx(2)


@pytest.mark.parametrize("order", [1, -1])
def test_a_two_sided_surface_shows_its_front(order):
    square = primitives.square()
    faces = np.concatenate([square.faces, square.faces[:, ::-1]][::order])
    assert photograph(shape(primitives.from_arrays(square.vertices, faces))).depth[CENTRE] == pytest.approx(
        2, 1e-4
    )


def test_ambient_light_and_emission_add_before_gamma():
    square = shape(primitives.square(), colour=(1, 0.5, 0), emission=(0, 0, 0.1))
    rgb = photograph(square, lights=Lights((0.3, 0.3, 0.3))).rgb[CENTRE]
    assert rgb.tolist() == [encoded(0.3), encoded(0.15), encoded(0.1)]


def test_a_matt_surface_follows_the_cosine_of_a_directional_light():
    sun = Lights(directional=[(np.array([3.0, 0, -4.0]), (1, 1, 1))])
    assert photograph(shape(primitives.square()), lights=sun).rgb[CENTRE][0] == encoded(0.8 / np.pi)


def test_a_point_light_falls_off_with_the_square_of_its_distance():
    lamp = Lights(point=[(np.array([0, 0, 3.0]), (2, 2, 2))])
    assert photograph(shape(primitives.square()), lights=lamp).rgb[CENTRE][0] == encoded(2 / 9 / np.pi)


def test_a_metal_reflects_its_own_colour():
    sun = Lights(directional=[(np.array([0, 0, -1.0]), (1, 1, 1))])
    metal = shape(primitives.square(), colour=(0.8, 0.4, 0.2), metallic=1, roughness=0.8)
    # Straight on, GGX gives reflectance / (4 pi roughness^4).
    expected = [encoded(value / (4 * np.pi * 0.8**4)) for value in (0.8, 0.4, 0.2)]
    np.testing.assert_allclose(photograph(metal, lights=sun).rgb[CENTRE], expected, atol=1)


@pytest.mark.parametrize(
    ("bilinear", "expected"), [(True, [0, 60, 60, 0, 200]), (False, [0, 100, 0, 0, 200])]
)
def test_textures_are_filtered_and_repeat(bilinear, expected):
    texels = np.array([[0, 100], [200, 200]], np.uint8)[..., None].repeat(3, -1)
    texture = Texture(texels, np.arange(256, dtype=np.float32), bilinear)
    uv = np.array([(0.25, 0.25), (0.55, 0.25), (0.25, 0.4), (-0.75, 1.25), (0.5, 0.75)], np.float32).T
    np.testing.assert_allclose(sample_texture(texture, uv)[0], expected, atol=1e-3)


@pytest.mark.parametrize(("opacity", "visibility"), [(0.3, 1), (1, 0.3), (0.6, 0.5)])
def test_a_translucent_surface_has_its_own_depth_and_lets_colour_through(opacity, visibility):
    """The values are SAPIEN's."""
    glass = shape(primitives.square(), (0, 0, 1), (0.2, 0.2, 1), colour=(1, 0, 0), opacity=opacity)
    picture = photograph(replace(glass, visibility=visibility), shape(primitives.square(), colour=(0, 0, 1)))
    np.testing.assert_allclose(picture.rgb[CENTRE], [encoded(0.09), 0, encoded(0.7)], atol=1)
    assert picture.depth[CENTRE] == pytest.approx(1)


def test_clear_texels_are_holes_and_other_texels_are_opaque():
    texels = np.array([[(255, 0, 0, 0)] * 8 + [(255, 0, 0, 100)] * 8], np.uint8)
    cut = shape(primitives.square(), (0, 0, 1), colour_texture=lambda: load_texture(texels))
    picture = photograph(cut, shape(primitives.square(), scale=(2, 2, 1), colour=(0, 0, 1)))
    assert picture.rgb[12, [10, 22]].tolist() == [[0, 0, 255], [255, 0, 0]]
    np.testing.assert_allclose(picture.depth[12, [10, 22]], [2, 1], rtol=1e-5)


@pytest.mark.parametrize("heights", [[0], [1e-6], [0, 0], np.linspace(0.01, 0.1, 20)], ids=len)
def test_holes_show_a_body_that_lies_just_behind_them(heights):
    clear = load_texture(np.zeros((1, 1, 4), np.uint8))
    decals = [shape(primitives.square(), (0, 0, z), colour_texture=lambda: clear) for z in heights]
    below = shape(primitives.square(), colour=(0, 0, 1))
    for shapes in ([below, *decals], [*decals, below]):
        np.testing.assert_array_equal(photograph(*shapes).rgb, photograph(below).rgb)


def test_a_world_cannot_take_its_pointers_to_another_process():
    with pytest.raises(TypeError, match="Embree"):
        pickle.dumps(World([(shape(primitives.square()),)], WHITE))


def test_with_no_folder_for_its_cache_a_function_still_compiles(caplog):
    # Code that has no file has no place for a cache either.
    assert compiler()(eval("lambda x: x + 1"))(1) == 2
    assert "NUMBA_CACHE_DIR" in caplog.text


def test_a_resized_lens_keeps_its_view():
    assert Lens.from_fov(64, 32, 1.0, 0.1, 5).resized(128) == Lens.from_fov(256, 128, 1.0, 0.1, 5)
