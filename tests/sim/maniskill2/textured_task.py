"""A task with what the asset-free ones lack: textures, mesh files, a second URDF and a point light."""

from pathlib import Path

import numpy as np
import trimesh
from PIL import Image
from trimesh.visual.material import PBRMaterial

from pyrl.sim.maniskill2.simulator import registration, sapien

_PickCube = registration.REGISTERED_ENVS["PickCube-v0"].cls
_CABINET = """<robot name="cabinet">
  <material name="teal"><color rgba="0 0.5 0.5 1"/></material>
  <link name="body">
    <visual><origin xyz="0 0 0.05" rpy="0.1 0.2 0.3"/><geometry><box size="0.1 0.12 0.1"/></geometry>
      <material name="teal"/></visual>
    <visual><origin xyz="0 0 0.16"/>
      <geometry><mesh filename="ball.stl" scale="0.05 0.03 0.04"/></geometry>
      <material name="teal"/></visual>
    <collision><origin xyz="0 0 0.05"/><geometry><box size="0.1 0.1 0.1"/></geometry></collision>
  </link>
  <link name="door">
    <visual><origin xyz="0 0.06 0"/>
      <geometry><mesh filename="ball.obj" scale="0.01 0.06 0.05"/></geometry></visual>
    <visual><origin xyz="0 0.2 0.12"/>
      <geometry><mesh filename="ball.obj" scale="0.04 0.04 0.04"/></geometry>
      <material name="teal"/></visual>
    <visual name="handle"><origin xyz="0.03 0.1 0"/>
      <geometry><cylinder radius="0.01" length="0.06"/></geometry>
      <material name="gold"><color rgba="0.9 0.6 0.1 1"/></material></visual>
    <collision><geometry><sphere radius="0.01"/></geometry></collision>
  </link>
  <joint name="hinge" type="revolute">
    <parent link="body"/><child link="door"/><origin xyz="0.08 -0.06 0.06"/><axis xyz="0 0 1"/>
    <limit lower="-1" upper="1" effort="1" velocity="1"/>
  </joint>
</robot>"""

# In centimetres, with y up and a node that moves it.
_COLLADA = """<COLLADA xmlns="http://www.collada.org/2005/11/COLLADASchema" version="1.4.1">
<asset><unit name="centimeter" meter="0.01"/><up_axis>Y_UP</up_axis></asset>
<library_images><image id="image"><init_from>tiles.png</init_from></image></library_images>
<library_effects><effect id="effect"><profile_COMMON>
  <newparam sid="surface"><surface type="2D"><init_from>image</init_from></surface></newparam>
  <newparam sid="sampler"><sampler2D><source>surface</source></sampler2D></newparam>
  <technique sid="common"><phong><diffuse><texture texture="sampler" texcoord="UV"/></diffuse>
    <shininess><float>50</float></shininess></phong></technique>
</profile_COMMON></effect></library_effects>
<library_materials><material id="material"><instance_effect url="#effect"/></material></library_materials>
<library_geometries><geometry id="tent"><mesh>
  <source id="xyz"><float_array id="xyzs" count="15">90 0 0 0 120 0 -90 0 0 0 -120 0 0 0 150</float_array>
    <technique_common><accessor source="#xyzs" count="5" stride="3">
    <param name="X" type="float"/><param name="Y" type="float"/><param name="Z" type="float"/>
    </accessor></technique_common></source>
  <source id="uv"><float_array id="uvs" count="6">0 0 1 0 0.5 1</float_array>
    <technique_common><accessor source="#uvs" count="3" stride="2">
    <param name="S" type="float"/><param name="T" type="float"/></accessor></technique_common></source>
  <vertices id="corners"><input semantic="POSITION" source="#xyz"/></vertices>
  <polylist material="skin" count="4"><input semantic="VERTEX" source="#corners" offset="0"/>
    <input semantic="TEXCOORD" source="#uv" offset="1" set="0"/><vcount>3 3 3 3</vcount>
    <p>0 0 1 1 4 2 1 0 2 1 4 2 2 0 3 1 4 2 3 0 0 1 4 2</p></polylist>
</mesh></geometry></library_geometries>
<library_visual_scenes><visual_scene id="scene"><node id="node"><translate>20 0 0</translate>
  <instance_geometry url="#tent"><bind_material><technique_common>
  <instance_material symbol="skin" target="#material"/></technique_common></bind_material></instance_geometry>
</node></visual_scene></library_visual_scenes>
<scene><instance_visual_scene url="#scene"/></scene>
</COLLADA>"""
_PLACES = {
    "ball.obj": [0, 0.2, 0.08],
    "ball.glb": [-0.1, -0.2, 0.1],
    "ball.ply": [0.15, 0.3, 0.1],
    "tent.dae": [-0.05, -0.4, 0.01],
    "plain.obj": [0.1, 0.48, 0.08],
}


def write_assets(folder):
    texels = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    picture = Image.fromarray(texels).resize((32, 24), Image.NEAREST)
    picture.save(folder / "tiles.png")
    ball = trimesh.creation.icosphere(2)
    ball.export(folder / "ball.stl")
    ball.export(folder / "ball.ply")
    uvs = ball.vertices[:, 1:] * 0.8 + 0.4
    lines = ["mtllib ball.mtl", "usemtl tiles"]
    lines += [f"{kind} {x:f} {y:f} {z:f}" for kind in ("v", "vn") for x, y, z in ball.vertices]
    lines += [f"vt {u:f} {v:f}" for u, v in uvs]
    lines += ["f " + " ".join(f"{i}/{i}/{i}" for i in face) for face in ball.faces + 1]
    (folder / "ball.obj").write_text("\n".join(lines) + "\n")
    (folder / "ball.mtl").write_text("newmtl tiles\nKd 0.5 0.5 0.5\nmap_Kd tiles.png\n")
    material = PBRMaterial(baseColorTexture=picture, metallicRoughnessTexture=picture.rotate(180))
    ball.visual = trimesh.visual.TextureVisuals(uv=uvs, material=material)
    scene = trimesh.Scene()
    scene.add_geometry(ball, transform=trimesh.transformations.translation_matrix([0, 0, 1]))
    scene.export(folder / "ball.glb", include_normals=True)
    (folder / "tent.dae").write_text(_COLLADA)
    (folder / "plain.obj").write_text(
        trimesh.creation.icosahedron().export(file_type="obj", include_normals=False)
    )
    (folder / "cabinet.urdf").write_text(_CABINET)


@registration.register_env("TexturedShelf-v0", max_episode_steps=50, override=True)
class TexturedShelf(_PickCube):
    """Its observations have two hands, a goal pose and a joint axis."""

    def __init__(self, *args, assets, **kwargs):
        self.assets = Path(assets)
        super().__init__(*args, **kwargs)

    def _load_actors(self):
        super()._load_actors()
        tiles = self._renderer.create_material()
        tiles.set_diffuse_texture_from_file(str(self.assets / "tiles.png"))
        tiles.roughness, tiles.specular = 0.4, 0.6
        builder = self._scene.create_actor_builder()
        builder.add_box_visual(sapien.Pose([0.1, -0.25, 0.08], [0.8, 0.2, 0.4, 0.4]), [0.05] * 3, tiles)
        builder.add_sphere_visual(sapien.Pose([0.2, -0.1, 0.05]), 0.05, material=tiles)
        builder.add_capsule_visual(sapien.Pose([0.2, 0.1, 0.04]), 0.035, 0.05, material=tiles)
        for name, place in _PLACES.items():
            builder.add_visual_from_file(str(self.assets / name), sapien.Pose(place), [0.07] * 3)
        painted = self._renderer.create_material()
        texels = np.random.default_rng(1).integers(0, 256, (4, 4, 4), dtype=np.uint8) | np.uint8(
            [0, 0, 0, 255]
        )
        painted.set_diffuse_texture(self._renderer.create_texture_from_array(texels))
        builder.add_box_visual(sapien.Pose([0.15, -0.45, 0.05]), [0.05] * 3, material=painted)
        loaded = self._renderer.create_material()
        loaded.set_diffuse_texture(self._renderer.create_texture_from_file(str(self.assets / "tiles.png")))
        builder.add_box_visual(sapien.Pose([-0.3, -0.4, 0.07]), [0.07] * 3, material=loaded)
        builder.build_kinematic("ornaments")

    def _load_articulations(self):
        loader = self._scene.create_urdf_loader()
        loader.fix_root_link, loader.scale = True, 1.2
        self.cabinet = loader.load(str(self.assets / "cabinet.urdf"))

    def _initialize_articulations(self):
        self.cabinet.set_pose(sapien.Pose([-0.2, 0.3, 0]))
        self.cabinet.set_qpos([self._episode_rng.uniform(-0.8, -0.2)])

    def _setup_lighting(self):
        super()._setup_lighting()
        self._scene.add_point_light([0.3, -0.2, 0.6], [0.3, 0.25, 0.15])

    def _get_obs_extra(self):
        poses = {
            "left_tcp_pose": self.agent.finger1_link.pose,
            "right_tcp_pose": self.tcp.pose,
            "goal_pose": sapien.Pose(self.goal_pos, [0.6, 0, 0.8, 0]),
        }
        extra = {name: np.hstack([pose.p, pose.q]) for name, pose in poses.items()}
        return {**extra, "joint_axis": np.array([0.0, 0.0, 1.0]), "door_angle": self.cabinet.get_qpos()}
