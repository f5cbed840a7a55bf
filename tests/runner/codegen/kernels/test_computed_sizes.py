"""Tests kernels whose sizes are formulas of the inputs' dimensions, on results that are first filled with NaN."""

import itertools
from unittest import mock

import pytest
import torch
from torch import nn

from runner.codegen.kernels.cpu import GENERATORS
from runner.codegen.kernels.cpu.tiles import RowTiles
from runner.codegen.kernels.values import Buffer
from runner.core.targets.cpu import CpuTarget
from runner.graph.ops import winograd
from tests.gpu.models import Upsampler
from tests.runner.codegen.kernels.test_integer import simulated
from tests.support import AVX2, AVX512, NEON, Lambda, assert_close, build, rewritten, thorough

SHAPES = [["b", None, "h", "w"]]


class WithSums(Upsampler):
    """Adds the ops that have kernels only on the CPU."""

    def forward(self, image):
        x = self.up(image)
        sums = torch.cat([x.sum(2), x.cumsum(2).flatten(2), x.sum(3), x.cumsum(3).flatten(2), x.amax(2), x.amin(3)], 2)
        return super().forward(image) | {"sums": sums, "softmax": x.flatten(2).softmax(2), "product": x @ x.mT}


def example():
    return (torch.randn(2, 3, 48, 80),)


def images():
    """Returns images whose pixel counts leave every remainder of a row tile that even sides allow."""
    sizes = [(1, *sides) for sides in itertools.combinations_with_replacement(range(3, 15, 2), 2)]
    return [torch.randn(batch, 3, *sides) for batch, *sides in [*sizes, (3, 10, 7), (1, 64, 64)]]


@pytest.mark.parametrize("unit", [AVX2, *thorough(AVX512, NEON)])
def test_float_kernels(unit):
    model = WithSums()
    kernels = {*rewritten(model, torch.randn(2, 3, 8, 10), dynamic_shapes=SHAPES).kernels}
    in_int8 = {"Quantize", "Dequantize", "IntegerProduct", "QuantizedDepthwise", "QuantizedMaxPool"}
    others = {*in_int8, "WinogradInput", "WinogradOutput", "ValidRows"}  # test_padding.py poisons the last.
    others |= {"BlockLinear", "QuantizeBlocks", "CacheWrite"}  # test_blocks.py and the tests of generation have these.
    # These have test files of their own.
    others |= {
        "Bfloat16Attention",
        "Int16Rows",
        "Int16Linear",
        "LimitedIntegerProduct",
        "Recurrence",
        "InterleavePlanes",
    }
    assert kernels | others == {op.__qualname__ for op in GENERATORS}
    with mock.patch.object(CpuTarget, "vector_unit", unit):
        compiled = build(model, (torch.randn(2, 3, 8, 10),), dynamic_shapes=SHAPES, threads=2)
    for x in images():
        assert_close(compiled(x), model(x))


def doubled(x):
    """Returns an image with even sides, like a transposed convolution's result, without any arithmetic."""
    return torch.cat([torch.cat([x[:, :, ::2]] * 2, 2)[..., ::2]] * 2, 3)


def test_integer_kernels():
    model = Lambda(lambda m, x: m.layer(doubled(x)), layer=nn.Conv2d(3, 20, 3, padding=1))
    compiled = build(model, example(), dynamic_shapes=SHAPES, dtype="int8", threads=2)
    for x in images()[::5]:
        assert_close(compiled(x), *simulated(model, (x,)))


def test_winograd_over_a_computed_batch(monkeypatch):
    monkeypatch.setattr(winograd, "cheapest_block", lambda *_, **__: 2)
    model = Lambda(
        lambda m, x: m.layer(doubled(x).permute(0, 2, 3, 1).reshape(-1, 3, 1, 1) * m.image),
        layer=nn.Conv2d(3, 5, 3),
        image=torch.randn(4, 5),
    )
    assert "WinogradOutput" in rewritten(model, *example(), dynamic_shapes=SHAPES).kernels
    compiled = build(model, example(), dynamic_shapes=SHAPES, threads=2)
    for x in images():
        assert_close(compiled(x), model(x))


def test_a_skipped_tile_is_nan_even_where_the_last_call_left_the_right_answer(monkeypatch):
    """Plants a fault: the rows that are left over after the whole tiles are skipped, unless they are five."""
    each = RowTiles._each_dynamic

    def skipping(tiles, k, first, stop, body):
        each(tiles, k, first, k.pick(k.less(4, tiles.rows % 6), stop, k.min(stop, tiles.rows // 6)), body)

    monkeypatch.setattr(RowTiles, "_each_dynamic", skipping)
    layer, x = nn.Linear(8, 16), torch.randn(11, 8)
    with mock.patch.object(CpuTarget, "vector_unit", AVX2):
        compiled = build(layer, (x,), dynamic_shapes=[["n"]])
    assert_close(compiled(x), layer(x))
    assert compiled(x[:10]).isnan().all(1).tolist() == [False] * 6 + [True] * 4


def test_scratch_that_is_read_before_it_is_written_is_nan(monkeypatch):
    """Plants a fault: attention does not clear its accumulators."""
    store = Buffer.store

    def unless_zero(buffer, offset, vector, count=None):
        if vector.name != buffer.kernel.vector(0.0).name:
            store(buffer, offset, vector, count)

    monkeypatch.setattr(Buffer, "store", unless_zero)
    inputs = tuple(torch.randn(3, 1, 2, 20, 8))
    assert build(nn.functional.scaled_dot_product_attention, inputs)(*inputs).isnan().all()
