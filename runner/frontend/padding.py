"""Implements --skip-padding, by making the model return zeros at the positions that its attention mask hides.

This changes the model itself, so every recipe, device and reference agrees on the result. That nothing then reads the
padding is for `graph.passes.padding` to discover.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from runner.core.interface.arrays import Array, Run, to_numpy, to_torch
from runner.core.interface.signature import TensorSpec
from runner.errors import UsageError
from runner.runtime.verify.cases import resized

MASK = "attention_mask"


@dataclass(frozen=True)
class ZeroedPadding:
    mask: int
    """The attention mask is the input at this position."""
    outputs: frozenset[int]
    """The outputs at these positions start with the mask's two axes."""

    @classmethod
    def find(cls, inputs: Sequence[TensorSpec], example: Sequence[Array], run: Run) -> ZeroedPadding:
        """Runs the model at two lengths, since the size of an output's axis may equal one length by chance."""
        masks = [n for n, spec in enumerate(inputs) if spec.name.rpartition(".")[2] == MASK and len(spec.shape) == 2]
        if len(masks) != 1:
            raise UsageError(
                f"--skip-padding needs one input that is called `{MASK}` and has the shape [batch, length].\n"
                "Give the example one, or leave the flag out."
            )
        tokens = example[masks[0]].shape
        other = (tokens[0], tokens[1] - 1 or 2)
        results = run(example)
        try:
            others = run([resized(x, other + x.shape[2:]) if x.shape[:2] == tokens else x for x in example])
        except UsageError as error:
            raise UsageError(
                f"--skip-padding needs a model that takes other lengths than {tokens[1]}.\nLeave the flag out."
            ) from error
        shapes = ((a.shape[:2], b.shape[:2]) for a, b in zip(results, others, strict=True))
        return cls(masks[0], frozenset(n for n, pair in enumerate(shapes) if pair == (tokens, other)))

    def apply(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        is_token = inputs[self.mask] != 0
        return [
            torch.where(is_token[(..., *[None] * (x.dim() - 2))], x, x.new_zeros(())) if n in self.outputs else x
            for n, x in enumerate(outputs)
        ]

    def around(self, run: Run) -> Run:
        def zeroing(inputs: Sequence[Array]) -> list[Array]:
            tensors = ([to_torch(array.copy()) for array in arrays] for arrays in (inputs, run(inputs)))
            return [*map(to_numpy, self.apply(*tensors))]

        return zeroing
