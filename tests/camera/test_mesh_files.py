"""The expected materials are those that SAPIEN 2.2.2 reports for the same files."""

import numpy as np
import pytest
import trimesh
from PIL import Image
from trimesh.visual.material import PBRMaterial

from pyrl.camera.mesh_files import Undrawable, load_shapes, load_texture
from pyrl.camera.scene import Material
from pyrl.errors import InputError

CORNER = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nvt 0 0\nvt 1 0\nvt 0 1\nf 1/1 2/2 3/3\nf 1/1 4/2 2/3\n"


def obj(folder, mtl):
    Image.new("RGB", (2, 2), (10, 128, 30)).save(folder / "plain.png")
    Image.new("RGBA", (2, 2)).save(folder / "holes.png")
    (folder / "a.mtl").write_text(f"newmtl a\n{mtl}\n")
    (folder / "a.obj").write_text(CORNER if mtl is None else f"mtllib a.mtl\nusemtl a\n{CORNER}")
    (shape,) = load_shapes(folder / "a.obj")
    return shape


def glb(folder, **material):
    box = trimesh.creation.box()
    box.visual = trimesh.visual.TextureVisuals(box.vertices[:, :2], PBRMaterial(**material))
    box.export(folder / "a.glb")
    return load_shapes(folder / "a.glb")[0].material


@pytest.mark.parametrize(
    ("mtl", "expected"),
    [
        (None, Material((0.6, 0.6, 0.6), 0.5)),
        (
            "Kd .1 .2 .3\nKs 1 1 1\nNs 105\nKe .1 .1 .2",
            Material((0.1, 0.2, 0.3), 0.5, emission=(0.1, 0.1, 0.2)),
        ),
        ("Pr .3\nPm .6\nmap_Bump plain.png", Material((0.6, 0.6, 0.6), 0.5, 0.3, 0.6)),
    ],
)
def test_obj_materials(tmp_path, mtl, expected):
    assert obj(tmp_path, mtl).material == expected


def test_an_obj_without_normals_is_shaded_flat(tmp_path):
    mesh = obj(tmp_path, None).mesh
    np.testing.assert_allclose(mesh.normals[mesh.faces], [[(0, 0, 1)] * 3, [(0, 1, 0)] * 3])


def test_colour_textures_are_srgb_and_others_are_linear(tmp_path):
    material = obj(tmp_path, "map_Kd plain.png\nmap_Pr plain.png").material
    assert material.colour_texture.levels[128] == pytest.approx(0.21586, abs=1e-5)
    assert material.roughness_texture.levels[128] == pytest.approx(128 / 255)


def test_gltf_is_metal_by_default_and_packs_roughness_and_metal_in_one_texture(tmp_path):
    material = glb(tmp_path, metallicRoughnessTexture=Image.new("RGB", (2, 2), (10, 128, 30)))
    assert (material.roughness, material.metallic) == (1, 1)
    assert (material.roughness_texture.texels == 128).all() and (material.metallic_texture.texels == 30).all()


@pytest.mark.parametrize(
    ("load", "feature"),
    [
        (lambda folder: obj(folder, "d 0.5"), "transparent"),
        (lambda folder: obj(folder, "norm plain.png"), "normal maps"),
        (lambda folder: obj(folder, "map_Kd holes.png"), "see-through"),
        (lambda folder: glb(folder, baseColorFactor=[1.0, 1.0, 1.0, 0.5]), "transparent"),
        (lambda folder: glb(folder, normalTexture=Image.new("RGB", (2, 2))), "normal maps"),
    ],
)
def test_what_would_be_drawn_wrong_is_named(tmp_path, load, feature):
    with pytest.raises(Undrawable, match=feature):
        load(tmp_path)


@pytest.mark.parametrize("name", ["a.obj", "a.glb", "a.dae", "a.stl", "a.ply", "absent.obj"])
def test_a_damaged_or_missing_mesh_is_named(tmp_path, name):
    if name.startswith("a."):
        (tmp_path / name).write_text("not a mesh")
    with pytest.raises(InputError, match=name):
        load_shapes(tmp_path / name)


def test_a_missing_texture_is_named(tmp_path):
    with pytest.raises(InputError, match="absent.png"):
        load_texture(tmp_path / "absent.png")
