"""A ray-casting camera on the CPU, independent of any simulator."""
