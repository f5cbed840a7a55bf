"""Fits the int8 settings that lose the least in the outputs of layers that share an input.

A linear layer finds each row's range in every call, and a few channels would decide it. So it subtracts each channel's
mean, and moves part of each channel's size into the weights, as SmoothQuant does (Xiao et al., 2022). It then rotates
blocks of channels by a Hadamard matrix, which spreads the outliers of the input and of the weights. A convolution has
one fixed range, which may clip rare values, and a correction of its bias for the mean error of its rounding.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.graph.nodes import aten
from runner.graph.ops import blocks, codes, hadamard, int16, integer, panels
from runner.graph.quantization import scheme, weight_rounding
from runner.graph.quantization.scheme import DataType, LayerScheme

# A channel's factor is its weights' size to the power of one minus this, over its own size to the power of this.
_STRENGTHS = (0.5, 0.75)
_MAX_FACTOR = 100
_CLIPPINGS = (1, 0.8, 0.62, 0.48, 0.36, 0.27, 0.2)
_FEWEST_FOR_A_MEAN = 256
_DIGITS = 4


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


class Fitter:
    """`inputs` are the rows of a linear layer's input, or a convolution's images, from each of several calls."""

    def __init__(self, layers: Sequence[LayerWeights], inputs: Sequence[Tensor], *, limits_pairs: bool) -> None:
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
            return self._error(self._errors([*map(blocks.fake_quantize, self._inputs)], weights))
        rounded = int16.fake_quantize if data_type == "INT16" else panels.fake_bfloat16
        return self._error(self._errors([*map(rounded, self._inputs)], [rounded(own.weight) for own in self._layers]))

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

        errors = {own: self._error(self._int8_errors(smoothing(others, own))) for own in (None, *_STRENGTHS)}
        best = min(errors, key=errors.__getitem__)
        return [smoothing(rows, best)] * len(self._layers), errors[best]

    def _for_images(self, extremes: Tensor, may_scale: bool) -> tuple[list[LayerScheme], float]:
        factors = [None, self._factors(extremes.abs().amax(0), _STRENGTHS[0])][: 1 + may_scale]
        chosen, errors = min((self._clipped(extremes, own) for own in factors), key=lambda pair: self._error(pair[1]))
        schemes, total = [], 0.0
        for own in errors:
            by_filter = torch.cat([error.transpose(0, 1).flatten(1) for error in own], 1)
            has_mean = by_filter.shape[1] >= _FEWEST_FOR_A_MEAN
            schemes.append(replace(chosen, bias_correction=_shortened(-by_filter.mean(1)) if has_mean else None))
            total += self._error([own])
        return schemes, total

    def _clipped(self, extremes: Tensor, factors: Tensor | None) -> tuple[LayerScheme, list[list[Tensor]]]:
        """Narrows the range for as long as that lowers the error."""
        low, high = (extremes if factors is None else extremes * factors).aminmax()
        peak, best = torch.maximum(-low, high), None
        for share in _CLIPPINGS:
            qparams = torch.stack(codes.qparams_for_range(low.maximum(-share * peak), high.minimum(share * peak)))
            own = LayerScheme(input_qparams=qparams, input_factors=factors)
            errors = self._int8_errors(own)
            if best and self._error(errors) >= self._error(best[1]):
                break
            best = own, errors
        assert best
        return best

    def _factors(self, sizes: Tensor, strength: float) -> Tensor:
        weights = torch.cat([own.weight.transpose(0, 1).flatten(1) for own in self._layers], 1).square().mean(1).sqrt()
        sizes, weights = (x.clamp_min(x.mean() / _MAX_FACTOR + 1e-20) for x in (sizes, weights))
        factors = weights ** (1 - strength) / sizes**strength
        return _shortened((factors / factors.median()).clamp(1 / _MAX_FACTOR, _MAX_FACTOR))

    def _int8_errors(self, own: LayerScheme) -> list[list[Tensor]]:
        """Returns what rounding adds to each layer's output in each call, as `scheme.marked` would round."""
        ones = [1] * (self._inputs[0].dim() - 2)
        factors = torch.ones(()) if own.input_factors is None else own.input_factors.reshape(-1, *ones)
        means = torch.zeros(()) if own.input_means is None else own.input_means
        axes = [*range(1, 2 + len(ones))]
        turned = hadamard.rotated if own.rotates else torch.as_tensor
        inputs = [codes.fake_quantize(turned((x - means) * factors), axes, own.input_qparams) for x in self._inputs]

        def rounded(layer: LayerWeights) -> Tensor:
            weight = turned(layer.weight / factors)
            scales = scheme.scales_for(weight.shape[1], limits_pairs=self._limits_pairs)
            return weight if layer.is_depthwise else integer.fake_quantize_weight(weight, scales(weight))

        errors = self._errors(inputs, [*map(rounded, self._layers)])
        if own.input_means is None:
            return errors
        return [[error + layer(means) for error in own] for layer, own in zip(self._layers, errors, strict=True)]

    def _errors(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> list[list[Tensor]]:
        return [
            [layer(x, weight) - exact for x, exact in zip(inputs, own, strict=True)]
            for layer, weight, own in zip(self._layers, weights, self._exact, strict=True)
        ]

    def _error(self, errors: Sequence[Sequence[Tensor]]) -> float:
        return sum(float(torch.linalg.vector_norm(error)) ** 2 for own in errors for error in own)


def _shortened(numbers: Tensor) -> Tensor:
    """Rounds numbers to a few decimal digits, which keeps the quantization file short."""
    return torch.tensor([float(f"{number:.{_DIGITS}g}") for number in numbers.tolist()])
