"""Importing this module registers pyrl's own networks."""

from pyrl.networks import actor_critic, cnn, frameminers, heads, keypoints, mlp, pointnet, visuomotor  # noqa: F401
