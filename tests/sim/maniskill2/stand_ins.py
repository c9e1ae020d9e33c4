"""Small assets for the tasks that need a download, laid out and written as the real ones are."""

import json

import numpy as np
import trimesh
from PIL import Image

from pyrl.sim.maniskill2.simulator import registration, sapien

# isort: split
from mani_skill2.agents.base_agent import BaseAgent
from mani_skill2.agents.configs.panda.variants import PandaBucketConfig, PandaStickConfig

MOBILE = "base_pd_joint_vel_arm_pd_joint_vel"
# The corners of a cube's sides, anticlockwise. Corner i has the signs of i's three bits.
_SIDES = [(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)]
_PARTNET_MATERIALS = {
    "wood": "Kd 1 1 1\nKs 0.4 0.4 0.4\nNs 10\nd 1\nmap_Kd ../images/texture_0.jpg",
    "cane": "Kd 1 1 1\nmap_Kd -s 1 1 1 ../images/texture_1.png",
    "glass": "Kd 0.3 0.6 0.9\nd 0.4",
    "steel": "Kd 0.7 0.7 0.75\nillum 2",
}
_BOX = {"min": [-0.04] * 3, "max": [0.04] * 3}


def write_stand_ins(folder):
    """For each kind of asset, the keys of env_cfg that choose it."""
    partnet, root = _write_partnet(folder), dict(asset_root=str(folder))
    _write_scans(folder)
    _write_kit(folder)
    poses = [[0, y, 0.05, 1, 0, 0, 0] for y in (-0.1, 0.1)]
    heap = [dict(model_id="011_fruit", scale=1, pose=pose, rep_pts=[[0, 0, 0.04]]) for pose in poses]
    obstacles = dict(
        obstacles=[dict(half_size=[0.04, 0.04, 0.1], pose=[0.5, 0.2, 0.3, 1, 0, 0, 0])],
        start_qpos=[0, 0.4, 0, -2, 0, 2.4, 0.8, 0.04, 0.04],
        end_pose=[0.4, -0.2, 0.5, 1, 0, 0, 0],
    )
    mobile = dict(partnet, control_mode=MOBILE)
    return {
        "scan": dict(root, env_name="PickSingleYCB-v0"),
        "egad": dict(root, env_name="PickSingleEGAD-v0"),
        "clutter": dict(
            root, env_name="PickClutterYCB-v0", episode_json=_json(folder / "heap.json", [dict(actors=heap)])
        ),
        "kit": dict(root, env_name="AssemblingKits-v0"),
        "obstacles": dict(
            env_name="PandaAvoidObstacles-v0", episode_json=_json(folder / "obstacles.json", [obstacles])
        ),
        "drawer": dict(mobile, env_name="OpenCabinetDrawer-v1", model_ids=["1000", "1001"]),
        "door": dict(mobile, env_name="OpenCabinetDoor-v1", model_ids=["1000"]),
        "chair": dict(mobile, env_name="PushChair-v1", model_ids=["3000"]),
        "bucket": dict(mobile, env_name="MoveBucket-v1", model_ids=["4000"]),
        "faucet": dict(partnet, env_name="TurnFaucet-v0", model_ids=["5000"]),
        "scoop": dict(env_name="ReachWithScoop-v0"),
        "stick": dict(env_name="ReachWithStick-v0"),
    }


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return str(path)


def _json(path, content):
    return _write(path, json.dumps(content))


def _pattern(colour, size):
    """Blotches of one hue."""
    shades = np.random.default_rng(size).uniform(0.4, 1, (8, 8, 1))
    return Image.fromarray((shades * colour).astype(np.uint8)).resize((size, size), Image.NEAREST)


def _ball(radius):
    ball = trimesh.creation.icosphere(2)
    lines = [f"v {x:f} {y:f} {z:f}" for x, y, z in ball.vertices * radius]
    lines += [f"vn {x:f} {y:f} {z:f}" for x, y, z in ball.vertices]
    lines += [f"vt {u:f} {v:f}" for u, v in ball.vertices[:, :2] / 2 + 0.5]
    return (
        "\n".join(lines + ["f " + " ".join(f"{i}/{i}/{i}" for i in face) for face in ball.faces + 1]) + "\n"
    )


def _block(centre, half, two_sided=False):
    """Of quads. ShapeNet, from which PartNet comes, has every face twice, once for each side."""
    signs = np.array(list(np.ndindex(2, 2, 2))) * 2 - 1
    lines = [f"v {x:f} {y:f} {z:f}" for x, y, z in signs * half + centre]
    lines += ["vt 0 0", "vt 1.5 0", "vt 1.5 1", "vt 0 1"]
    for side in _SIDES:
        corners = [f"{corner + 1}/{uv + 1}" for uv, corner in enumerate(side)]
        lines += ["f " + " ".join(each) for each in [corners, corners[::-1]][: 1 + two_sided]]
    return "\n".join(lines) + "\n"


def _write_scans(folder):
    """The scan names its library but no material in it, and that material has nothing but a texture."""
    model = folder / "models" / "011_fruit"
    _write(model / "textured.obj", "mtllib textured.mtl\n" + _ball(0.04))
    _write(model / "textured.mtl", "newmtl material_0\n# shader_type beckmann\nmap_Kd texture_map.png\n")
    _write(model / "collision.obj", _block(0, 0.035))
    _pattern([255, 220, 0], 256).save(model / "texture_map.png")
    _json(folder / "info_pick_v0.json", {"011_fruit": dict(bbox=_BOX, scales=[1.0])})
    _write(folder / "egad_train_set" / "A00_0.obj", _block(0, 0.04))
    _write(folder / "egad_train_set_coacd" / "A00_0.obj", _block(0, 0.04))
    _json(folder / "info_pick_train_v0.json", {"A00_0": dict(bbox=_BOX, scales=[0.8])})


def _write_kit(folder):
    # A concave face, which a fan of triangles from its first corner would overfill.
    outline = [(2, 0), (2, 1), (1, 1), (1, 2), (0, 2), (0, 0)]
    corner = "".join(f"v {x / 25} {y / 25} 0.02\n" for x, y in outline) + "f 1 2 3 4 5 6\n"
    _write(folder / "models" / "visual" / "00.obj", corner)
    _write(folder / "models" / "collision" / "00.obj", _block([0.04, 0.04, 0.01], [0.04, 0.04, 0.01]))
    _write(folder / "kits" / "0.obj", _block(0, [0.1, 0.1, 0.01]))
    _json(folder / "kits" / "0.json", dict(objects=[dict(object_id=0, pos=[0, 0, 0], rot=0)]))
    config = dict(symmetry=[6.28], color=[[0.9, 0.2, 0.6, 1]], object_scale=[1, 1, 1])
    episode = dict(kit=0, spawn_pos=[0, -0.2, 0.01], obj_to_place=0, obj_in_place=[])
    _json(folder / "episodes.json", dict(config=config, episodes=[episode]))


def _write_partnet(folder):
    frame = [
        ("back", "wood", (0.25, 0, 0.5), (0.02, 0.5, 0.5)),
        ("top", "wood", (0, 0, 1.02), (0.27, 0.5, 0.02)),
        ("screen", "cane", (0, 0, 1.3), (0.02, 0.5, 0.25)),
    ]

    def drawer(z):
        front = ("drawer_front", "wood", (0, -0.25, z), (0.22, 0.23, 0.14))
        return "prismatic", (-1, 0, 0), [front, ("handle", "steel", (-0.26, -0.25, z), (0.01, 0.08, 0.01))]

    pane = ("glass", "glass", (-0.24, 0.25, 0.5), (0.01, 0.23, 0.45))
    door = "revolute", (0, 0, 1), [pane, ("handle", "steel", (-0.29, 0.1, 0.5), (0.01, 0.01, 0.08))]
    _write_model(folder / "1000", frame, drawer(0.8), door)
    _write_model(folder / "1001", frame, drawer(0.8), drawer(0.4), door)
    seat = [
        ("seat", "wood", (0, 0, 0.55), (0.3, 0.3, 0.04)),
        ("back", "cane", (0.3, 0, 0.9), (0.02, 0.3, 0.3)),
    ]
    seat += [("arm", "glass", (0, 0.32, 0.75), (0.2, 0.02, 0.1))]
    foot = [("leg", "steel", (0, 0, 0.25), (0.25, 0.25, 0.25))]
    _write_model(folder / "3000", foot, ("revolute", (0, 0, 1), seat))
    walls = [("wall", "wood", (x, 0, 0.15), (0.01, 0.15, 0.15)) for x in (-0.15, 0.15)]
    bail = "revolute", (1, 0, 0), [("handle", "steel", (0, 0, 0.5), (0.15, 0.01, 0.01))]
    _write_model(folder / "4000", [*walls, ("base", "cane", (0, 0, 0.01), (0.15, 0.15, 0.01))], bail)
    lever = "revolute", (0, 0, 1), [("switch", "steel", (-0.05, 0, 0.23), (0.07, 0.015, 0.015))]
    _write_model(folder / "5000", [("spout", "wood", (0, 0, 0.1), (0.03, 0.03, 0.1))], lever)
    resting = dict(position=[0, 0, 0], rotation=[1, 0, 0, 0], initial_qpos=[0])
    faucet = dict(scale=1, offset=[0, 0, 0], semantics=[["link_0", "hinge", "switch"]])
    models = {"1000": dict(scale=0.9), "1001": dict(scale=0.8), "3000": resting, "4000": {}, "5000": faucet}
    return dict(asset_root=str(folder), model_json=_json(folder / "partnet.json", models))


def _write_model(folder, body, *moving):
    """Each part is an OBJ file of its own, whose textures are in a folder beside the files' one."""
    (folder / "images").mkdir(parents=True)
    _pattern([200, 110, 40], 64).save(folder / "images" / "texture_0.jpg", subsampling=0)
    cane = np.array(_pattern([40, 200, 200], 32).convert("RGBA"))
    cane[8:24, 8:24, 3], cane[:4, :, 3] = 0, 100
    Image.fromarray(cane).save(folder / "images" / "texture_1.png")

    def link(name, parts):
        xml = ""
        for index, (part, material, centre, half) in enumerate(parts):
            stem = f"textured_objs/{name}-{index}"
            header = f"mtllib {name}-{index}.mtl\nusemtl {material}\n"
            _write(folder / f"{stem}.obj", header + _block(centre, half, two_sided=material != "glass"))
            _write(folder / f"{stem}.mtl", f"newmtl {material}\n{_PARTNET_MATERIALS[material]}\n")
            _write(folder / f"{stem}.cvx.obj", _block(centre, half))
            xml += (
                f'<visual name="{part}-{index}"><geometry><mesh filename="{stem}.obj"/></geometry></visual>'
            )
            xml += f'<collision><geometry><mesh filename="{stem}.cvx.obj"/></geometry></collision>'
        return f'<link name="{name}">{xml}</link>'

    xml = link("body", body)
    for index, (kind, (x, y, z), parts) in enumerate(moving):
        xml, reach = xml + link(f"link_{index}", parts), 0.4 if kind == "prismatic" else 1.5
        xml += f"""<joint name="joint_{index}" type="{kind}"><parent link="body"/><child link="link_{index}"/>
            <axis xyz="{x} {y} {z}"/><limit lower="0" upper="{reach}"/></joint>"""
    _write(folder / "mobility_cvx.urdf", f'<robot name="partnet">{xml}</robot>')


class _Reach(registration.REGISTERED_ENVS["PickCube-v0"].cls.__mro__[1]):
    """The arm of a soft-body task, which has no gripper, without the particles."""

    def _configure_agent(self):
        self._agent_cfg = self.config()

    def _load_agent(self):
        self.agent = BaseAgent(self._scene, self._control_freq, self._control_mode, config=self._agent_cfg)
        self.tcp = next(x for x in self.agent.robot.get_links() if x.name == self._agent_cfg.ee_link_name)

    def _load_actors(self):
        self._add_ground()

    def _initialize_agent(self):
        self.agent.reset(np.array([0, 0.2, 0, -2, 0, 2.2, 0.8]))
        self.agent.robot.set_pose(sapien.Pose([-0.6, 0, 0]))

    def evaluate(self, **_):
        return dict(success=bool(self.tcp.pose.p[1] > 0.15))

    def compute_dense_reward(self, **_):
        return self.tcp.pose.p[1]


for _name, _config in (("Scoop", PandaBucketConfig), ("Stick", PandaStickConfig)):
    _task = type(f"ReachWith{_name}", (_Reach,), dict(config=_config))
    registration.register_env(f"ReachWith{_name}-v0", max_episode_steps=30, override=True)(_task)
