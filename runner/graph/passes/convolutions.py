"""Folds batch norm into convolutions, and chooses an algorithm for each."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torch.fx import Graph, Node

from runner.core.recipes import Recipe
from runner.core.schedules import Knobs
from runner.graph.edit import apply, emit, permute, reshape, with_origin, with_rank
from runner.graph.nodes import arguments, aten, is_constant, is_float32, is_tensor, numel, operand, shape, sole_user
from runner.graph.ops import convolution, depthwise, integer, quantized, winograd
from runner.graph.ops.panels import Packing
from runner.graph.ops.window import Pair, Window, channels_first, channels_last, pair
from runner.graph.sizes import Size, fixed, formulas_in


@dataclass(frozen=True)
class Algorithm:
    """Describes the tuning site that chooses between a direct convolution and Winograd's."""

    label: str
    text: str
    knobs: Knobs
    flops: Size
    """This counts the direct convolution's arithmetic."""


def fold_batch_norm(graph: Graph) -> None:
    """Folds a constant scale or shift for each channel into a convolution's weight and bias."""
    apply(graph, {aten.mul.Tensor, aten.add.Tensor}, _fold)


def fuse(graph: Graph, recipe: Recipe, packing: Packing) -> list[Algorithm]:
    """Replaces convolutions with fused ops, and returns a tuning site for each whose algorithm may be chosen."""
    sites: list[Algorithm] = []
    apply(graph, {aten.convolution.default}, partial(_fuse, recipe=recipe, packing=packing, sites=sites))
    return sites


def separate_biases(graph: Graph) -> None:
    """Moves each bias into an addition of its own, because IREE's Winograd convolution silently drops the bias."""
    apply(graph, {aten.convolution.default}, _separate_bias)


def _separate_bias(node: Node) -> Node | None:
    x, weight, bias, *geometry = arguments(node).values()
    if bias is None:
        return None
    per_channel = reshape(bias, (*shape(bias), *[1] * (len(shape(x)) - 2)))
    return emit(aten.add.Tensor, emit(aten.convolution.default, x, weight, None, *geometry), per_channel)


def is_supported(node: Node) -> bool:
    if node.target is not aten.convolution.default or arguments(node)["transposed"]:
        return False
    x, weight = operand(node, 0), operand(node, 1)
    if formulas_in(node.args):
        return False
    return is_float32(x, weight, node) and is_constant(weight) and not is_constant(x) and len(shape(x)) in (3, 4)


def is_pointwise(node: Node) -> bool:
    """Tells whether each pixel of a convolution's result comes from one pixel of its input."""
    named = arguments(node)
    return {*shape(named["weight"])[2:]} == {1} and not any(named["padding"])


def as_linear(node: Node, multiply: Callable[[Node, Node, Node | None], Node]) -> Node:
    """Emits a pointwise convolution without groups as `multiply`, which has the arguments of a linear layer."""
    x, weight, bias, stride, *_ = arguments(node).values()
    rank = len(shape(x))
    x = permute(x, (0, *range(2, rank), 1))
    for axis, step in zip(range(1, rank - 1), itertools.cycle(stride)):
        x = emit(aten.slice.Tensor, x, axis, 0, None, step) if step > 1 else x
    return permute(multiply(x, reshape(weight, shape(weight)[:2]), bias), (0, rank - 1, *range(1, rank - 1)))


def _fold(node: Node) -> Node | None:
    conv, factor = operand(node), node.args[1]
    if not is_supported(conv) or not sole_user(conv) or not is_tensor(factor) or arguments(node).get("alpha", 1) != 1:
        return None
    assert isinstance(factor, Node)
    x, weight, bias, *geometry = arguments(conv).values()
    filters, ones = shape(weight)[0], (1,) * (len(shape(x)) - 2)
    if not is_constant(factor) or not is_float32(factor):
        return None
    if shape(with_rank(factor, len(shape(x)))) != (1, filters, *ones):
        return None
    factor = reshape(factor, (filters,))
    if node.target is aten.mul.Tensor:
        weight = emit(aten.mul.Tensor, weight, reshape(factor, (filters, 1, *ones)))
        bias = bias and emit(aten.mul.Tensor, bias, factor)
    else:
        bias = emit(aten.add.Tensor, bias, factor) if bias else factor
    return with_origin(emit(aten.convolution.default, x, weight, bias, *geometry), conv)


def _fuse(node: Node, recipe: Recipe, packing: Packing, sites: list[Algorithm]) -> Node | None:
    if not is_supported(node):
        return None
    x, weight, bias, stride, padding, dilation, *_ = arguments(node).values()
    result_size, packing = shape(node)[2:], packing.for_weight(weight)
    if len(shape(x)) == 3:  # A sequence is an image of one row.
        x, weight = (reshape(item, (*shape(item)[:2], 1, shape(item)[2])) for item in (x, weight))
        result_size, stride, padding, dilation = (1, *result_size), (1, *stride), (0, *padding), (1, *dilation)
    geometry = map(pair, ([*map(fixed, shape(weight)[2:])], stride, padding, dilation))
    window, x = Window(shape(x)[0], pair(shape(x)[2:]), pair(result_size), *geometry), channels_last(x)

    block, in_int8 = None, _in_int8(x, weight, window)
    if not in_int8 and recipe.winograd != "never" and recipe.has("winograd") and winograd.applies(x, weight, window):
        is_forced = recipe.winograd == "always"
        block = recipe.winograd_block or winograd.cheapest_block(weight, window, packing, forced=is_forced)
        if recipe.winograd == "where_faster":
            text = f"algorithm(weight={shape(weight)}, window={window}, packing={packing})"
            knobs = Knobs(recipe.config_for(text))
            block = knobs("winograd", block or 0, [0, *winograd.TRANSFORMS])
            label = f"the algorithm for {'x'.join(map(str, shape(node)))}"
            sites.append(Algorithm(label, text, knobs, 2 * window.pixels * numel(weight)))
    if in_int8:
        result = in_int8
    elif block:
        result = winograd.convolve(x, weight, winograd.Tiling(window, block), packing)
    elif depthwise.applies(shape(x)[-1], weight) and not recipe.convolutions_as_products:
        x, window, _ = _before_padding(x, window)
        result = depthwise.convolve(x, weight, window)
    else:
        result = convolution.convolve(x, weight, window, packing, pads_first=recipe.pads_first)
    if bias is not None:
        result = emit(aten.add.Tensor, result, bias)
    return reshape(channels_first(result), shape(node))


def _in_int8(x: Node, weight: Node, window: Window) -> Node | None:
    """Emits a convolution that reads 8-bit codes, or returns None if its input is not quantized."""
    x, window, border = _before_padding(x, window)
    if not depthwise.applies(shape(x)[-1], weight):
        return integer.multiply(x, weight, channels_last(weight), window, border)
    found = quantized.codes_behind(x)
    if not found or (found[1].batch, found[1].image) != (window.batch, window.image):
        return None
    return emit(quantized.QuantizedDepthwise(found[1], window), found[0], depthwise.taps_of(weight))


def zero_padding(node: Node) -> list[int] | None:
    """Returns the left, right, top and bottom of the zeros with which the node pads an image, if it does that."""
    if node.target is not aten.constant_pad_nd.default:
        return None
    image, sides, fill = arguments(node).values()
    is_plain = fill == 0 and len(shape(image)) == len(sides) == 4 and not formulas_in(sides) and min(sides) >= 0
    return list(sides) if is_plain else None


def _before_padding(x: Node, window: Window) -> tuple[Node, Window, Pair]:
    """Moves a channels-last image's explicit padding, as models from TensorFlow have it, into the window.

    The third result says how far the window may then reach past either edge of the image.
    """
    if not (sides := zero_padding(pad := operand(x))):
        return x, window, window.padding
    (left, right, top, bottom), (vertical, horizontal), image = sides, window.padding, operand(pad)
    window = replace(window, image=pair(shape(image)[2:]), padding=(vertical + top, horizontal + left))
    return channels_last(image), window, (vertical + max(top, bottom), horizontal + max(left, right))
