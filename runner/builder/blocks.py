"""Defines the compilation units for models whose weights are quantized in blocks, as int4 or as int8 for generation."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from runner.builder import keys
from runner.builder.generation import GenerationUnit, Graphs
from runner.builder.unit import GraphUnit, RewrittenUnit, run_passes
from runner.core import spans
from runner.core.interface.arrays import Array, to_numpy
from runner.core.interface.dtypes import name_of
from runner.core.interface.signature import Signature
from runner.core.options.table import Options
from runner.core.recipes import Recipe
from runner.errors import warn
from runner.frontend.program import Program
from runner.graph.passes.decompose import Decomposed
from runner.graph.quantization import scheme
from runner.graph.quantization.block_scheme import BlockScheme, layers_of
from runner.runtime.generation.decoder import PREFILL
from runner.runtime.verify.reference import Reference

if TYPE_CHECKING:
    from runner.frontend.generation.capture import GenerationProgram

# Weights are rounded to suit this many sequences of this many tokens, which the original samples.
_CALIBRATION = {"int4": (32, 64), "int8": (32, 8)}


class _InBlocks(GraphUnit):
    """Builds the linear layers of each graph in blocks. Everything else computes in float32."""

    def _use_blocks(self, options: Options) -> None:
        assert options.block_bits
        self.dtype = f"int{options.block_bits}"
        self._scheme = BlockScheme(options.block_bits, rounds_inputs=options.backend == "cpu")

    def reference_for(self, source: Decomposed) -> Reference:
        marked = functools.cache(lambda rounds: self._scheme.marked(source, rounds_inputs=rounds))
        return replace(
            super().reference_for(source),
            simulated=lambda inputs: marked(True).run(inputs),
            with_rounded_weights=lambda inputs: marked(False).run(inputs),
            simulates=self.dtype,
        )

    def rewrite_graph(self, source: Decomposed, signature: Signature, recipe: Recipe) -> RewrittenUnit:
        return run_passes(self._scheme.marked(source), signature, recipe, torch.float32, torch.float32)


class BlockUnit(_InBlocks):
    def __init__(self, program: Program, options: Options) -> None:
        super().__init__(program, name_of(program.dtype))
        self._use_blocks(options)

    def check(self) -> None:
        super().check()
        if not layers_of(scheme.prepared(self._decomposed(())).graph):
            warn(f"--dtype {self.dtype} changes nothing: the model has no linear layer to quantize.")


class BlockGenerationUnit(GenerationUnit, _InBlocks):
    def __init__(self, program: GenerationProgram, options: Options) -> None:
        super().__init__(program, "float32", options)
        self._use_blocks(options)

    @property
    def reference(self) -> Reference:
        @functools.cache
        def marked(rounds: bool) -> Graphs:
            self._quantize()
            return {name: self._scheme.marked(own, rounds_inputs=rounds) for name, own in self._functions(()).items()}

        def run(rounds: bool, inputs: Sequence[Array]) -> list[Array]:
            return self.scorer(marked(rounds))(inputs)

        simulated, with_rounded_weights = (functools.partial(run, rounds) for rounds in (True, False))
        return replace(
            super().reference, simulated=simulated, with_rounded_weights=with_rounded_weights, simulates=self.dtype
        )

    def rewrite(self, recipe: Recipe) -> RewrittenUnit:
        """Adds a digest of the codes, because calibration on another machine would round some of them the other way."""
        self._quantize()
        rewritten = super().rewrite(recipe)
        return replace(
            rewritten, weights_digest=keys.digest_of_arrays(to_numpy(x.codes) for x in self._scheme.weights.values())
        )

    def _quantize(self) -> None:
        """Quantizes every layer, once. An encoder has no text of its own to be calibrated on, so it is only rounded."""
        if self._scheme.weights:
            return
        graphs, samples = self._functions(()), None
        if not self.program.original.source_names:
            with spans.step("Sampling text to calibrate on"):
                batch, length = _CALIBRATION[self.dtype]
                length = min(length, self.program.checkpoint.max_length)
                samples = self.prefill_inputs(self.sampled(batch, length, self._options.seed + 1))
        with spans.step("Quantizing the weights"):
            for name, graph in graphs.items():
                self._scheme.quantize_layers(graph, samples if name == PREFILL else None)
