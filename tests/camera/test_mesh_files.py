"""The expected materials are those that SAPIEN 2.2.2 reports for the same files."""

import json

import numpy as np
import pytest
import trimesh
from PIL import Image
from trimesh.visual.material import PBRMaterial

from pyrl.camera import caching, primitives
from pyrl.camera.mesh_files import load_shapes
from pyrl.camera.scene import NO_NORMAL_MAPS, Material
from pyrl.camera.textures import TextureFile, load_texture
from pyrl.camera.world import World
from pyrl.errors import InputError
from tests.camera.scenes import WHITE, looking_down

CORNER = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nvt 0 0\nvt 1 0\nvt 0 1\nf 1/1 2/2 3/3\nf 1/1 4/2 2/3\n"


def obj(folder, mtl):
    Image.new("RGB", (2, 2), (10, 128, 30)).save(folder / "plain.png")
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
        ("Kd 0.3\nd 0.25 # glass", Material((0.3, 0, 0), 0.5, opacity=0.25)),
        ("Tr 0.25", Material((0.6, 0.6, 0.6), 0.5, opacity=0.75)),
        ("d 0", Material((0.6, 0.6, 0.6), 0.5)),
        ("norm plain.png", Material((0.6, 0.6, 0.6), 0.5, flaws=(NO_NORMAL_MAPS,))),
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
    assert material.colour_texture().levels[128] == pytest.approx(0.21586, abs=1e-5)
    assert material.roughness_texture().levels[128] == pytest.approx(128 / 255)


def test_gltf_is_metal_by_default_and_packs_roughness_and_metal_in_one_texture(tmp_path):
    material = glb(tmp_path, metallicRoughnessTexture=Image.new("RGB", (2, 2), (10, 128, 30)))
    assert (material.roughness, material.metallic) == (1, 1)
    assert (material.roughness_texture().texels == 128).all() and (
        material.metallic_texture().texels == 30
    ).all()


def test_gltf_keeps_its_opacity_and_names_its_normal_map(tmp_path):
    material = glb(tmp_path, baseColorFactor=[1.0, 1.0, 1.0, 0.4], normalTexture=Image.new("RGB", (2, 2)))
    assert (material.opacity, material.flaws) == (pytest.approx(0.4), (NO_NORMAL_MAPS,))


@pytest.mark.parametrize("present", [True, False])
def test_gltf_finds_an_image_in_another_folder_or_names_it(tmp_path, present):
    box = trimesh.creation.box()
    material = PBRMaterial(baseColorTexture=Image.new("RGB", (2, 2)))
    box.visual = trimesh.visual.TextureVisuals(box.vertices[:, :2], material)
    files = trimesh.exchange.gltf.export_gltf(trimesh.Scene(box), embed_buffers=True)
    tree = {**json.loads(files["model.gltf"]), "images": [{"uri": "../red%20paint.png"}]}
    (tmp_path / "mesh").mkdir()
    (tmp_path / "mesh/a.gltf").write_text(json.dumps(tree))
    if present:
        Image.new("RGB", (2, 2), "red").save(tmp_path / "red paint.png")
    material = load_shapes(tmp_path / "mesh/a.gltf")[0].material
    if present:
        assert material.colour_texture().texels[0, 0].tolist() == [255, 0, 0]
    else:
        assert "paint.png cannot be read" in material.flaws[0]


@pytest.mark.parametrize(
    ("before", "after", "reds"),
    [
        ("mtllib a.mtl", "", [0.2]),
        ("mtllib a.mtl\nusemtl first", "", [0.1]),
        ("usemtl first", "mtllib a.mtl", [0.2]),
        ("mtllib a.mtl\nusemtl unknown", "", [0.6]),
        ("mtllib renamed.mtl\nusemtl first", "", [0.1]),
        ('\ufeffmtllib "a.mtl" \r\nusemtl first ', "", [0.1]),
        ("mtllib a.mtl", "usemtl first\nf -1 -2 -3\nl 1 2", [0.1, 0.2]),
    ],
)
def test_which_material_an_obj_s_faces_get(tmp_path, before, after, reds):
    (tmp_path / "a.mtl").write_text("newmtl first\nKd 0.1 0 0\nnewmtl last\nKd 0.2 0 0")
    (tmp_path / "a.obj").write_text(f"{before}\n{CORNER}{after}")
    assert [shape.material.colour[0] for shape in load_shapes(tmp_path / "a.obj")] == reds


def test_a_missing_material_file_is_named(tmp_path):
    (tmp_path / "a.obj").write_text(f"mtllib absent.mtl\nusemtl a\n{CORNER}")
    assert "absent.mtl does not exist" in load_shapes(tmp_path / "a.obj")[0].material.flaws[0]


@pytest.mark.parametrize(
    "line",
    ["../red 2.png", "..\\red 2.png  ", "-s 2 2 2 -clamp on -imfchan r ../red 2.png", "-bm 1 ../red 2.png"],
)
def test_a_texture_is_found_however_it_is_named_and_is_shared(tmp_path, line):
    Image.new("RGB", (2, 2), "red").save(tmp_path / "red 2.png")
    found = []
    for name in "ab":
        (tmp_path / name).mkdir()
        found.append(obj(tmp_path / name, f"map_Kd {line}").material.colour_texture())
    assert found[0] is found[1] and found[0].texels[0, 0].tolist() == [255, 0, 0]


def test_textures_are_kept_within_a_number_of_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(caching, "_LIMIT", 2 * 8 * 8 * 3)
    files = [TextureFile(tmp_path / f"{index}.png") for index in range(3)]
    for file in files:
        Image.new("RGB", (8, 8)).save(file.path)
    first = [file() for file in files]
    assert files[2]() is first[2] and files[1]() is first[1] and files[0]() is not first[0]


def test_grey_of_16_bits_is_scaled():
    assert (load_texture(np.full((2, 2), 32768, np.uint16)).texels == 128).all()


@pytest.mark.parametrize("first", range(6))
def test_a_concave_face_is_covered_exactly(tmp_path, first):
    outline = np.roll([(2, 0), (2, 1), (1, 1), (1, 2), (0, 2), (0, 0)], first, axis=0)
    (tmp_path / "a.obj").write_text("".join(f"v {x} {y} 0\n" for x, y in outline) + "f 1 2 3 4 5 6")
    mesh = load_shapes(tmp_path / "a.obj")[0].mesh
    areas = primitives.face_normals(mesh.vertices[mesh.faces])[:, 2] / 2
    assert areas.min() >= 0 and areas.sum() == 3


@pytest.mark.parametrize("faces", ["f 1 2 3 4\nf 4 3 2 1", "f 4 3 2 1\nf 1 2 3 4"])
def test_a_two_sided_quad_has_no_gaps(tmp_path, faces):
    (tmp_path / "a.obj").write_text(f"v -3 -3 0\nv 3 -3 0\nv 3 3 0\nv -3 3 0\n{faces}")
    assert World([load_shapes(tmp_path / "a.obj")], WHITE).photograph([looking_down(1)])[0].depth.all()


def test_an_obj_of_lines_alone_draws_nothing(tmp_path):
    (tmp_path / "a.obj").write_text("v 0 0 0\nv 1 0 0\nl 1 2")
    assert load_shapes(tmp_path / "a.obj") == ()


@pytest.mark.parametrize("name", ["a.obj", "a.glb", "a.dae", "a.stl", "a.ply", "absent.obj"])
def test_a_damaged_or_missing_mesh_is_named(tmp_path, name):
    if name.startswith("a."):
        (tmp_path / name).write_text("not a mesh")
    with pytest.raises(InputError, match=name):
        load_shapes(tmp_path / name)


def test_a_missing_texture_is_named_once_it_is_drawn(tmp_path):
    shape = obj(tmp_path, "map_Kd absent.png")
    with pytest.raises(InputError, match="absent.png"):
        World([(shape,)], WHITE)
