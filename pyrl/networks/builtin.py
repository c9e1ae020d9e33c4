"""Importing this module registers pyrl's own networks."""

from pyrl.networks import actor_critic, cnn, heads, mlp, visuomotor  # noqa: F401
from pyrl.networks.pointnet import frameminers, keypoints, model  # noqa: F401
