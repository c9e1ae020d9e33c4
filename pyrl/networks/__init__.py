"""Backbones, encoders and action heads, and the actor and critic that are made of them."""
