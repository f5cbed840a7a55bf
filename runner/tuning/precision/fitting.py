"""Fits the int8 settings that lose the least in the outputs of layers that share an input.

A linear layer finds each row's range in every call, and a few channels would decide it. So it subtracts each channel's
mean, and moves part of each channel's size into the weights, as SmoothQuant does (Xiao et al., 2022). It then rotates
blocks of channels by a Hadamard matrix, which spreads the outliers of the input and of the weights. A convolution has
one fixed range, which may clip rare values, and a correction of its bias for the mean error of its rounding. The
weights of both kinds are then rounded with regard to the input's principal components.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from runner.graph.nodes import aten
from runner.graph.ops import blocks, codes, hadamard, int16, integer, panels
from runner.graph.quantization import compensation, scheme, weight_rounding
from runner.graph.quantization.scheme import DataType, LayerScheme

# A channel's factor is its weights' size to the power of one minus this, over its own size to the power of this.
_STRENGTHS = (0.5, 0.75)
_MAX_FACTOR = 100
_CLIPPINGS = (1, 0.8, 0.62, 0.48, 0.36, 0.27, 0.2)
# A statistic of fewer rows than this would be noisy, and would tell too much about single samples.
_FEWEST_ROWS = 256
_ENOUGH_ROWS, _ROWS_PER_COMPONENT = 2048, 16
# The components make a quantization file long, so they must remove this share of a layer's squared error.
_WORTHWHILE = 0.05
_DIGITS = 4

Errors: TypeAlias = list[list[Tensor]]
"""These hold what rounding adds to each layer's output in each call."""


@dataclass(frozen=True)
class LayerWeights:
    weight: Tensor
    geometry: Sequence[Any] | None = None
    """These are a convolution's arguments after its bias. A linear layer has none."""
    is_depthwise: bool = False

    def __call__(self, x: Tensor, weight: Tensor | None = None) -> Tensor:
        weight = self.weight if weight is None else weight
        if self.geometry is None:
            return functional.linear(x, weight)
        result: Tensor = aten.convolution.default(x, weight, None, *self.geometry)
        return result

    def rows_of(self, x: Tensor, enough: int) -> Tensor:
        """Returns rows that the flattened weight multiplies. A convolution's are its windows, evenly thinned out."""
        if self.geometry is None:
            return x
        (stride, padding, dilation, *_), size = self.geometry, tuple(self.weight.shape[2:])
        rows = x.numel() // self.weight.shape[1] // math.prod(stride)
        stride = tuple(step * max(1, int((rows / enough) ** (1 / len(size)))) for step in stride)
        if x.dim() == 3:
            x, size, stride, padding, dilation = x[:, :, None], (1, *size), (1, *stride), (0, *padding), (1, *dilation)
        return functional.unfold(x, size, dilation, padding, stride).mT.reshape(-1, self.weight[0].numel())


class Fitter:
    """`inputs` are the rows of a linear layer's input, or a convolution's images, from each of several calls.

    A layer gets at most `components` principal components.
    """

    def __init__(
        self, layers: Sequence[LayerWeights], inputs: Sequence[Tensor], *, limits_pairs: bool, components: int = 8
    ) -> None:
        self._components = components
        self._layers, self._limits_pairs, self._is_linear = layers, limits_pairs, layers[0].geometry is None
        self._all = [torch.cat([*inputs])] if self._is_linear else inputs
        # A row's settings are chosen on other rows than they are fitted to, since there may be few.
        self._inputs = [self._all[0][len(self._all[0]) // 2 :]] if self._is_linear else inputs
        self._exact = [[layer(x) for x in self._inputs] for layer in layers]

    def fit(self, extremes: Tensor, *, may_scale: bool) -> tuple[list[LayerScheme], float]:
        """Returns each layer's settings, and their squared error. `extremes` has each input channel's two extremes."""
        if not extremes.isfinite().all():
            return [LayerScheme() for _ in self._layers], 0.0
        return self._for_rows() if self._is_linear else self._for_images(extremes, may_scale)

    def error_in(self, data_type: DataType) -> float:
        """Returns the squared error of the layers' outputs at a precision that has no settings."""
        if data_type == "INT4":
            parts = (weight_rounding.quantize(layer.weight, 4) for layer in self._layers)
            weights = [blocks.dequantize(own.codes, own.scales) for own in parts]
            return _squared(self._errors([*map(blocks.fake_quantize, self._inputs)], weights))
        rounded = _in_int16 if data_type == "INT16" else panels.fake_bfloat16
        return _squared(self._errors([*map(rounded, self._inputs)], [rounded(own.weight) for own in self._layers]))

    def _for_rows(self) -> tuple[list[LayerScheme], float]:
        (rows,), others = self._all, self._all[0][: max(1, len(self._all[0]) // 2)]
        rotates = rows.shape[1] % hadamard.BLOCK == 0

        def smoothing(x: Tensor, strength: float | None) -> LayerScheme:
            if strength is None:
                return LayerScheme()
            centred = x - (means := x.mean(0))
            sizes = centred.square().mean(0).sqrt()
            if not rotates:  # The largest value then decides a row's range, but is a noisy measure of a channel.
                sizes = (centred.abs().amax(0) * sizes).sqrt()
            factors = self._factors(sizes, strength)
            return LayerScheme(input_factors=factors, input_means=_shortened(means), rotates=rotates)

        trials = {own: self._int8_errors(smoothing(others, own)) for own in (None, *_STRENGTHS)}
        best = min(trials, key=lambda own: _squared(trials[own]))
        schemes, errors = self._compensated(smoothing(others, best), trials[best], [others], _squared)
        chosen, has_components = smoothing(rows, best), schemes[0].input_components is not None
        return self._with_components(chosen, [rows]) if has_components else [chosen] * len(schemes), _squared(errors)

    def _for_images(self, extremes: Tensor, may_scale: bool) -> tuple[list[LayerScheme], float]:
        factors = [self._factors(extremes.abs().amax(0), own) for own in _STRENGTHS if may_scale]
        trials = (self._compensated(*self._clipped(extremes, own), self._inputs, _spread) for own in (None, *factors))
        schemes, errors = min(trials, key=lambda pair: _spread(pair[1]))
        return [*map(_with_corrected_bias, schemes, errors)], _squared(errors)

    def _compensated(
        self, own: LayerScheme, errors: Errors, inputs: Sequence[Tensor], size: Callable[[Errors], float]
    ) -> tuple[list[LayerScheme], Errors]:
        """Adds the components of these inputs to the settings, if that lowers the size of their errors enough."""
        trial = self._int8_errors(*(schemes := self._with_components(own, inputs)))
        return (schemes, trial) if size(trial) < (1 - _WORTHWHILE) * size(errors) else ([own] * len(errors), errors)

    def _clipped(self, extremes: Tensor, factors: Tensor | None) -> tuple[LayerScheme, Errors]:
        """Narrows the range for as long as that lowers the error."""
        low, high = (extremes if factors is None else extremes * factors).aminmax()
        peak, best = torch.maximum(-low, high), None
        for share in _CLIPPINGS:
            qparams = torch.stack(codes.qparams_for_range(low.maximum(-share * peak), high.minimum(share * peak)))
            own = LayerScheme(input_qparams=qparams, input_factors=factors)
            errors = self._int8_errors(own)
            if best and _squared(errors) >= _squared(best[1]):
                break
            best = own, errors
        assert best
        return best

    def _factors(self, sizes: Tensor, strength: float) -> Tensor:
        weights = torch.cat([own.weight.transpose(0, 1).flatten(1) for own in self._layers], 1).square().mean(1).sqrt()
        sizes, weights = (x.clamp_min(x.mean() / _MAX_FACTOR + 1e-20) for x in (sizes, weights))
        factors = weights ** (1 - strength) / sizes**strength
        return _shortened((factors / factors.median()).clamp(1 / _MAX_FACTOR, _MAX_FACTOR))

    def _with_components(self, own: LayerScheme, inputs: Sequence[Tensor]) -> list[LayerScheme]:
        """Returns the settings for each layer, with the principal components of the rows that it multiplies."""

        def components(layer: LayerWeights) -> Tensor | None:
            count = min(self._components, layer.weight[0].numel() // 4)
            if layer.is_depthwise or not count:
                return None
            rows = torch.cat([layer.rows_of(_transformed(x, own), -(-_ENOUGH_ROWS // len(inputs))) for x in inputs])
            if len(rows) < _FEWEST_ROWS:
                return None
            return compensation.principal_components(rows, min(count, len(rows) // _ROWS_PER_COMPONENT)).round(
                decimals=2
            )

        if self._is_linear:  # These layers all multiply the same rows.
            return [replace(own, input_components=components(self._layers[0]))] * len(self._layers)
        return [replace(own, input_components=components(layer)) for layer in self._layers]

    def _int8_errors(self, *schemes: LayerScheme) -> Errors:
        """Rounds as `scheme.marked` would.

        The layers have one scheme, or each has its own, which then differ only in their components.
        """
        own, axes = schemes[0], [*range(1, self._inputs[0].dim())]
        inputs = [codes.fake_quantize(_transformed(x, own), axes, own.input_qparams) for x in self._inputs]

        def rounded(layer: LayerWeights, own: LayerScheme) -> Tensor:
            factors = torch.ones(()) if own.input_factors is None else own.input_factors
            weight = layer.weight / _by_channel(factors, layer.weight)
            weight = hadamard.rotated(weight) if own.rotates else weight
            if layer.is_depthwise:
                return weight
            scales = scheme.scales_for(weight.shape[1], limits_pairs=self._limits_pairs)(weight)
            if own.input_components is not None:
                weight = compensation.shifted(weight, scales, own.input_components)
            return integer.fake_quantize_weight(weight, scales)

        errors = self._errors(inputs, [*map(rounded, self._layers, itertools.cycle(schemes))])
        if (means := own.input_means) is None:
            return errors
        return [[error + layer(means) for error in own] for layer, own in zip(self._layers, errors, strict=True)]

    def _errors(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Errors:
        return [
            [layer(x, weight) - exact for x, exact in zip(inputs, own, strict=True)]
            for layer, weight, own in zip(self._layers, weights, self._exact, strict=True)
        ]


def _squared(errors: Errors) -> float:
    return sum(float(torch.linalg.vector_norm(error)) ** 2 for own in errors for error in own)


def _spread(errors: Errors) -> float:
    """Returns the squared error of convolutions without each filter's mean, which their biases can make up for."""
    return sum(float(_by_filter(own).var(1, correction=0).sum()) for own in errors)


def _with_corrected_bias(own: LayerScheme, errors: Sequence[Tensor]) -> LayerScheme:
    by_filter = _by_filter(errors)
    return replace(own, bias_correction=_shortened(-by_filter.mean(1))) if by_filter.shape[1] >= _FEWEST_ROWS else own


def _in_int16(x: Tensor) -> Tensor:
    """Rounds an input or a weight, whose channels are along its second axis."""
    return int16.fake_quantize(x.movedim(1, -1)).movedim(-1, 1)


def _transformed(x: Tensor, own: LayerScheme) -> Tensor:
    """Returns a layer's input as it is just before it is rounded."""
    x = x if own.input_means is None else x - own.input_means
    x = x if own.input_factors is None else x * _by_channel(own.input_factors, x)
    return hadamard.rotated(x) if own.rotates else x


def _by_channel(factors: Tensor, like: Tensor) -> Tensor:
    return factors.reshape(-1, *[1] * (like.dim() - 2))


def _by_filter(images: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.transpose(0, 1).flatten(1) for x in images], 1)


def _shortened(numbers: Tensor) -> Tensor:
    """Rounds numbers to a few decimal digits, which keeps the quantization file short."""
    return torch.tensor([float(f"{number:.{_DIGITS}g}") for number in numbers.tolist()])
