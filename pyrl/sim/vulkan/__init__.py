"""Finding a Vulkan driver that SAPIEN can use."""
