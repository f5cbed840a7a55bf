"""Defines linear layers whose weights and inputs are quantized in blocks, with a scale for every 64 values along K.

A language model's activations have a few channels that are far larger than the rest, and one of them would leave the
others in its block almost no codes. So each block of the input and of the weight is first rotated by the same Hadamard
matrix. That changes no dot product, and spreads every outlier evenly over its block.

Inputs have codes from -127 to 127. So do weights of 8 bits, and those of 4 bits have codes from -8 to 7. A 32-bit word
holds codes that are adjacent along K, and words are packed into panels as float32 values would be.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node

from runner.graph.edit import apply, cast, emit, emit_beside, narrow, permute, reshape, scalar
from runner.graph.nodes import Shape, aten, numel, operand, shape, sole_user
from runner.graph.ops import panels
from runner.graph.ops.epilogue import EpilogueOp
from runner.graph.ops.fused import FusedOp
from runner.graph.ops.hadamard import BLOCK, rotated, rotation
from runner.graph.ops.normalization import LayerNorm
from runner.graph.ops.panels import PANEL, Packing
from runner.graph.sizes import Size, fixed, product

MAX_CODE = 127
CODE_WORDS = BLOCK // 4
INPUT_WORDS = CODE_WORDS + 2
"""A block of an input has its codes, then its float32 scale, and then two 16-bit sums of its codes. The first sum is of
the two low bytes of every word, and the second of the two high ones."""
SMALLEST_PEAK = 1e-30
"""A block's largest value counts as at least this, so that its scale has a finite inverse."""

_MAX_FUSED_NORM = 16384


def block_count(K: int) -> int:
    return -(-K // BLOCK)


def fake_quantize(x: torch.Tensor, rounds: bool = True) -> torch.Tensor:
    """Returns the rotated input of a layer, with the values that its codes stand for."""
    if isinstance(x, FakeTensor):
        return x.new_empty((*x.shape[:-1], block_count(x.shape[-1]) * BLOCK))
    return dequantize(*_quantize_input(x)) if rounds else rotated(x)


def dequantize(codes: torch.Tensor, scales: torch.Tensor, bits: int = 8) -> torch.Tensor:
    """Returns the rotated values. `bits` only tells the passes how tightly the codes can be packed."""
    return (codes.reshape(*scales.shape, BLOCK) * scales[..., None]).flatten(-2)


def lookup(codes: torch.Tensor, scales: torch.Tensor, bits: int, ids: torch.Tensor, width: int) -> torch.Tensor:
    """Returns rows of a quantized embedding table, which are rotated back."""
    if isinstance(ids, FakeTensor):
        return scales.new_empty((*ids.shape, width))
    rows = dequantize(codes[ids], scales[ids])
    return (rows.reshape(-1, BLOCK) @ rotation(rows).T).reshape(rows.shape)[..., :width]


@dataclass(frozen=True)
class QuantizeBlocks(FusedOp):
    """Rotates and quantizes each row. With a `norm`, its operands are that op's, whose rows are normalized first."""

    rows: Size
    columns: int
    norm: LayerNorm | None = None
    dtype = torch.int32

    @property
    def shape(self) -> Shape:
        return self.rows, block_count(self.columns) * INPUT_WORDS

    @property
    def flops(self) -> Size:
        return 10 * self.rows * self.columns + (self.norm.flops if self.norm else 0)

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        codes, scales = _quantize_input(self.norm(*operands) if self.norm else operands[0])
        sums = codes.reshape(*scales.shape, CODE_WORDS, 2, 2).sum((-1, -3)).to(torch.int16)
        parts = codes.reshape(*scales.shape, BLOCK).to(torch.int8), scales[..., None], sums
        return torch.cat([part.view(torch.int32) for part in parts], -1)


@dataclass(frozen=True)
class BlockLinear(EpilogueOp):
    """Multiplies the result of `QuantizeBlocks` by a weight's packed codes, whose bfloat16 scales come after them."""

    M: Size
    N: int
    blocks: int
    bits: int
    has_few_rows: bool = False
    """See `Linear`."""
    dtype = torch.float32

    @property
    def shape(self) -> Shape:
        return self.M, self.N

    @property
    def flops(self) -> Size:
        return 2 * self.M * self.N * self.blocks * BLOCK

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        x, packed, scales, *extra = operands
        weight = dequantize(_unpack(packed, self.N, self.bits), panels.unpack(scales, self.N)[0].float())
        return self.epilogue.reference(self.inputs(x) @ weight.T, extra)

    def inputs(self, x: torch.Tensor) -> torch.Tensor:
        """Returns the rotated values that the first operand stands for."""
        words = x.reshape(-1, self.blocks, INPUT_WORDS)
        codes = words[..., :CODE_WORDS].contiguous().view(torch.int8).flatten(1)
        return dequantize(codes, words[..., CODE_WORDS].contiguous().view(torch.float32))


@dataclass(frozen=True)
class DequantizingLinear(BlockLinear):
    """Takes rotated float32 inputs and not codes, and converts its 8-bit weights as it reads them. GPUs use this."""

    @property
    def K(self) -> int:
        return self.blocks * BLOCK

    def inputs(self, x: torch.Tensor) -> torch.Tensor:
        return x


def multiply(x: Node, weight: Node, *, has_few_rows: bool) -> Node:
    """Emits a layer whose weight comes from `dequantize`, and whose input is rotated."""
    (codes, scales, bits), M = _parts_of(weight), product(shape(x)[:-1])
    N, blocks = map(fixed, shape(scales))
    packed = emit(pack, codes, bits), emit(pack_scales, scales)
    if x.target is not fake_quantize:
        return emit(DequantizingLinear(M, N, blocks, bits), reshape(x, (M, blocks * BLOCK)), *packed)
    K = fixed(shape(operand(x))[-1])
    words = emit(QuantizeBlocks(M, K), reshape(operand(x), (M, K)))
    return emit(BlockLinear(M, N, blocks, bits, has_few_rows), words, *packed)


def is_quantized(weight: Node) -> bool:
    return (weight.all_input_nodes[0] if weight.target is aten.cat.default else weight).target is dequantize


def fuse_norms(graph: Graph) -> None:
    """Merges each norm whose result is only quantized into the kernel that does that."""

    def merged(node: Node) -> Node | None:
        op, source = node.target, operand(node)
        while source.target is aten.reshape.default and sole_user(source):
            source = operand(source)
        assert isinstance(op, QuantizeBlocks)
        if not isinstance(norm := source.target, LayerNorm) or not sole_user(source) or norm.skips_padding:
            return None
        fits = norm.shape == (op.rows, op.columns) and op.columns <= _MAX_FUSED_NORM
        return emit(QuantizeBlocks(op.rows, op.columns, norm), *source.args) if fits else None

    apply(graph, {node.target for node in graph.nodes if isinstance(node.target, QuantizeBlocks)}, merged)


def expand(graph: Graph) -> None:
    """Writes lookups, and the rotations of inputs that are not rounded, as other ops.

    A lookup reads the packed table, so that one which is tied to a linear layer is stored only once.
    """

    def as_linear(node: Node) -> Node | None:
        x, padded = operand(node), shape(node)[-1]
        if node.args[1]:
            return None
        x = x if shape(x)[-1] == padded else emit(aten.constant_pad_nd.default, x, [0, padded - shape(x)[-1]])
        return reshape(_times_rotation(x, is_inverse=False), shape(node))

    apply(graph, {lookup}, _from_panels)
    apply(graph, {fake_quantize}, as_linear)


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Packs the codes. With 4 bits, 8 is added, and a word's high nibbles hold the four codes after its low ones."""
    if bits == 4:
        low, high = (codes + 8).to(torch.uint8).reshape(len(codes), -1, 2, 4).unbind(2)
        codes = (low | high << 4).flatten(1)
    return panels.pack(codes.contiguous().view(torch.int32)[None], Packing(torch.int32))


def pack_scales(scales: torch.Tensor) -> torch.Tensor:
    return panels.pack(scales[None], Packing(torch.bfloat16))


def _unpack(packed: torch.Tensor, N: int, bits: int) -> torch.Tensor:
    words = panels.unpack(packed, N)[0].contiguous()
    if bits == 8:
        return words.view(torch.int8)
    pairs = words.view(torch.uint8).reshape(N, -1, 1, 4)
    return torch.cat([pairs & 15, pairs >> 4], 2).flatten(1).to(torch.int8) - 8


def _quantize_input(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    values = rotated(x).unflatten(-1, (-1, BLOCK))
    peaks = values.abs().amax(-1).clamp_min(SMALLEST_PEAK)
    return (values * (MAX_CODE / peaks[..., None])).round().flatten(-2), peaks / MAX_CODE


def _parts_of(weight: Node) -> tuple[Node, Node, int]:
    """Returns a weight's codes, scales and bits, through the concatenation of layers that were merged."""
    if weight.target is dequantize:
        return weight.args  # type: ignore[return-value]
    codes, scales, bits = zip(*map(_parts_of, weight.args[0]), strict=True)  # type: ignore[arg-type]
    return emit(aten.cat.default, [*codes]), emit(aten.cat.default, [*scales]), bits[0]


def _from_panels(node: Node) -> Node:
    codes, scales, ids = (operand(node, n) for n in (0, 1, 3))
    bits, count, padded = node.args[2], numel(ids), fixed(shape(codes)[1])
    assert isinstance(bits, int)
    ids, k = reshape(cast(ids, torch.int64), (count, 1)), emit_beside(node, aten.arange.default, padded)
    panel = emit(aten.div.Tensor_mode, ids, PANEL, rounding_mode="trunc")

    def gathered(packed: Node, per_item: int) -> Node:
        """Returns, for each value of each row, the item of the packed tensor that it lies in."""
        starts = emit(aten.add.Tensor, ids, emit(aten.mul.Tensor, panel, (padded // per_item - 1) * PANEL))
        steps = emit(aten.mul.Tensor, emit(aten.div.Tensor_mode, k, per_item, rounding_mode="trunc"), PANEL)
        return emit(aten.index.Tensor, reshape(packed, (numel(packed),)), [emit(aten.add.Tensor, starts, steps)])

    # Each code is moved to the top of its word, where its sign is the word's, and is then shifted back down.
    shifts = emit(_shifts, k, bits)
    words = emit(aten.bitwise_left_shift.Tensor, gathered(emit(pack, codes, bits), 32 // bits), shifts)
    if bits == 4:
        words = emit(aten.bitwise_xor.Tensor, words, emit(aten.full_like.default, shifts, -(2**31)))
    values = emit(aten.bitwise_right_shift.Tensor, words, emit(aten.full_like.default, shifts, 32 - bits))
    rows = emit(
        aten.mul.Tensor, *(cast(x, torch.float32) for x in (values, gathered(emit(pack_scales, scales), BLOCK)))
    )
    restored = reshape(_times_rotation(rows, is_inverse=True), (count, padded))
    return reshape(narrow(restored, 1, 0, shape(node)[-1]), shape(node))


def _shifts(k: torch.Tensor, bits: int) -> torch.Tensor:
    """Returns how far the code of each position along K is from the top of its word."""
    return (32 - bits - k % 4 * 8 - (k // 4 % 2 * 4 if bits == 4 else 0)).to(torch.int32)


def _times_rotation(x: Node, *, is_inverse: bool) -> Node:
    matrix = emit(_rotation_like, scalar(x, 0.0, torch.float32))
    weight = matrix if is_inverse else permute(matrix, (1, 0))
    return emit(aten.linear.default, reshape(x, (numel(x) // BLOCK, BLOCK)), weight)


def _rotation_like(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(BLOCK, BLOCK) if isinstance(x, FakeTensor) else rotation(x)
