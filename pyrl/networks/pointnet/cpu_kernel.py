"""The tuned PointNet's forward pass as one compiled loop, for float32 on a CPU.

It rearranges the layers as `fused` does. Half of what a ReLU gives is zero, so each point lists its other
values, and only their columns of the next weight are summed. A dense product cannot skip that work, and
the activations never leave the cache.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from torch import Tensor

from pyrl.networks.pointnet.fused import SMALLEST_GAIN, Layer, Peaks
from pyrl.spaces import Array
from pyrl.utils.jit import compiler

# Outputs that are summed at once. They fill half of AVX2's registers, and their weights the first cache.
_BLOCK = 64
# Points that go through a layer together, to share each block of weights while it is there.
_TILE = 96
_CACHE_LINE = 64

# Sums may be reordered, so that they vectorise, but NaN must come through.
_compiled = compiler(nogil=True, fastmath={"reassoc", "contract", "nsz"})


def find_peaks(points: Tensor, layers: Sequence[Layer], with_winners: bool) -> Peaks:
    """A cloud's result depends on neither its batch nor the number of threads."""
    clouds, folded = points.detach().contiguous().numpy(), []
    scale = np.ones(clouds.shape[2], np.float32)
    for layer in layers:
        weight, gain, bias = (tensor.detach().contiguous().numpy() for tensor in layer.tensors)
        blocks, shift, scale = _fold(weight, gain, bias, scale)
        folded.append((blocks, shift, layer.eps * len(gain)))
    peaks = np.empty((len(clouds), len(gain)), np.float32)
    winners = np.empty(peaks.shape, np.int32)

    def search(part: slice) -> None:
        _search(clouds[part], tuple(folded), peaks[part], winners[part])

    threads = min(torch.get_num_threads(), len(clouds))
    if threads > 1:
        # Several parts each, so that a thread whose core is shared holds nobody up.
        step = math.ceil(len(clouds) / (8 * threads))
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(search, (slice(start, start + step) for start in range(0, len(clouds), step))))
    else:
        search(slice(None))
    peaks *= np.copysign(np.float32(math.sqrt(len(gain))), gain)
    return Peaks(torch.from_numpy(peaks), torch.from_numpy(winners).long() if with_winners else None)


@_compiled
def _fold(weight: Array, gain: Array, bias: Array, input_scale: Array) -> tuple[Array, Array, Array]:
    """The centred weight as (blocks, inputs * _BLOCK), the shift before the ReLU, and the outputs' scale."""
    outputs, inputs = weight.shape
    count = -(-outputs // _BLOCK)
    blocks, mean = _aligned(count, inputs * _BLOCK), np.zeros(inputs, np.float32)
    blocks[-1] = 0
    for output in range(outputs):
        for k in range(inputs):
            mean[k] += weight[output, k]
    for k in range(inputs):
        mean[k] /= outputs
    shift, scale = np.empty(outputs, np.float32), np.empty(outputs, np.float32)
    for output in range(outputs):
        block, lane = divmod(output, _BLOCK)
        sign = math.copysign(np.float32(1), gain[output])
        for k in range(inputs):
            blocks[block, k * _BLOCK + lane] = (weight[output, k] - mean[k]) * input_scale[k] * sign
        scale[output] = max(abs(gain[output]), SMALLEST_GAIN) * math.sqrt(outputs)
        shift[output] = bias[output] / scale[output]
    return blocks, shift, scale


@_compiled
def _search(
    clouds: Array, layers: tuple[tuple[Array, Array, float], ...], peaks: Array, winners: Array
) -> None:
    width = clouds.shape[2]
    for blocks, _, _ in layers:
        width = max(width, len(blocks) * _BLOCK)
    # A row that is a power of two long would put a whole column in one set of the cache.
    sums = _aligned(_TILE, -(-width // _BLOCK) * _BLOCK + _BLOCK // 4)
    values, offsets = np.empty(sums.shape, np.float32), np.empty(sums.shape, np.int32)
    counts = np.empty(_TILE, np.intp)
    for cloud in range(len(clouds)):
        peaks[cloud], winners[cloud] = -np.inf, 0
        for start in range(0, clouds.shape[1], _TILE):
            points = clouds[cloud, start : start + _TILE]
            tile = sums[: len(points)]
            _list(points, points.shape[1], values, offsets, counts)
            for depth in range(len(layers)):
                blocks, shift, floor = layers[depth]
                _multiply(blocks, values, offsets, counts, tile)
                if depth < len(layers) - 1:
                    _activate(tile, shift, floor)
                    _list(tile, len(shift), values, offsets, counts)
                else:
                    _keep_largest(tile, floor, start, peaks[cloud], winners[cloud])


@_compiled
def _list(rows: Array, width: int, values: Array, offsets: Array, counts: Array) -> None:
    """List what is not zero, with the place of its column in a block. It has no branch to mispredict."""
    for point in range(len(rows)):
        count = np.uintp(0)
        for k in range(width):
            value = rows[point, k]
            values[point, count], offsets[point, count] = value, k * _BLOCK
            count += np.uintp(value != 0)
        # `_sum_columns` may read the entries in pairs.
        values[point, count], offsets[point, count], counts[point] = 0, 0, count


@_compiled
def _multiply(blocks: Array, values: Array, offsets: Array, counts: Array, sums: Array) -> None:
    for block in range(len(blocks)):
        for point in range(len(sums)):
            _sum_columns(blocks, block, values, offsets, sums, point, counts[point])  # type: ignore[call-arg]


@_compiled
def _activate(sums: Array, shift: Array, floor: float) -> None:
    for point in range(len(sums)):
        total = np.float32(floor)
        for k in range(len(shift)):
            total += sums[point, k] * sums[point, k]
        factor = np.float32(1) / np.sqrt(total)
        for k in range(len(shift)):
            value = sums[point, k] * factor + shift[k]
            sums[point, k] = np.float32(0) if value < 0 else value


@_compiled
def _keep_largest(sums: Array, floor: float, start: int, best: Array, places: Array) -> None:
    for point in range(len(sums)):
        total = np.float32(floor)
        for k in range(len(best)):
            total += sums[point, k] * sums[point, k]
        factor, place = np.float32(1) / np.sqrt(total), np.int32(start + point)
        for k in range(len(best)):
            value, before = sums[point, k] * factor, best[k]
            # The point's number only grows. A conditional store would be far slower on AMD's processors.
            places[k] = max(places[k], np.int32(place * (value > before)))
            best[k] = np.maximum(before, value)


@_compiled
def _aligned(rows: int, columns: int) -> Array:
    spare = np.empty(rows * columns + _CACHE_LINE // 4, np.float32)
    start = -np.intp(spare.ctypes.data) % _CACHE_LINE // 4
    return spare[start : start + rows * columns].reshape(rows, columns)


@intrinsic
def _sum_columns(
    _: Any, blocks: Any, block: Any, values: Any, offsets: Any, sums: Any, point: Any, count: Any
) -> Any:
    """One block of a point's `sums`: each of its `count` values, times the column at that value's offset.

    It is written as LLVM vectors, since numba would keep the running sums in memory and not in registers.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def start_of(array: int, row: Any) -> Any:
            parts = context.make_array(signature.args[array])(context, builder, arguments[array])
            return builder.gep(parts.data, [builder.mul(row, builder.extract_value(parts.shape, 1))])

        def vector_at(start: Any, offset: Any) -> Any:
            return builder.bitcast(builder.gep(start, [offset]), vector.as_pointer())

        _, block, *_, point, count = arguments
        columns, values, offsets, sums = start_of(0, block), *(start_of(array, point) for array in (2, 3, 4))
        vector, number, flags = ir.VectorType(ir.FloatType(), _BLOCK), count.type, ["contract"]
        # Eight sums must be under way to hide the latency of each, and a block is four of AVX-512's.
        chains = 2 if "+avx512f" in context.codegen().magic_tuple()[2] else 1
        totals = [cgutils.alloca_once_value(builder, vector(None)) for _ in range(chains)]
        with cgutils.for_range_slice(builder, number(0), count, number(chains)) as (first, _):
            for chain, total in enumerate(totals):
                entry = [builder.add(first, number(chain))]
                value, offset = (builder.load(builder.gep(each, entry)) for each in (values, offsets))
                one = builder.insert_element(vector(None), value, number(0))
                copies = builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), _BLOCK)(None))
                product = builder.fmul(copies, builder.load(vector_at(columns, offset), align=4), flags=flags)
                builder.store(builder.fadd(builder.load(total), product, flags=flags), total)
        result = builder.load(totals[0])
        for total in totals[1:]:
            result = builder.fadd(result, builder.load(total))
        builder.store(result, vector_at(sums, builder.mul(block, number(_BLOCK))), align=4)

    return types.void(blocks, block, values, offsets, sums, point, count), generate
