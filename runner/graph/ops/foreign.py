"""Defines the op that stands in a graph for MLIR which another importer has made. Lowering pastes that MLIR in.

The op gives one result of the only function in `mlir`. The front end that wrote `source` registers how to run it.
"""

from __future__ import annotations

import torch

NAME = "tankrun::foreign"

torch.library.define(
    NAME, "(Tensor[] inputs, SymInt[] shape, ScalarType dtype, str source, str mlir, int position) -> Tensor"
)
torch.library.register_fake(NAME, lambda inputs, shape, dtype, *_: inputs[0].new_empty(shape, dtype=dtype))

FOREIGN = torch.ops.tankrun.foreign.default
