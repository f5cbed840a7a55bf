"""Chooses the Triton program for each fused op, with its arguments and its block sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import isqrt, prod
from typing import Any

import torch

from runner.codegen.kernels.cuda.launch import FUNCTIONS, Dynamic, Launch
from runner.codegen.kernels.executable import KernelKey
from runner.codegen.kernels.values import ceil_div
from runner.core import schedules
from runner.core.schedules import Knobs, Setting
from runner.core.targets.cuda import CudaTarget
from runner.graph.ops.attention import FILL, Attention
from runner.graph.ops.blocks import DequantizingLinear
from runner.graph.ops.convolution import Convolution
from runner.graph.ops.depthwise import Depthwise
from runner.graph.ops.elementwise import COLUMN, INSIDE, ROW, Elementwise
from runner.graph.ops.epilogue import RESULT, Epilogue
from runner.graph.ops.float8 import Float8Linear, Float8Rows
from runner.graph.ops.fused import FusedOp
from runner.graph.ops.linear import Linear
from runner.graph.ops.normalization import LayerNorm, RmsNorm
from runner.graph.ops.panels import PANEL
from runner.graph.ops.pooling import MaxPool
from runner.graph.ops.window import Window
from runner.graph.sizes import Size, fixed, least
from runner.graph.views import View

GridLaunch = tuple[Launch, Size]
"""Pairs a launch with the number of Triton programs (thread blocks) in its grid."""

_ELEMENTS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int8: "fp8e4nv"}
_ELEMENTS |= {torch.int32: "i8"}  # Such words hold four 8-bit codes each.
# The largest tile comes first. Without tensor cores, the larger ones would not fit the registers.
_TILES = ((128, 256), (128, 128), (64, 128), (64, 64), (64, 32), (32, 32), (16, 32))
_MAX_FLOAT32_TILE = 128 * 128
_BUSY_PROGRAMS = 96
_ASSUMED_SIZE = 1024
_SMALLEST_DOT = 16
_MAX_PREFETCH_LINES = 2048
# One accumulator takes at most this many terms. On tensor cores, the operands' own rounding is the larger error.
_MAX_SERIAL_KEYS = 512
_MAX_SERIAL_K = 4096
_MAX_SERIAL_K_ON_TENSOR_CORES = 32768


def of(key: KernelKey, target: CudaTarget, knobs: Knobs) -> GridLaunch:
    launch, programs = _LAUNCHERS[type(key.op)](key.op, key, target, knobs)
    return replace(launch, constants=launch.constants | {"PDL": target.is_hopper}), programs


def _float8_rows(op: Float8Rows, key: KernelKey, target: CudaTarget, knobs: Knobs) -> GridLaunch:
    (x, out), block = (_ELEMENTS[dtype] for dtype in key.dtypes), min(_block(op.K), 4096)
    constants, warps = {"K": op.K, "BLOCK": block}, knobs("warps", max(1, min(8, block // 512)), (1, 2, 4, 8))
    return Launch("float8_rows", {"x": x, "out": out}, {}, constants, key.is_aligned, warps), op.M


def _attention(op: Attention, key: KernelKey, target: CudaTarget, knobs: Knobs) -> GridLaunch:
    batch, heads, queries, features = op.query.shape
    keys, outputs = op.value.shape[2:]
    blocks = _block(fixed(features)), _block(fixed(outputs))
    tile = (64 if key.gemm_dtype != "float32" else 32) if max(blocks) <= 128 else _SMALLEST_DOT
    query_block, key_block = (
        knobs(name, min(tile, _block(_assumed(size))), (min(n, _block(_assumed(size))) for n in (16, 32, 64, 128)))
        for name, size in (("query_block", queries), ("key_block", keys))
    )
    views = {"q_layout": op.query, "k_layout": op.key, "v_layout": op.value, "mask_layout": op.mask}
    layouts = {name: _layout(view, heads) for name, view in views.items()}
    q, k, v, *mask, out = (_ELEMENTS[dtype] for dtype in key.dtypes)
    launch = Launch(
        "attention",
        {"q": q, "k": k, "v": v, "masks": mask, "out": out},
        _sizes(heads=heads, queries=queries, keys=keys, past=op.past, **layouts),
        {"FEATURES": features, "OUTPUTS": outputs, "SCALE": op.scale, "CAUSAL": op.causal, "GEMM_DTYPE": key.gemm_dtype}
        | {"FILLS": [FILL] * op.fills, "GUARDED": op.is_guarded}
        | {"SPAN": _span(keys, key_block, _MAX_SERIAL_KEYS) if key.gemm_dtype == "float32" else 0}
        | {"QUERY_BLOCK": query_block, "KEY_BLOCK": key_block, "FEATURE_BLOCK": blocks[0], "OUTPUT_BLOCK": blocks[1]},
        key.is_aligned,
        warps=knobs("warps", 4, (2, 8)),
        stages=knobs("stages", 2, (1, 3)),
    )
    return launch, batch * heads * ceil_div(queries, query_block)


def _layer_norm(op: LayerNorm, key: KernelKey, target: CudaTarget, knobs: Knobs) -> GridLaunch:
    x, *operands, out = (_ELEMENTS[dtype] for dtype in key.dtypes)
    block = min(_block(op.columns), 4096)
    # Starting a thread block takes as long as it takes to normalise a short row.
    height = knobs("tile_rows", max(1, min(1024 // block, _power_of_two(_assumed(op.rows)) // 256)), (1, 2, 4, 8))
    launch = Launch(
        "layer_norm",
        {"x": x, "operands": operands, "out": out},
        _sizes(rows=op.rows, row_strides=_row_strides(op.epilogue)),
        {"COLUMNS": op.columns, "EPSILON": op.epsilon, "CENTRED": op.is_centred}
        | {"EPILOGUE": _encoded(op.epilogue), "HEIGHT": height, "BLOCK": block}
        | {"SPAN": block * _span(op.columns // block, 1, 32)},
        key.is_aligned,
        warps=knobs("warps", max(1, min(8, height * block // 256)), (1, 2, 4, 8)),
    )
    return launch, ceil_div(op.rows, height)


def _elementwise(op: Elementwise, key: KernelKey, target: CudaTarget, knobs: Knobs) -> GridLaunch:
    """Launches tiles that are long enough on both sides, since an operand may be contiguous along either."""
    *operands, out = (_ELEMENTS[dtype] for dtype in key.dtypes)
    rows, columns = (_power_of_two(_assumed(size)) for size in op.shape)
    elements = min(2048, max(256, rows * columns // 512))
    height = min(rows, elements // min(columns, 64))
    width = min(columns, elements // height)
    terms = [term for step in op.steps for term in step.arguments if not isinstance(term, str)]
    literals = [*{repr(term): term for term in terms if isinstance(term, float)}.values()]
    sizes = [*dict.fromkeys(term for term in terms if not isinstance(term, float))]
    names = [ROW, COLUMN, INSIDE, *(f"operand{n}" for n in range(len(operands))), *map(repr, (*sizes, *literals))]
    names += [f"step{n}" for n in range(len(op.steps))]
    steps = [
        [FUNCTIONS.index(step.function), *(names.index(str(term)) for term in (step.arguments * 3)[:3])]
        for step in op.steps
    ]
    is_wide = not all(isinstance(size, int) and size < 2**30 for size in (op.size, *op.operand_sizes))
    launch = Launch(
        "elementwise",
        {"operands": operands, "out": out},
        _sizes(rows=op.rows, columns=op.columns, sizes=sizes),
        {"LITERALS": literals, "STEPS": steps, "WIDE": is_wide, "HEIGHT": height, "WIDTH": width},
        key.is_aligned,
        warps=max(1, min(4, height * width // 256)),
    )
    return launch, ceil_div(op.rows, height) * ceil_div(op.columns, width)


def _sliding_window(op: Depthwise | MaxPool, key: KernelKey, target: CudaTarget, knobs: Knobs) -> GridLaunch:
    x, *rest, out = (_ELEMENTS[dtype] for dtype in key.dtypes)
    epilogue, channels = getattr(op, "epilogue", Epilogue()), min(64, _block(op.channels))
    pixels = 1024 // channels
    launch = Launch(
        "sliding_window",
        {"x": x, "taps": rest[:1], "operands": rest[1:], "out": out},
        _sizes(rows=op.window.pixels, image=_image(op.window), row_strides=_row_strides(epilogue)),
        {"CHANNELS": op.channels, "WINDOW": _window(op.window), "EPILOGUE": _encoded(epilogue)}
        | {"HEIGHT": pixels, "WIDTH": channels},
        key.is_aligned,
    )
    return launch, ceil_div(op.window.pixels, pixels) * ceil_div(op.channels, channels)


def _gemm(
    op: Linear | Convolution | Float8Linear | DequantizingLinear, key: KernelKey, target: CudaTarget, knobs: Knobs
) -> GridLaunch:
    """Launches the largest tile that still occupies most multiprocessors, with as many stages as memory allows."""
    if isinstance(op, Convolution):
        groups, window = op.groups, None if op.window.is_pointwise else op.window
        M, N, run = op.window.pixels, op.filters // groups, op.channels // groups
    else:
        groups, window = 1, None
        M, N, run = op.M, op.N, op.K
    key = replace(key, gemm_dtype="float8") if isinstance(op, Float8Linear) else key
    x, weights, *operands, out = (_ELEMENTS[dtype] for dtype in key.dtypes)
    scales = [operands.pop(0)] if isinstance(op, DequantizingLinear) else []
    assumed_m, K, is_float32 = _assumed(M), run * (window.taps if window else 1), key.gemm_dtype == "float32"
    largest = _MAX_FLOAT32_TILE if is_float32 or not target.is_hopper else 128 * 256
    tiles = [(min(m, _block(assumed_m)), min(n, _block(N))) for m, n in _TILES if m * n <= largest]

    def programs(block_m: int, block_n: int) -> int:
        return groups * ceil_div(assumed_m, block_m) * ceil_div(N, block_n)

    first = next((tile for tile in tiles if programs(*tile) >= _BUSY_PROGRAMS), tiles[-1])
    block_m, block_n = schedules.tile(knobs, first, tiles)
    weight_bytes = key.dtypes[1].itemsize
    block_k = (16 if is_float32 else 128 // weight_bytes) * (2 if prod(first) <= 64 * 64 else 1)
    min_block_k = max(_SMALLEST_DOT, 32 // weight_bytes)
    block_ks = [min(_block(K), max(min_block_k, size)) for size in (block_k, block_k // 2, block_k * 2)]
    block_k = knobs("step", block_ks[0], block_ks)
    stage_bytes = block_k * (block_m * key.dtypes[0].itemsize + block_n * weight_bytes)
    # Only on Hopper does a kernel start before its inputs are ready, with time to fetch its weights.
    prefetches = knobs("prefetches", 0, [1] * (target.is_hopper and not scales))
    lines = min(_MAX_PREFETCH_LINES, _block(block_n * K * weight_bytes // 128))

    def cost(settings: Mapping[str, Setting]) -> float:
        """Estimates the time as the number of waves of programs, times each program's arithmetic and loads."""
        down, across = schedules.sides(settings["tile"])
        waves = ceil_div(programs(down, across), _BUSY_PROGRAMS)
        return waves * (down * across + 64 * (down + across)) * (1 + 4 / int(settings["step"]))

    knobs.cost, panel = cost, op.packing.width if isinstance(op, Linear | Convolution) else PANEL if scales else 1
    launch = Launch(
        "gemm",
        {"x": x, "weights": weights, "scales": scales, "operands": operands, "out": out},
        _sizes(M=M, image=_image(window) if window else [], row_strides=_row_strides(op.epilogue)),
        {"GROUPS": groups, "N": N, "RUN": run, "WINDOW": _window(window) if window else []}
        | {"PANEL": panel, "EPILOGUE": _encoded(op.epilogue), "GEMM_DTYPE": key.gemm_dtype}
        | {"SPAN": _span(K, block_k, _MAX_SERIAL_K if is_float32 else _MAX_SERIAL_K_ON_TENSOR_CORES)}
        | {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k, "PREFETCH": lines * prefetches},
        key.is_aligned,
        warps=max(knobs("warps", 4, [8]), 8 if block_m * block_n >= 128 * 128 else 4),
        stages=max(1, min(knobs("stages", 4, (2, 3, 6)), target.shared_bytes // stage_bytes)),
    )
    return launch, groups * ceil_div(M, block_m) * ceil_div(N, block_n)


_LAUNCHERS: Mapping[type[FusedOp], Callable[[Any, KernelKey, CudaTarget, Knobs], GridLaunch]] = {
    Attention: _attention,
    Convolution: _gemm,
    Depthwise: _sliding_window,
    DequantizingLinear: _gemm,
    Elementwise: _elementwise,
    Float8Linear: _gemm,
    Float8Rows: _float8_rows,
    LayerNorm: _layer_norm,
    Linear: _gemm,
    MaxPool: _sliding_window,
    RmsNorm: _layer_norm,
}


def _encoded(epilogue: Epilogue) -> list[Any]:
    """Encodes an epilogue for `programs.finish`. Values are numbered in order: result, operands, literals, steps."""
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
    """Returns a view's offset, its four strides, and how many query heads share each of its heads."""
    return [view.offset, *view.strides, heads // view.shape[1]] if view else []


def _sizes(**sizes: Size | Sequence[Size]) -> dict[str, Any]:
    def argument(size: Size) -> int | Dynamic:
        return size if isinstance(size, int) else Dynamic(size.text, size % 16 == 0)

    return {name: [*map(argument, own)] if isinstance(own, Sequence) else argument(own) for name, own in sizes.items()}


def _span(length: Size, step: int, serial: int) -> int:
    """Returns the terms in each block of a sum, or 0 if it needs no blocks. Blocks of sqrt(length) round the least."""
    if not isinstance(length, int):
        return serial
    return 0 if length <= serial else max(step, _block(isqrt(length)))


def _assumed(size: Size) -> int:
    return size if isinstance(size, int) else max(least(size), _ASSUMED_SIZE)


def _block(size: int) -> int:
    """Returns the smallest power of two that holds the size and is large enough for `tl.dot`."""
    return max(_SMALLEST_DOT, _power_of_two(size))


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
