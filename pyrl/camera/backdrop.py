"""A plain rectangle, such as the ground. It fills most of a picture, so it is drawn in closed form."""

import numpy as np

from pyrl.camera import primitives
from pyrl.camera.scene import Body, Lens
from pyrl.camera.shading import Shader, Surface, material_column, surface_rows, textures_of
from pyrl.spaces import Array


def is_backdrop(body: Body) -> bool:
    if len(body) != 1 or body[0].mesh is not primitives.square() or textures_of(body[0].material):
        return False
    return not body[0].is_translucent and bool(
        np.linalg.det(np.reshape(body[0].placement, (3, 4))[:, :3]) > 0
    )


class Backdrop:
    def __init__(self, body: Body, pose: Array) -> None:
        (shape,) = body
        self.labels = shape.labels
        to_world = pose @ np.reshape([*shape.placement, 0, 0, 0, 1], (4, 4))
        self._to_square = np.linalg.inv(to_world)[:3].astype(np.float32)
        self._surface = Surface.of(surface_rows(np.array([material_column(shape.material)], np.float32).T))

    def draw(self, lens: Lens, eye: Array, rays: Array, shader: Shader) -> tuple[Array, Array]:
        """Colours (N, 3) and depths along the world directions `rays` (3, N). Both are 0 for a miss."""
        start, step = self._to_square @ np.append(eye, np.float32(1)), self._to_square[:, :3].dot(rays)
        # From behind, or along a ray that leads away, the depth comes out beyond a limit.
        depth = max(start[2], 0) / np.maximum(-step[2], 1e-20)
        x, y = np.abs(start[:2, None] + step[:2] * depth)
        hit = (np.maximum(x, y) <= 1) & (depth >= lens.near) & (depth <= lens.far)
        depth *= hit
        normal = np.broadcast_to(self._to_square[2, :3, None], rays.shape)
        rgb = shader.shade(self._surface, eye[:, None] + rays * depth, normal, rays)
        rgb[~hit] = 0
        return rgb, depth
