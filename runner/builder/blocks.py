"""Defines the compilation units for models whose weights are quantized in blocks, as int4 or as int8 for generation."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from runner.builder import keys
from runner.builder.generation import GenerationUnit, Graphs
from runner.builder.unit import GraphUnit, RewrittenUnit, run_passes
from runner.core import spans
from runner.core.interface.arrays import Array, Run, to_numpy
from runner.core.interface.dtypes import name_of
from runner.core.interface.signature import Signature
from runner.core.options.table import Options
from runner.core.recipes import Recipe
from runner.errors import warn
from runner.frontend.program import Program
from runner.graph.passes.decompose import Decomposed
from runner.graph.quantization import quant_file, scheme
from runner.graph.quantization.block_scheme import BlockScheme
from runner.runtime.generation.decoder import PREFILL
from runner.runtime.verify.reference import Reference
from tank.manifest import digest_of_json

if TYPE_CHECKING:
    from runner.frontend.generation.capture import GenerationProgram

# Weights are rounded to suit this many sequences of this many tokens, which the original samples.
_CALIBRATION = {4: (32, 64), 8: (32, 8)}
_ULP = torch.finfo(torch.float32).eps

BITS: Mapping[str, int | None] = {"INT4": 4, "INT8": 8, "FLOAT32": None}
"""A model that generates can have these precisions in a quantization file."""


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
            simulated_nearby=lambda inputs, steps: marked(True).run(inputs, nudge=steps * _ULP),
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
        if not scheme.linear_layers_of(scheme.prepared(self.captured).graph):
            warn(f"--dtype {self.dtype} changes nothing: the model has no linear layer to quantize.")


class BlockGenerationUnit(GenerationUnit, _InBlocks):
    def __init__(self, program: GenerationProgram, options: Options) -> None:
        super().__init__(program, "float32", options)
        self._use_blocks(options)
        self._scheme.weights = program.quantized_weights
        if options.quant_file:
            types = quant_file.read_for_generation(Path(options.quant_file), self.functions.values())
            self._scheme = self._scheme.for_layers({name: BITS[own] for name, own in types.items()})

    @property
    def reference(self) -> Reference:
        marked = functools.cache(functools.partial(self.marked, self._scheme))

        def run(rounds: bool, inputs: Sequence[Array], steps: int = 0) -> list[Array]:
            return self.scorer(marked(rounds), functools.partial(Decomposed.run, nudge=steps * _ULP))(inputs)

        return replace(
            super().reference,
            simulated=functools.partial(run, True),
            with_rounded_weights=functools.partial(run, False),
            simulated_nearby=functools.partial(run, True),
            simulates=self.dtype,
        )

    def digests(self) -> tuple[str, str]:
        graph, weights = super().digests()
        by_layer = self._scheme.bits_by_layer
        return graph if by_layer is None else digest_of_json([graph, by_layer]), weights

    def rewrite(self, recipe: Recipe) -> RewrittenUnit:
        """Adds a digest of the codes, because calibration on another machine would round some of them the other way."""
        graphs = self.marked(self._scheme).values()
        codes = (to_numpy(x) for graph in graphs for x in graph.weights.values() if x.dtype == torch.int8)
        return replace(super().rewrite(recipe), weights_digest=keys.digest_of_arrays(codes))

    def simulation(self, bits_by_layer: Mapping[str, int | None]) -> Run:
        """Returns a function that computes the logits in PyTorch, with these bits for these layers."""
        return self.scorer(self.marked(self._scheme.for_layers(bits_by_layer)))

    def marked(self, chosen: BlockScheme, rounds_inputs: bool = True) -> Graphs:
        for bits in filter(None, {self._options.block_bits, *(chosen.bits_by_layer or {}).values()}):
            self.quantize(bits)
        return {name: chosen.marked(own, rounds_inputs=rounds_inputs) for name, own in self._prepared.items()}

    @functools.cached_property
    def _prepared(self) -> Graphs:
        return {
            name: replace(own, graph=scheme.prepared(own).graph, is_prepared=True)
            for name, own in self.functions.items()
        }

    def quantize(self, bits: int) -> None:
        """Quantizes every layer, once. An encoder has no text of its own to be calibrated on, so it is only rounded."""
        if bits in self.program.quantized_bits:
            return

        def samples() -> Sequence[Array]:
            with spans.step("Sampling text to calibrate on"):
                batch, length = _CALIBRATION[bits]
                length = min(length, self.program.checkpoint.max_length)
                return self.prefill_inputs(self.sampled(batch, length, self._options.seed + 1))

        uniform = BlockScheme(bits, rounds_inputs=True)
        uniform.weights, has_encoder = self._scheme.weights, bool(self.program.original.source_names)
        with spans.step("Quantizing the weights"):
            for name, graph in self.functions.items():
                uniform.quantize_layers(graph, samples if name == PREFILL and not has_encoder else None)
        self.program.quantized_bits.add(bits)
