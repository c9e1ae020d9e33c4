"""Point-cloud networks: PointNet with its kernels for the CPU and the GPU, and others."""
