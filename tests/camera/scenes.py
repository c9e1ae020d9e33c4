"""Small scenes, and a plain renderer that tests every triangle against every ray."""

import numpy as np
from trimesh.transformations import random_rotation_matrix, translation_matrix

from pyrl.camera import primitives
from pyrl.camera.scene import Lens, Lights, Material, Shape, View, placement
from pyrl.camera.world import World

LENS = Lens.from_fov(33, 25, np.pi / 2, 0.01, 10)
WHITE = Lights(ambient=(1, 1, 1))


def looking_down(height, lens=LENS):
    return View(lens, translation_matrix([0, 0, height]) @ np.diag([1.0, -1, -1, 1]))


def shape(mesh, at=(0, 0, 0), scale=(1, 1, 1), labels=(1, 1), **material):
    return Shape(mesh, Material(**material), placement(translation_matrix(at), scale), labels)


def random_scene(seed):
    """A backdrop and bodies of two shapes, which cross one another, the near plane and the cameras."""
    rng = np.random.default_rng(seed)

    def pose():
        return translation_matrix(rng.uniform(-0.6, 0.6, 3)) @ random_rotation_matrix(rng.random(3))

    def part(label):
        soup = primitives.from_arrays(rng.normal(size=(60, 3)) / 2, np.arange(60))
        mesh = [primitives.cube(), primitives.square(), soup][rng.integers(3)]
        return shape(mesh, rng.uniform(-0.2, 0.2, 3), rng.uniform(0.05, 0.5, 3), (label, label // 2))

    bodies = [(part(2 * index + 2), part(2 * index + 3)) for index in range(6)]
    bodies.append((shape(primitives.square(), scale=(1.5, 0.9, 1), labels=(20, 10)),))
    world = World(bodies, WHITE)
    world.poses[:] = [pose() for _ in bodies]
    off_centre = Lens(20, 31, 14.0, 19.0, 7.3, 20.1, 0.2, 0.9)
    return world, bodies, [View(LENS, pose()), View(off_centre, pose())]


def plain_picture(bodies, poses, view):
    """Depth and the first label of the nearest front face behind each pixel."""
    lens = view.lens
    rows, columns = np.mgrid[0.5 : lens.height, 0.5 : lens.width]
    rays = np.stack([(columns - lens.cx) / lens.fx, (rows - lens.cy) / lens.fy, np.ones_like(rows)], -1)
    depth, label = np.full(rows.shape, np.inf), np.zeros(rows.shape, int)
    for body, pose in zip(bodies, poses, strict=True):
        for part in body:
            matrix = np.linalg.inv(view.pose) @ pose @ np.reshape([*part.placement, 0, 0, 0, 1], (4, 4))
            for a, b, c in (part.mesh.vertices @ matrix[:3, :3].T + matrix[:3, 3])[part.mesh.faces]:
                normal = np.cross(b - a, c - a)
                inside = (rays @ np.cross([a, b, c], [b, c, a]).T <= 0).all(axis=-1)
                distance = normal @ a / (rays @ normal)
                wins = inside & (distance >= lens.near) & (distance <= lens.far) & (distance < depth)
                depth[wins], label[wins] = distance[wins], part.labels[0]
    return np.where(label, depth, 0), label
