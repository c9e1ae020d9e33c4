"""The tuned PointNet as Triton kernels: the CUDA twins of `find_peaks` and `backpropagate`.

The last layer's activations, which are most of them, never reach memory. Products run on the tensor cores
in float16, with each operand scaled to fill that type's range. To be `exact`, an operand is split into a
leading half and a remainder, and three products of the halves give float32's precision. Otherwise the leading
halves alone give TF32's. No kernel uses atomics, so results repeat bit for bit.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from pyrl.networks.pointnet import fused
from pyrl.networks.pointnet.fused import Layer, Peaks

# A hidden layer's weight stays in a program's shared memory, so wider ones are left to torch. The last
# layer may have any width.
WIDEST_HIDDEN = 128
# Bounds the memory of the hidden activations.
POINTS_AT_ONCE = 2**21
# Each kernel's tile and launch options, for GPUs with much shared memory (A100, H100) and for the others.
TILINGS: dict[str, dict[str, dict[str, int]]] = {
    "large": {
        "hidden": dict(ROWS=64, num_warps=4, num_stages=1),
        "search": dict(CHANNELS=128, POINTS=64, num_warps=8, num_stages=2),
        "last_backward": dict(ROWS=64, num_warps=8, num_stages=1),
        "hidden_backward": dict(ROWS=64, num_warps=4, num_stages=1),
    },
    "small": {
        "hidden": dict(ROWS=32, num_warps=4, num_stages=1),
        "search": dict(CHANNELS=64, POINTS=64, num_warps=4, num_stages=2),
        "last_backward": dict(ROWS=16, num_warps=8, num_stages=1),
        "hidden_backward": dict(ROWS=16, num_warps=4, num_stages=1),
    },
}
_LARGE_SHARED_MEMORY = {(8, 0), (9, 0), (10, 0)}
# Programs that loop over tiles. Each of a backward pass writes a partial sum of the weight's gradient.
_FORWARD_PROGRAMS, _BACKWARD_PROGRAMS = 1056, 264
_FLOAT16_TOP = tl.constexpr(2.0**14)


def find_peaks(points: Tensor, layers: Sequence[Layer], with_winners: bool, exact: bool) -> Peaks:
    """Search (B, points, inputs) clouds of float32."""
    *hidden, last = layers
    (clouds, count, _), (channels, inputs) = points.shape, last.weight.shape
    centred, gram = _centred(last)
    standardized = points.new_empty(clouds, channels)
    winners = torch.empty_like(standardized, dtype=torch.int64)
    tiling, at_once = _tiling(points)["search"], max(1, POINTS_AT_ONCE // count)
    for start in range(0, clouds, at_once):
        chunk = slice(start, start + at_once)
        rows = points[chunk].flatten(0, 1).contiguous()
        for layer in hidden[:-1]:
            rows = _run_hidden(rows, layer, exact)
        halves, factors = _searchable(rows, hidden[-1:], gram, last.eps, exact)
        _search[(len(rows) // count * triton.cdiv(channels, tiling["CHANNELS"]),)](
            *(halves, factors, centred, last.gain, standardized[chunk], winners[chunk], count),
            *(inputs, channels, halves.shape[2], min(halves.shape[2], WIDEST_HIDDEN), exact, with_winners),
            **tiling,
        )
    return Peaks(standardized, winners if with_winners else None)


def backpropagate(
    points: Tensor,
    layers: Sequence[Layer],
    winners: Tensor,
    standardized: Tensor,
    grad: Tensor,
    to_points: bool,
    exact: bool,
) -> tuple[Tensor | None, list[Tensor | None]]:
    """As `fused.backpropagate`, on one row for each channel and cloud."""
    *hidden, last = layers
    if not hidden or not all(map(_fits, hidden)):
        return fused.backpropagate(points, layers, winners, standardized, grad, to_points)
    (clouds, count, _), (channels, inputs) = points.shape, last.weight.shape
    places = (winners.T + torch.arange(0, clouds * count, count, device=points.device)).flatten()
    activations = [points.flatten(0, 1).index_select(0, places)]
    for layer in hidden:
        activations.append(_run_hidden(activations[-1], layer, exact))

    centred, gram = _centred(last)
    rows, programs = activations.pop(), min(channels, _BACKWARD_PROGRAMS)
    rows_grad, direct = torch.empty_like(rows), torch.empty_like(centred)
    gram_grads = gram.new_empty(programs, inputs, inputs)
    _last_backward[(programs,)](
        *(rows, centred, gram, last.gain, standardized, grad.contiguous(), rows_grad, direct, gram_grads),
        *(clouds, last.eps, inputs, channels, _padded(inputs), exact),
        **_tiling(points)["last_backward"],
    )
    centred_grad = torch.addmm(direct, centred, gram_grads.sum(0), alpha=-1 / channels)
    grads: list[Any] = [centred_grad - centred_grad.mean(0), (grad * standardized).sum(0), grad.sum(0)]

    tiling = _tiling(points)["hidden_backward"]
    programs = min(triton.cdiv(len(places), tiling["ROWS"]), _BACKWARD_PROGRAMS)
    for layer in reversed(hidden):
        rows, out_grad, (outputs, inputs) = activations.pop(), rows_grad, layer.weight.shape
        rows_grad, partial = torch.empty_like(rows), rows.new_empty(programs, outputs * (inputs + 2))
        _hidden_backward[(programs,)](
            *(rows, layer.weight.contiguous(), layer.gain, layer.bias, out_grad, rows_grad, partial),
            *(len(rows), layer.eps, inputs, outputs, _padded(inputs), _padded(outputs), exact),
            to_points or bool(activations),
            **tiling,
        )
        weight_grad, gain_grad, bias_grad = partial.sum(0).split([outputs * inputs, outputs, outputs])
        grads[:0] = [weight_grad.view(outputs, inputs), gain_grad, bias_grad]
    if not to_points:
        return None, grads
    points_grad = points.new_zeros(points.shape)
    # Unlike index_add_, this sorts and so adds in a fixed order.
    points_grad.flatten(0, 1).index_put_((places,), rows_grad, accumulate=True)
    return points_grad, grads


def _tiling(like: Tensor) -> dict[str, dict[str, int]]:
    is_large = like.is_cuda and torch.cuda.get_device_capability(like.device) in _LARGE_SHARED_MEMORY
    return TILINGS["large" if is_large else "small"]


def _padded(width: int) -> int:
    """Tiles are powers of two, and a product needs at least 16."""
    if width > WIDEST_HIDDEN:
        return triton.cdiv(width, WIDEST_HIDDEN) * WIDEST_HIDDEN
    return max(16, triton.next_power_of_2(width))


def _fits(layer: Layer) -> bool:
    return max(layer.weight.shape) <= WIDEST_HIDDEN


def _centred(last: Layer) -> tuple[Tensor, Tensor]:
    """The weight W whose outputs have mean 0, and the matrix G that gives their variance as h'Gh."""
    centred = (last.weight - last.weight.mean(0)).contiguous()
    return centred, (centred.T @ centred).div_(len(centred))


def _run_hidden(rows: Tensor, layer: Layer, exact: bool) -> Tensor:
    if not _fits(layer):
        product = functional.linear(rows, layer.weight)
        return functional.layer_norm(product, layer.gain.shape, layer.gain, layer.bias, layer.eps).relu_()
    out = rows.new_empty(len(rows), len(layer.weight))
    _launch_hidden(rows, layer, out, None, None, 0.0, exact)
    return out


def _searchable(
    rows: Tensor, hidden: Sequence[Layer], gram: Tensor, eps: float, exact: bool
) -> tuple[Tensor, Tensor]:
    """The last layer's inputs as (rows, 2, padded) halves, and the factors that standardise its outputs."""
    if hidden and _fits(hidden[0]):
        halves = rows.new_empty(len(rows), 2, _padded(len(gram)), dtype=torch.float16)
        factors = rows.new_empty(len(rows))
        _launch_hidden(rows, hidden[0], halves, factors, gram, eps, exact)
        return halves, factors
    rows = _run_hidden(rows, hidden[0], exact) if hidden else rows
    scale = rows.abs().amax(1).clamp_(min=1e-30).div_(_FLOAT16_TOP.value)
    scaled = functional.pad(rows / scale[:, None], (0, _padded(len(gram)) - len(gram)))
    leading = scaled.half()
    variance = torch.linalg.vecdot(rows @ gram, rows).clamp_(min=0)
    return torch.stack([leading, (scaled - leading).half()], dim=1), scale * (variance + eps).rsqrt_()


def _launch_hidden(
    rows: Tensor, layer: Layer, out: Tensor, factors: Any, gram: Any, last_eps: float, exact: bool
) -> None:
    (outputs, inputs), tiling = layer.weight.shape, _tiling(rows)["hidden"]
    _hidden[(min(triton.cdiv(len(rows), tiling["ROWS"]), _FORWARD_PROGRAMS),)](
        *(rows, layer.weight.contiguous(), layer.gain, layer.bias, out, factors, gram),
        *(len(rows), layer.eps, last_eps, inputs, outputs, _padded(inputs), _padded(outputs), exact),
        gram is not None,
        **tiling,
    )


# In the kernels, IN and OUT are a layer's widths, and PAD_IN and PAD_OUT those of its tiles. Sizes that
# change between calls are not specialised on, so that the first-use check runs the very code that trains.


@triton.jit
def _load(
    pointer: tl.tensor, rows: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, PAD: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, PAD)[None, :]
    return tl.load(
        pointer + rows[:, None] * WIDTH + columns, (rows[:, None] < count) & (columns < WIDTH), 0.0
    )


@triton.jit
def _store(
    pointer: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    x: tl.tensor,
    WIDTH: tl.constexpr,
    PAD: tl.constexpr,
) -> None:
    columns = tl.arange(0, PAD)[None, :]
    tl.store(pointer + rows[:, None] * WIDTH + columns, x, (rows[:, None] < count) & (columns < WIDTH))


@triton.jit
def _vector(pointer: tl.tensor, WIDTH: tl.constexpr, PAD: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, PAD)
    return tl.load(pointer + columns, columns < WIDTH, 0.0)[None, :]


@triton.jit
def _split(x: tl.tensor, largest: tl.tensor) -> tuple:
    """x as (leading + remainder) * scale."""
    scale = tl.maximum(largest, 1e-30) / _FLOAT16_TOP
    x *= 1.0 / scale
    leading = x.to(tl.float16)
    return leading, (x - leading.to(tl.float32)).to(tl.float16), scale


@triton.jit
def _split_tile(x: tl.tensor) -> tuple:
    return _split(x, tl.max(tl.max(tl.abs(x), 1), 0))


@triton.jit
def _split_rows(x: tl.tensor) -> tuple:
    """Each row has a scale of its own, so its result does not depend on the rest of the batch."""
    return _split(x, tl.max(tl.abs(x), 1)[:, None])


@triton.jit
def _dot(a: tl.tensor, a_rest: tl.tensor, b: tl.tensor, b_rest: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    if EXACT:  # noqa: SIM108
        product = tl.dot(a, b, tl.dot(a, b_rest, tl.dot(a_rest, b)))
    else:
        product = tl.dot(a, b)
    return product


@triton.jit
def _standardize(z: tl.tensor, eps: tl.tensor, OUT: tl.constexpr, PAD_OUT: tl.constexpr) -> tuple:
    """LayerNorm before its gain and bias, and the inverse deviation of each row."""
    z = tl.where(tl.arange(0, PAD_OUT)[None, :] < OUT, z - (tl.sum(z, 1) / OUT)[:, None], 0.0)
    inverse = tl.rsqrt(tl.sum(z * z, 1) / OUT + eps)[:, None]
    return z * inverse, inverse


@triton.jit(do_not_specialize=["count"])
def _hidden(
    inputs: tl.tensor,
    weight: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    factors: tl.tensor,
    gram: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    last_eps: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    PAD_IN: tl.constexpr,
    PAD_OUT: tl.constexpr,
    EXACT: tl.constexpr,
    SEARCHABLE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Linear, LayerNorm and ReLU. If SEARCHABLE, it writes what `_searchable` describes."""
    columns = tl.arange(0, PAD_OUT)
    w, w_rest, w_scale = _split_tile(_load(weight, columns, OUT, IN, PAD_IN))
    gains, biases = _vector(gain, OUT, PAD_OUT), _vector(bias, OUT, PAD_OUT)
    if SEARCHABLE:
        g, g_rest, g_scale = _split_tile(_load(gram, columns, OUT, OUT, PAD_OUT))
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)
        x, x_rest, x_scale = _split_rows(_load(inputs, rows, count, IN, PAD_IN))
        z = _dot(x, x_rest, tl.trans(w), tl.trans(w_rest), EXACT) * (x_scale * w_scale)
        h = _standardize(z, eps, OUT, PAD_OUT)[0] * gains + biases
        # Unlike a maximum, this lets NaN through.
        h = tl.where(h < 0, 0.0, h)
        if SEARCHABLE:
            leading, rest, scale = _split_rows(h)
            pulled = _dot(leading, rest, tl.trans(g), tl.trans(g_rest), EXACT)
            variance = tl.sum(pulled * h, 1)[:, None] * (scale * g_scale)
            _store(
                factors, rows, count, scale * tl.rsqrt(tl.where(variance < 0, 0.0, variance) + last_eps), 1, 1
            )
            _store(out, 2 * rows, 2 * count, leading, PAD_OUT, PAD_OUT)
            if EXACT:
                _store(out, 2 * rows + 1, 2 * count, rest, PAD_OUT, PAD_OUT)
        else:
            _store(out, rows, count, h, OUT, PAD_OUT)


@triton.jit
def _weight_block(
    weight: tl.tensor,
    channels: tl.tensor,
    signs: tl.tensor,
    first: tl.tensor,
    IN: tl.constexpr,
    K: tl.constexpr,
) -> tuple:
    columns = first + tl.arange(0, K)[None, :]
    return _split_rows(tl.load(weight + channels[:, None] * IN + columns, columns < IN, 0.0) * signs[:, None])


@triton.jit(do_not_specialize=["count"])
def _search(
    halves: tl.tensor,
    factors: tl.tensor,
    weight: tl.tensor,
    gain: tl.tensor,
    standardized: tl.tensor,
    winners: tl.tensor,
    count: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    PAD_IN: tl.constexpr,
    K: tl.constexpr,
    EXACT: tl.constexpr,
    WINNERS: tl.constexpr,
    CHANNELS: tl.constexpr,
    POINTS: tl.constexpr,
) -> None:
    """A program keeps the running maximum of some channels over one cloud."""
    # The programs of a cloud are neighbours, so that they find its points in the cache.
    blocks = tl.cdiv(OUT, CHANNELS)
    cloud = (tl.program_id(0) // blocks).to(tl.int64)
    # Past the end, the last channel and the last point are repeated, which changes no result.
    channels = tl.minimum(tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS), OUT - 1)
    # Under a negative gain, the smallest standardised value wins.
    signs = tl.where(tl.load(gain + channels) < 0, -1.0, 1.0)
    halves += cloud * count * 2 * PAD_IN
    factors += cloud * count
    w, w_rest, w_scale = _weight_block(weight, channels, signs, 0, IN, K)
    best = tl.full([CHANNELS], float("-inf"), tl.float32)
    winner = tl.zeros([CHANNELS], tl.int32)
    spoiled = tl.zeros([POINTS], tl.float32)
    for first in range(0, count, POINTS):
        points = tl.minimum(first + tl.arange(0, POINTS), count - 1)
        tile = halves + points[None, :] * (2 * PAD_IN) + tl.arange(0, K)[:, None]
        y = _dot(w, w_rest, tl.load(tile), tl.load(tile + PAD_IN), EXACT)
        if PAD_IN > K:
            for column in range(K, PAD_IN, K):
                v, v_rest, v_scale = _weight_block(weight, channels, signs, column, IN, K)
                more = _dot(v, v_rest, tl.load(tile + column), tl.load(tile + column + PAD_IN), EXACT)
                y += more * (v_scale / w_scale)
        factor = tl.load(factors + points)
        y *= factor[None, :]
        # A maximum passes over NaN, but a point that has one has it in its factor.
        spoiled += factor * 0
        top = tl.max(y, 1)
        if WINNERS:
            place = tl.min(tl.where(y == top[:, None], tl.arange(0, POINTS)[None, :], POINTS - 1), 1)
            winner = tl.where(top > best, tl.minimum(first + place, count - 1), winner)
        best = tl.where(top > best, top, best)
    best = tl.where(best == float("-inf"), float("nan"), best) + tl.sum(spoiled)
    tl.store(standardized + cloud * OUT + channels, best * signs * tl.reshape(w_scale, [CHANNELS]))
    if WINNERS:
        tl.store(winners + cloud * OUT + channels, winner)


@triton.jit(do_not_specialize=["clouds"])
def _last_backward(
    inputs: tl.tensor,
    weight: tl.tensor,
    gram: tl.tensor,
    gain: tl.tensor,
    standardized: tl.tensor,
    grad: tl.tensor,
    inputs_grad: tl.tensor,
    weight_grad: tl.tensor,
    gram_grads: tl.tensor,
    clouds: tl.tensor,
    eps: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    PAD_IN: tl.constexpr,
    EXACT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The closed form of `fused._LastLayer`. A tile has one channel's winners in several clouds."""
    columns = tl.arange(0, PAD_IN)
    g, g_rest, g_scale = _split_tile(_load(gram, columns, IN, IN, PAD_IN))
    gram_grad = tl.zeros([PAD_IN, PAD_IN], tl.float32)
    for channel in range(tl.program_id(0), OUT, tl.num_programs(0)):
        w, direct = _vector(weight + channel * IN, IN, PAD_IN), tl.zeros([PAD_IN], tl.float32)
        start = tl.cast(channel, tl.int64) * clouds * IN
        for first in range(0, clouds, ROWS):
            rows = first + tl.arange(0, ROWS)
            pairs = rows * OUT + channel
            pair_grad = tl.load(grad + pairs, rows < clouds, 0.0) * tl.load(gain + channel)
            h = _load(inputs + start, rows, clouds, IN, PAD_IN)
            leading, rest, scale = _split_tile(h)
            pulled = _dot(leading, rest, tl.trans(g), tl.trans(g_rest), EXACT) * (scale * g_scale)
            inverse = tl.rsqrt(tl.maximum(tl.sum(pulled * h, 1), 0.0) + eps)
            along = (pair_grad * inverse)[:, None]
            shrink = (pair_grad * tl.load(standardized + pairs, rows < clouds, 0.0) * inverse * inverse)[
                :, None
            ]
            _store(inputs_grad + start, rows, clouds, along * w - shrink * pulled, IN, PAD_IN)
            direct += tl.sum(along * h, 0)
            s, s_rest, s_scale = _split_tile(shrink * h)
            gram_grad += _dot(tl.trans(s), tl.trans(s_rest), leading, rest, EXACT) * (s_scale * scale)
        tl.store(weight_grad + channel * IN + columns, direct, columns < IN)
    _store(gram_grads + tl.program_id(0) * IN * IN, columns, IN, gram_grad, IN, PAD_IN)


@triton.jit(do_not_specialize=["count"])
def _hidden_backward(
    inputs: tl.tensor,
    weight: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    grad: tl.tensor,
    inputs_grad: tl.tensor,
    partial: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    PAD_IN: tl.constexpr,
    PAD_OUT: tl.constexpr,
    EXACT: tl.constexpr,
    TO_INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Runs the layer again. A program's row of `partial` gets its sums for the weight, gain and bias."""
    columns = tl.arange(0, PAD_OUT)
    w, w_rest, w_scale = _split_tile(_load(weight, columns, OUT, IN, PAD_IN))
    gains, biases = _vector(gain, OUT, PAD_OUT), _vector(bias, OUT, PAD_OUT)
    weight_grad = tl.zeros([PAD_OUT, PAD_IN], tl.float32)
    gain_grad, bias_grad = tl.zeros([PAD_OUT], tl.float32), tl.zeros([PAD_OUT], tl.float32)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)
        x, x_rest, x_scale = _split_tile(_load(inputs, rows, count, IN, PAD_IN))
        z = _dot(x, x_rest, tl.trans(w), tl.trans(w_rest), EXACT) * (x_scale * w_scale)
        unit, inverse = _standardize(z, eps, OUT, PAD_OUT)
        d = tl.where(unit * gains + biases > 0, _load(grad, rows, count, OUT, PAD_OUT), 0.0)
        gain_grad += tl.sum(d * unit, 0)
        bias_grad += tl.sum(d, 0)
        d *= gains
        d = (d - (tl.sum(d, 1) / OUT)[:, None] - unit * (tl.sum(d * unit, 1) / OUT)[:, None]) * inverse
        leading, rest, scale = _split_tile(d)
        weight_grad += _dot(tl.trans(leading), tl.trans(rest), x, x_rest, EXACT) * (scale * x_scale)
        if TO_INPUTS:
            _store(
                inputs_grad,
                rows,
                count,
                _dot(leading, rest, w, w_rest, EXACT) * (scale * w_scale),
                IN,
                PAD_IN,
            )
    partial += tl.program_id(0) * OUT * (IN + 2)
    _store(partial, columns, OUT, weight_grad, IN, PAD_IN)
    tl.store(partial + OUT * IN + columns, gain_grad, columns < OUT)
    tl.store(partial + OUT * (IN + 1) + columns, bias_grad, columns < OUT)
