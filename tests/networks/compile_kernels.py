"""Compiles PointNet's kernels ahead of time, with the arguments that a real pass gives them, and no GPU.

python -m tests.networks.compile_kernels 90 large
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from pyrl.networks.pointnet import kernels as point_kernels
from pyrl.networks.pointnet.fused import Layer
from pyrl.networks.pointnet.pooling import triton_kernels

TYPES = {torch.float32: "*fp32", torch.float16: "*fp16", torch.int64: "*i64", int: "i32", float: "fp32"}


class Compiler:
    """Takes a kernel's place, and compiles it where it would be launched."""

    def __init__(self, kernel, capability, found):
        self.kernel, self.target, self.found = kernel, GPUTarget("cuda", capability, 32), found

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, num_warps, num_stages, **tile):
        values = dict(zip(self.kernel.arg_names, arguments, strict=False)) | tile
        constants = {name: value for name, value in values.items() if name.isupper() or value is None}
        signature = {
            name: "constexpr" if name in constants else TYPES[getattr(value, "dtype", type(value))]
            for name, value in values.items()
        }
        aligned = {
            (i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind[0] == "*"
        }
        source = ASTSource(self.kernel, signature, constants, aligned)
        options = dict(num_warps=num_warps, num_stages=num_stages)
        self.found.append(triton.compile(source, target=self.target, options=options))


def compile_all(capability, tiling, widths=(6, 64, 128, 512), exact=True):
    found = []
    point_kernels._tiling = lambda like: point_kernels.TILINGS[tiling]
    for name in ("_hidden", "_search", "_last_backward", "_hidden_backward"):
        kernel = getattr(point_kernels, name)
        setattr(point_kernels, name, Compiler(kernel, capability, found))
    pairs = zip(widths, widths[1:], strict=False)
    layers = [Layer(torch.ones(out, size), torch.ones(out), torch.ones(out), 1e-6) for size, out in pairs]
    points, grad = torch.ones(2, 9, widths[0]), torch.ones(2, widths[-1])
    triton_kernels(exact).find_peaks(points, layers, True)
    triton_kernels(exact).backpropagate(points, layers, grad.long(), grad, grad, False)
    return found


if __name__ == "__main__":
    compiled = compile_all(int(sys.argv[1]), sys.argv[2])
    print(json.dumps([(each.name, each.metadata.shared, "mma" in each.asm["ptx"]) for each in compiled]))
