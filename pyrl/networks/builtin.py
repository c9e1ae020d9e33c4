"""Importing this module registers pyrl's own networks."""

from pyrl.networks import actor_critic, cnn, heads, mlp, point_sets, pretrained, resnet, visuomotor  # noqa: F401
from pyrl.networks.pointnet import frameminers, keypoints, model  # noqa: F401
