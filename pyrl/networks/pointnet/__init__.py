"""PointNet, its fused CPU path and its Triton kernels."""
