"""Importing this module registers pyrl's own networks."""

from pyrl.networks import actor_critic, cnn, heads, keypoints, mlp, visuomotor  # noqa: F401
from pyrl.networks.pointnet import frameminers  # noqa: F401
from pyrl.networks.pointnet import model as pointnet  # noqa: F401
