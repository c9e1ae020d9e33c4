"""Renders one frame with SAPIEN 2 or 3 and prints what it found. `probe_vulkan` runs it in a child."""

import ctypes
import importlib
import json
import os
import struct
from importlib.metadata import version
from typing import Any

from pyrl.sim.vulkan.choice import has_gpu_driver, offer_bundled_driver, renderer_options, visible_gpu
from pyrl.spaces import Array

_CPU_DEVICE = 4
_NVIDIA = 0x10DE
_SIZE = 32


def main() -> None:
    offer_bundled_driver()
    devices = _devices()
    colours = _render_with_sapien_2() if version("sapien").startswith("2.") else _render_with_sapien_3()
    # SAPIEN does not say which device it took. It prefers hardware, and NVIDIA's when it is told a GPU.
    is_hardware, _, name = max(devices, key=lambda device: device[:2])
    lit = bool(colours[_SIZE // 2, _SIZE // 2, 0] > 0.2)
    print(json.dumps({"lit": lit, "hardware": is_hardware, "device": name}), flush=True)


def _devices() -> list[tuple[bool, bool, str]]:
    """For each Vulkan device: whether it is hardware, whether it is NVIDIA's, and its name."""
    if not version("sapien").startswith("2."):
        # It brings a loader of its own for machines that have none.
        importlib.import_module("sapien")
    vulkan = ctypes.CDLL(os.environ.get("SAPIEN_VULKAN_LIBRARY_PATH", "libvulkan.so.1"))
    instance, count = ctypes.c_void_p(), ctypes.c_uint32(64)
    # A VkInstanceCreateInfo that is empty but for its type.
    status = vulkan.vkCreateInstance(struct.pack("<I60x", 1), None, ctypes.byref(instance))
    if status != 0:
        raise SystemExit(f"no driver could be started: vkCreateInstance gave {status}")
    handles = (ctypes.c_void_p * count.value)()
    if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0 or not count.value:
        raise SystemExit("the driver offers no device")
    devices = []
    for handle in handles[: count.value]:
        properties = ctypes.create_string_buffer(4096)
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), properties)
        vendor, kind, name = struct.unpack_from("<8xI4xI256s", properties)
        devices.append(
            (kind != _CPU_DEVICE, vendor == _NVIDIA, name.split(b"\0")[0].decode(errors="replace"))
        )
    vulkan.vkDestroyInstance(instance, None)
    return devices


def _render_with_sapien_2() -> Array:
    sapien = importlib.import_module("sapien.core")
    engine, renderer = sapien.Engine(), sapien.SapienRenderer(**renderer_options())
    engine.set_renderer(renderer)
    scene = engine.create_scene()
    return _photograph_lit_box(sapien, scene).get_float_texture("Color")


def _render_with_sapien_3() -> Array:
    sapien = importlib.import_module("sapien")
    devices = [sapien.Device("cuda:0")] if has_gpu_driver(visible_gpu()) else []
    renderer = sapien.render.RenderSystem(*devices)
    scene = sapien.Scene([sapien.physx.PhysxCpuSystem(), renderer])
    return _photograph_lit_box(sapien, scene).get_picture("Color")


def _photograph_lit_box(sapien: Any, scene: Any) -> Any:
    """With no ambient light, the box is black unless the directional one works."""
    builder = scene.create_actor_builder()
    builder.add_box_visual(half_size=[0.5, 0.5, 0.5])
    builder.build_static().set_pose(sapien.Pose([2, 0, 0]))
    scene.set_ambient_light([0, 0, 0])
    scene.add_directional_light([1, 0, 0], [1, 1, 1], shadow=False)
    camera = scene.add_camera("probe", _SIZE, _SIZE, 1.0, 0.1, 10)
    scene.update_render()
    camera.take_picture()
    return camera
