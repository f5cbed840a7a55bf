"""Copies a module without copying its weights."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch


def sharing_weights(model: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor] = lambda x: x) -> Any:
    """Copies a module, with new tensors over the same memory. So its mode, config, hooks and dtype are its own.

    Each tensor goes through `convert`, which may give it other memory.
    """
    with torch.inference_mode(False):
        tensors: dict[int, Any] = {id(x): convert(x.detach()) for x in model.buffers()}
        tensors |= {id(x): torch.nn.Parameter(convert(x.detach()), requires_grad=False) for x in model.parameters()}
        return copy.deepcopy(model, tensors)
