"""Sets PyTorch's TF32 switches for a while, whichever of its two interfaces the user has set them through.

Reading an older `allow_tf32` switch raises if it disagrees with the newer `fp32_precision` settings, and
`torch.export` reads that of cuDNN even on a machine with no GPU.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def in_cudnn(is_allowed: bool) -> Iterator[None]:
    """Allows or forbids TF32 in cuDNN, with both interfaces in agreement."""
    cudnn: Any = torch.backends.cudnn
    with contextlib.ExitStack() as restore:
        for op in (cudnn.conv, cudnn.rnn):
            restore.callback(setattr, op, "fp32_precision", op.fp32_precision)
            op.fp32_precision = "tf32"
        try:
            was_allowed = cudnn.allow_tf32
        except RuntimeError:  # It disagrees with the settings that were just made.
            was_allowed = False
        # Assigning to `allow_tf32` raises in a process that has imported PyTorch's own test utilities.
        restore.callback(torch._C._set_cudnn_allow_tf32, was_allowed)
        torch._C._set_cudnn_allow_tf32(is_allowed)
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = _precision(is_allowed)
        yield


@contextlib.contextmanager
def in_cublas(is_allowed: bool) -> Iterator[None]:
    """Allows or forbids TF32 in matmuls on a GPU."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, _precision(is_allowed)
    try:
        yield
    finally:
        matmul.fp32_precision = before


def _precision(is_allowed: bool) -> str:
    return "tf32" if is_allowed else "ieee"
