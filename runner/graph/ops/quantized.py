"""Defines the ops that write and read 8-bit activations, apart from the GEMM, which is in `integer`."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, field, replace

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node

from runner.graph.edit import apply, emit, permute, reshape
from runner.graph.nodes import Shape, operand, shape
from runner.graph.ops.codes import CodeLayout, fake_quantize, smoothed
from runner.graph.ops.depthwise import Depthwise
from runner.graph.ops.epilogue import EpilogueOp
from runner.graph.ops.fused import FusedOp
from runner.graph.ops.pooling import MaxPool
from runner.graph.ops.window import CHANNELS_LAST, Pair, Window, pair
from runner.graph.sizes import Size, as_symbolic, fixed, product
from runner.graph.views import dense_source


@dataclass(frozen=True)
class Quantize(FusedOp):
    """Quantizes images, each with its own qparams, or all with those of a second operand."""

    dtype = torch.int32

    result: CodeLayout
    has_qparams: bool
    is_planar: bool = False
    """If this is set, the images are channels-first, and have at most a word of channels, as a photograph does."""
    is_smoothed: bool = False
    """If this is set, each image is one row, and the next two operands and `rotates` are those of `smoothed`."""
    rotates: bool = False
    skips_padding: bool = False
    """If true, the last operand is a `ValidRows` table, and the result's other rows are undefined."""

    @property
    def shape(self) -> Shape:
        return self.result.shape

    @property
    def flops(self) -> Size:
        return 4 * product(self.result.values_shape)

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        x, *rest = operands
        if self.is_smoothed:
            x = smoothed(x, rest[self.has_qparams], rest[self.has_qparams + 1], self.rotates)
        return self.result.quantize(x.permute(CHANNELS_LAST) if self.is_planar else x, *rest[: self.has_qparams])


@dataclass(frozen=True)
class QuantizedOp(EpilogueOp):
    """Computes float32 values of `shape` from a first operand that holds codes."""

    dtype = torch.float32

    source: CodeLayout
    result: CodeLayout | None = field(default=None, kw_only=True)
    """If this is set, the values are stored as codes, and the op's last operand holds their qparams."""

    @abstractmethod
    def values(self, centred: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        """Computes the op on the source's codes minus their zero point, before their scale and the epilogue."""

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        words, *rest = operands[:-1] if self.result else operands
        centred, scale = self.source.centred(words)
        weights = len(rest) - len(self.epilogue.operands)
        return self.epilogue.reference(self.values(centred, *rest[:weights]) * scale, rest[weights:])

    def __call__(self, *operands: torch.Tensor) -> torch.Tensor:
        if self.result is None:
            return super().__call__(*operands)
        if isinstance(operands[0], FakeTensor):
            return operands[0].new_empty(as_symbolic(self.result.shape))
        return self.result.quantize(self.reference(*operands), operands[-1])


@dataclass(frozen=True)
class Dequantize(QuantizedOp):
    @property
    def shape(self) -> Shape:
        return self.source.values_shape

    @property
    def flops(self) -> Size:
        return 2 * self.size

    def values(self, centred: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        return centred


@dataclass(frozen=True)
class QuantizedWindowOp(QuantizedOp):
    window: Window

    @property
    def shape(self) -> Shape:
        return self.window.batch, *self.window.result, self.source.channels


@dataclass(frozen=True)
class QuantizedDepthwise(QuantizedWindowOp):
    """Computes `Depthwise` on codes. Its few weights stay in float32, since rounding them would save no time."""

    @property
    def flops(self) -> Size:
        return 2 * self.size * self.window.taps

    def values(self, centred: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        return Depthwise(self.window, self.source.channels)(centred, *weights)


@dataclass(frozen=True)
class QuantizedMaxPool(QuantizedWindowOp):
    """Computes `MaxPool` on codes, for a window without dilation."""

    @property
    def flops(self) -> Size:
        return self.size * self.window.taps

    def values(self, centred: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        return MaxPool(self.window, self.source.channels)(centred)


def expand_fake_quantize(graph: Graph) -> None:
    """Replaces each `fake_quantize` by a `Quantize` and a `Dequantize`, which ops that read codes will skip."""
    apply(graph, {fake_quantize}, _expand)


def codes_behind(x: Node, border: Pair = (0, 0)) -> tuple[Node, CodeLayout] | None:
    """If `x` holds dequantized values, emits their codes with this border, and returns those and their layout."""
    if not isinstance((source := dense_source(x)).target, Dequantize):
        return None
    quantize = operand(source)
    assert isinstance(quantize.target, Quantize)
    layout = replace(quantize.target.result, border=border)
    return emit(replace(quantize.target, result=layout), *quantize.args), layout


def _expand(marker: Node) -> Node:
    x, axes, *qparams = marker.args
    assert isinstance(x, Node) and isinstance(axes, list)
    rotates = x.target is smoothed and bool(x.args[-1])
    x, *smoothing = x.all_input_nodes if x.target is smoothed else [x]
    rank = len(shape(x))
    # The first of the axes that share qparams is that of the channels, which must come last.
    order = [*(axis for axis in range(rank) if axis != axes[0]), axes[0]]
    *outer, channels = shape(x := permute(x, order))
    batch, image = (product(outer), (1, 1)) if len(axes) == 1 else (outer[0], pair((1, *outer[1:])[-2:]))
    layout = CodeLayout(batch, image, fixed(channels))
    op = Quantize(layout, bool(qparams), is_smoothed=bool(smoothing), rotates=rotates)
    codes = emit(op, reshape(x, layout.values_shape), *qparams, *smoothing)
    return permute(reshape(emit(Dequantize(layout), codes), shape(x)), [*map(order.index, range(rank))])
