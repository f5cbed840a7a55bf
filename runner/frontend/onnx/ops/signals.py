"""Translates Fourier transforms into matmuls. The last axis of a signal is (real) or (real, imaginary)."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from runner.frontend.onnx.ops.movement import along
from runner.frontend.onnx.ops.table import op
from runner.frontend.onnx.values import Untranslatable
from runner.graph.ops.opaque import convolved, moved, reshaped

MAX_LENGTH = 4096
"""A transform's length is limited because its matrix grows with the square of the length."""


@op("DFT", folds=False)
def dft(
    x: Tensor, length: int | None = None, axis: int | None = None, *, inverse: int = 0, onesided: int = 0, opset: int
) -> Tensor:
    axis = ((-2 if opset >= 20 else 1) if axis is None else axis) % x.dim()
    return _transform(x.movedim(axis, -2), length, bool(inverse), bool(onesided)).movedim(-2, axis)


@op("STFT", folds=False)
def stft(x: Tensor, step: int, window: Tensor | None = None, length: int = 0, *, onesided: int = 1) -> Tensor:
    length = length if window is None else window.shape[0]
    x = x if x.dim() == 3 else x.unsqueeze(2)
    if x.shape[2] == 1:  # The transform of each windowed impulse is a filter, and the frames need never be stored.
        impulses = (torch.arange(length) == torch.arange(length)[:, None]).to(x.dtype) * (
            1 if window is None else window
        )
        filters = _transform(impulses.unsqueeze(2), length, False, bool(onesided)).flatten(1).T
        spectra = moved(convolved(moved(x, 2, 1), filters.unsqueeze(1), None, [step], [0], [1], 1), 1, 2)
        return reshaped(spectra, [*spectra.shape[:2], -1, 2])
    starts = torch.arange((x.shape[1] - length) // step + 1) * step
    frames = along(x, 1, starts.unsqueeze(1) + torch.arange(length))
    return _transform(frames if window is None else frames * window.unsqueeze(1), length, False, bool(onesided))


def _transform(x: Tensor, length: int | None, inverse: bool, onesided: bool) -> Tensor:
    to_real = inverse and onesided
    length = length or (2 * (x.shape[-2] - 1) if to_real else x.shape[-2])
    if length > MAX_LENGTH:
        raise Untranslatable(f"a transform of more than {MAX_LENGTH} points has no translation")
    half = length // 2 + 1
    x = x[..., : half if to_real else length, :]
    given, wanted = torch.arange(x.shape[-2]).unsqueeze(1), torch.arange(half if onesided and not inverse else length)
    angles = (given * wanted % length).double() * (math.tau / length * (1 if inverse else -1))
    # In a one-sided spectrum, each frequency also stands for its mirror image, unless it is its own mirror image.
    copies = torch.where(2 * given % length == 0, 1, 2) if to_real else 1
    cos, sin = ((wave * copies / (length if inverse else 1)).to(x.dtype) for wave in (angles.cos(), angles.sin()))
    real, imaginary = x[..., 0] @ cos, x[..., 0] @ sin
    if x.shape[-1] == 2:
        real, imaginary = real - x[..., 1] @ sin, imaginary + x[..., 1] @ cos
    return torch.stack([real] if to_real else [real, imaginary], -1)
