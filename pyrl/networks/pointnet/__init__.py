"""Point-cloud networks: PointNet with its fused CPU path and its Triton kernels, and others."""
