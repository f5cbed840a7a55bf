"""For each fused op, the Triton program that computes it, with its arguments and its block sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import isqrt, prod
from typing import Any

import torch

from runner.codegen.kernels.cuda.launch import FUNCTIONS, Dynamic, Launch
from runner.codegen.kernels.emitter import ceil_div
from runner.codegen.kernels.executable import KernelKey
from runner.core import schedules
from runner.core.schedules import Knobs, Setting
from runner.core.targets.cuda import CudaTarget
from runner.graph.ops.attention import FILL, Attention
from runner.graph.ops.convolution import Convolution
from runner.graph.ops.depthwise import Depthwise
from runner.graph.ops.epilogue import RESULT, Epilogue
from runner.graph.ops.float8 import Float8Linear, Float8Rows
from runner.graph.ops.fused import FusedOp
from runner.graph.ops.linear import Linear
from runner.graph.ops.normalization import LayerNorm, RmsNorm
from runner.graph.ops.pooling import MaxPool
from runner.graph.ops.window import Window
from runner.graph.sizes import Size, fixed, least
from runner.graph.views import View

Planned = tuple[Launch, Size]
"""With the number of programs in its grid."""

_ELEMENTS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int8: "fp8e4nv"}
# Largest first. Without tensor cores, the larger ones would not fit the registers.
_TILES = ((128, 256), (128, 128), (64, 128), (64, 64), (64, 32), (32, 32), (16, 32))
_LARGEST_PLAIN_TILE = 128 * 128
_BUSY_PROGRAMS = 96
_USUAL_ROWS = 1024
_SMALLEST_DOT = 16
_MOST_LINES = 2048
# The longest sums that go into one running total. On tensor cores, the operands' own rounding is the larger error.
_SERIAL_KEYS = 512
_SERIAL_DEPTH = 4096
_SERIAL_DEPTH_ON_TENSOR_CORES = 32768


def of(use: KernelKey, target: CudaTarget, knobs: Knobs) -> Planned:
    launch, programs = _PLANNERS[type(use.op)](use.op, use, target, knobs)
    return replace(launch, constants=launch.constants | {"CHAINED": target.is_hopper}), programs


def _linear(op: Linear, use: KernelKey, target: CudaTarget, knobs: Knobs) -> Planned:
    return _product(op, use, target, knobs, op.rows, op.columns, op.depth, 1, None)


def _float8_linear(op: Float8Linear, use: KernelKey, target: CudaTarget, knobs: Knobs) -> Planned:
    return _product(op, replace(use, gemm_dtype="float8"), target, knobs, op.rows, op.columns, op.depth, 1, None)


def _float8_rows(op: Float8Rows, use: KernelKey, target: CudaTarget, knobs: Knobs) -> Planned:
    (x, out), block = (_ELEMENTS[dtype] for dtype in use.dtypes), min(_block(op.depth), 4096)
    constants, warps = {"DEPTH": op.depth, "BLOCK": block}, knobs("warps", max(1, min(8, block // 512)), (1, 2, 4, 8))
    return Launch("float8_rows", {"x": x, "out": out}, {}, constants, use.is_aligned, warps), op.rows


def _convolution(op: Convolution, use: KernelKey, target: CudaTarget, knobs: Knobs) -> Planned:
    window, groups = op.window, op.groups
    geometry = (window.pixels, op.filters // groups, op.channels // groups, groups)
    return _product(op, use, target, knobs, *geometry, None if window.is_pointwise else window)


def _attention(op: Attention, use: KernelKey, target: CudaTarget, knobs: Knobs) -> Planned:
    batch, heads, queries, features = op.query.shape
    keys, outputs = op.value.shape[2:]
    blocks = _block(fixed(features)), _block(fixed(outputs))
    tile = (64 if use.gemm_dtype != "float32" else 32) if max(blocks) <= 128 else _SMALLEST_DOT
    rows, columns = (
        knobs(name, min(tile, _block(_usual(size))), (min(n, _block(_usual(size))) for n in (16, 32, 64, 128)))
        for name, size in (("query_block", queries), ("key_block", keys))
    )
    views = {"q_at": op.query, "k_at": op.key, "v_at": op.value, "mask_at": op.mask}
    q, k, v, *mask, out = (_ELEMENTS[dtype] for dtype in use.dtypes)
    launch = Launch(
        "attention",
        {"q": q, "k": k, "v": v, "masks": mask, "out": out},
        _sizes(heads=heads, queries=queries, keys=keys, **{name: _layout(view, heads) for name, view in views.items()}),
        {"FEATURES": features, "OUTPUTS": outputs, "SCALE": op.scale, "CAUSAL": op.causal, "PRODUCTS": use.gemm_dtype}
        | {"FILLS": [FILL] * op.fills, "GUARDED": op.is_guarded}
        | {"SPAN": _span(keys, columns, _SERIAL_KEYS) if use.gemm_dtype == "float32" else 0}
        | {"QUERY_BLOCK": rows, "KEY_BLOCK": columns, "FEATURE_BLOCK": blocks[0], "OUTPUT_BLOCK": blocks[1]},
        use.is_aligned,
        warps=knobs("warps", 4, (2, 8)),
        stages=knobs("stages", 2, (1, 3)),
    )
    return launch, batch * heads * ceil_div(queries, rows)


def _layer_norm(op: LayerNorm, use: KernelKey, target: CudaTarget, knobs: Knobs) -> Planned:
    x, *operands, out = (_ELEMENTS[dtype] for dtype in use.dtypes)
    block = min(_block(op.columns), 4096)
    launch = Launch(
        "layer_norm",
        {"x": x, "operands": operands, "out": out},
        _sizes(row_strides=_row_strides(op.epilogue)),
        {"COLUMNS": op.columns, "EPSILON": op.epsilon, "CENTRED": op.is_centred}
        | {"EPILOGUE": _program(op.epilogue), "BLOCK": block, "SPAN": block * _span(op.columns // block, 1, 32)},
        use.is_aligned,
        warps=knobs("warps", max(1, min(8, block // 256)), (1, 2, 4, 8)),
    )
    return launch, op.rows


def _slide(op: Depthwise | MaxPool, use: KernelKey, target: CudaTarget, knobs: Knobs) -> Planned:
    x, *rest, out = (_ELEMENTS[dtype] for dtype in use.dtypes)
    epilogue, channels = getattr(op, "epilogue", Epilogue()), min(64, _block(op.channels))
    pixels = 1024 // channels
    launch = Launch(
        "slide",
        {"x": x, "taps": rest[:1], "operands": rest[1:], "out": out},
        _sizes(rows=op.window.pixels, image=_image(op.window), row_strides=_row_strides(epilogue)),
        {"CHANNELS": op.channels, "WINDOW": _window(op.window), "EPILOGUE": _program(epilogue)}
        | {"HEIGHT": pixels, "WIDTH": channels},
        use.is_aligned,
    )
    return launch, ceil_div(op.window.pixels, pixels) * ceil_div(op.channels, channels)


_PLANNERS: Mapping[type[FusedOp], Callable[[Any, KernelKey, CudaTarget, Knobs], Planned]] = {
    Attention: _attention,
    Convolution: _convolution,
    Depthwise: _slide,
    Float8Linear: _float8_linear,
    Float8Rows: _float8_rows,
    LayerNorm: _layer_norm,
    Linear: _linear,
    MaxPool: _slide,
    RmsNorm: _layer_norm,
}


def _product(
    op: Linear | Convolution | Float8Linear,
    use: KernelKey,
    target: CudaTarget,
    knobs: Knobs,
    rows: Size,
    columns: int,
    run: int,
    groups: int,
    window: Window | None,
) -> Planned:
    """The largest tile that still gives most multiprocessors one, with as deep a pipeline as shared memory holds."""
    x, weights, *operands, out = (_ELEMENTS[dtype] for dtype in use.dtypes)
    default, depth, is_plain = _usual(rows), run * (window.taps if window else 1), use.gemm_dtype == "float32"
    largest = _LARGEST_PLAIN_TILE if is_plain or not target.is_hopper else 128 * 256
    tiles = [(min(m, _block(default)), min(n, _block(columns))) for m, n in _TILES if m * n <= largest]
    busy = (
        tile for tile in tiles if groups * ceil_div(default, tile[0]) * ceil_div(columns, tile[1]) >= _BUSY_PROGRAMS
    )
    first = next(busy, tiles[-1])
    m, n = schedules.tile(knobs, first, tiles)
    each = use.dtypes[1].itemsize
    step = (16 if is_plain else 128 // each) * (2 if prod(first) <= 64 * 64 else 1)
    steps = [min(_block(depth), max(_SMALLEST_DOT, 32 // each, own)) for own in (step, step // 2, step * 2)]
    step = knobs("step", steps[0], steps)
    stage_bytes = step * (m * use.dtypes[0].itemsize + n * each)
    # Only on Hopper does a kernel start before its inputs are ready, with time to fetch its weights.
    prefetches = knobs("prefetches", 0, [1] * target.is_hopper)
    lines = min(_MOST_LINES, _block(n * depth * each // 128))

    def cost(settings: Mapping[str, Setting]) -> float:
        """The waves of programs, times each one's arithmetic and loads."""
        down, across = schedules.sides(settings["tile"])
        waves = ceil_div(groups * ceil_div(default, down) * ceil_div(columns, across), _BUSY_PROGRAMS)
        return waves * (down * across + 64 * (down + across)) * (1 + 4 / int(settings["step"]))

    knobs.cost, panel = cost, 1 if isinstance(op, Float8Linear) else op.packing.width
    launch = Launch(
        "product",
        {"x": x, "weights": weights, "operands": operands, "out": out},
        _sizes(rows=rows, image=_image(window) if window else [], row_strides=_row_strides(op.epilogue)),
        {"GROUPS": groups, "COLUMNS": columns, "RUN": run, "WINDOW": _window(window) if window else []}
        | {"PANEL": panel, "EPILOGUE": _program(op.epilogue), "PRODUCTS": use.gemm_dtype}
        | {"SPAN": _span(depth, step, _SERIAL_DEPTH if is_plain else _SERIAL_DEPTH_ON_TENSOR_CORES)}
        | {"HEIGHT": m, "WIDTH": n, "STEP": step, "PREFETCH": lines * prefetches},
        use.is_aligned,
        warps=max(knobs("warps", 4, [8]), 8 if m * n >= 128 * 128 else 4),
        stages=max(1, min(knobs("stages", 4, (2, 3, 6)), target.shared_bytes // stage_bytes)),
    )
    return launch, groups * ceil_div(rows, m) * ceil_div(columns, n)


def _program(epilogue: Epilogue) -> list[Any]:
    """As `programs.finish` reads it. Its values are numbered: the result, the operands, the literals, the steps."""
    literals = [item for step in epilogue.steps for item in step.arguments if not isinstance(item, str)]
    names = [RESULT, *(f"operand{n}" for n in range(len(epilogue.operands))), *map(repr, literals)]
    names += [f"step{n}" for n in range(len(epilogue.steps))]

    def number(argument: str | float) -> int:
        return names.index(argument if isinstance(argument, str) else repr(argument))

    numbered = [[FUNCTIONS.index(s.function), number(s.arguments[0]), number(s.arguments[-1])] for s in epilogue.steps]
    return [[[operand.row_stride != 0, operand.per_column] for operand in epilogue.operands], literals, numbered]


def _row_strides(epilogue: Epilogue) -> list[Size]:
    return [operand.row_stride for operand in epilogue.operands]


def _image(window: Window) -> list[Size]:
    return [*window.image, *window.result]


def _window(window: Window) -> list[int]:
    return [*window.size, *window.stride, *window.padding, *window.dilation]


def _layout(view: View | None, heads: Size) -> list[Size]:
    """Its offset, its four strides, and how many query heads share each of its own."""
    return [view.offset, *view.strides, heads // view.shape[1]] if view else []


def _sizes(**sizes: Size | Sequence[Size]) -> dict[str, Any]:
    def argument(size: Size) -> int | Dynamic:
        return size if isinstance(size, int) else Dynamic(size.text, size % 16 == 0)

    return {name: [*map(argument, own)] if isinstance(own, Sequence) else argument(own) for name, own in sizes.items()}


def _span(length: Size, step: int, serial: int) -> int:
    """The terms in each block of a sum, for `programs.set_aside`. The error is least with the root of the length."""
    if not isinstance(length, int):
        return serial
    return 0 if length <= serial else max(step, _block(isqrt(length)))


def _usual(size: Size) -> int:
    return size if isinstance(size, int) else max(least(size), _USUAL_ROWS)


def _block(size: int) -> int:
    """The power of two that holds it."""
    return max(_SMALLEST_DOT, 1 << (size - 1).bit_length())
