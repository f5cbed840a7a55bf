"""Defines the compilation units for models that are built in int16, int8 or float8."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import replace
from pathlib import Path

import torch

from runner.builder import keys
from runner.builder.unit import GraphUnit, RewrittenUnit, run_passes
from runner.codegen import iree_compile
from runner.core import toolchain
from runner.core.interface.arrays import to_numpy
from runner.core.interface.dtypes import name_of
from runner.core.interface.signature import Signature
from runner.core.options.table import Options
from runner.core.recipes import Recipe, fallback_order
from runner.core.targets.cuda import CudaTarget
from runner.errors import UsageError, import_extra, warn
from runner.frontend.batches import for_calibration
from runner.frontend.program import Program
from runner.graph.nodes import module_of
from runner.graph.ops import float8
from runner.graph.passes.decompose import Decomposed
from runner.graph.passes.integer_layers import is_depthwise, layers_of
from runner.graph.quantization import quant_file, scheme
from runner.runtime.verify.reference import Reference


class Float8Unit(GraphUnit):
    """Builds a model's linear layers in float8. Everything else stays at the model's own precision."""

    def __init__(self, program: Program, options: Options) -> None:
        super().__init__(program, name_of(program.dtype))
        self.dtype, self._options = "float8", options

    def check(self) -> None:
        super().check()
        target = iree_compile.target_for(self._options)
        if not (isinstance(target, CudaTarget) and target.is_hopper):
            raise UsageError(f"The float8 kernels are for sm_90, and the target is {target.name}.\nUse bfloat16.")
        if not toolchain.version("triton"):
            import_extra("triton", "cuda", "float8")
        if not scheme.float8_layers_of(scheme.prepared(self._decomposed(())).graph):
            raise UsageError(
                f"The model has no linear layer whose inputs are a multiple of {float8.K_MULTIPLE} wide, for float8.\n"
                "Use bfloat16, which --disable_quant gives a pipeline."
            )

    def reference_for(self, source: Decomposed) -> Reference:
        simulation = functools.cache(lambda: scheme.marked_for_float8(source))
        return replace(super().reference_for(source), simulated=lambda x: simulation().run(x), simulates=self.dtype)

    def rewrite_graph(self, source: Decomposed, signature: Signature, recipe: Recipe) -> RewrittenUnit:
        return run_passes(scheme.marked_for_float8(source), signature, recipe, torch.float32, self.program.dtype)


class Int16Unit(GraphUnit):
    """Builds a model's linear layers in 16-bit integers. Everything else computes in float32."""

    def __init__(self, program: Program, options: Options) -> None:
        super().__init__(program, name_of(program.dtype))
        self.dtype = "int16"

    def check(self) -> None:
        super().check()
        if not scheme.int16_layers_of(scheme.prepared(self._decomposed(())).graph):
            warn("--dtype int16 changes nothing: the model has no linear layer to quantize.")

    def reference_for(self, source: Decomposed) -> Reference:
        simulation = functools.cache(lambda: scheme.marked_for_int16(source))
        return replace(super().reference_for(source), simulated=lambda x: simulation().run(x), simulates=self.dtype)

    def rewrite_graph(self, source: Decomposed, signature: Signature, recipe: Recipe) -> RewrittenUnit:
        return run_passes(scheme.marked_for_int16(source), signature, recipe, torch.float32, torch.float32)


class Int8Unit(GraphUnit):
    def __init__(self, program: Program, options: Options) -> None:
        super().__init__(program, name_of(program.dtype))
        self.dtype, self._options = "int8", options

    def digests(self) -> tuple[str, str]:
        """Returns the two digests. Which layers have fixed scales is part of the program. The scales are weights."""
        (graph, weights), chosen = super().digests(), self._scheme
        numbers = keys.digest_of_arrays(map(to_numpy, [*chosen.input_qparams.values(), *chosen.weight_scales.values()]))
        marked = scheme.marked(self._decomposed(()), chosen).graph
        layout = [(node.name, [source.name for source in node.all_input_nodes]) for node in marked.nodes]
        return _digest(graph, layout), _digest(weights, numbers)

    def check(self) -> None:
        super().check()
        layers = layers_of(scheme.prepared(self._decomposed(())).graph)
        if all(scheme.name_of(layer) in self._scheme.float_layers or is_depthwise(layer) for layer in layers):
            warn("--dtype int8 changes nothing: the model has no linear layer or convolution to quantize.")
        missing = [layer for layer in layers if scheme.name_of(layer) not in self._scheme.input_qparams]
        if missing and self._options.calibrates:
            warn(f"`{module_of(missing[0])}` is given NaN or an infinity, so its range is found in each call.")

    def reference_for(self, source: Decomposed) -> Reference:
        (recipe,) = fallback_order(self._options, iree_compile.target_for(self._options, self.dtype))
        simulation = functools.cache(lambda: scheme.marked(source, self._scheme, limits_pairs=recipe.limits_pairs))
        return replace(super().reference_for(source), simulated=lambda inputs: simulation().run(inputs))

    def rewrite_graph(self, source: Decomposed, signature: Signature, recipe: Recipe) -> RewrittenUnit:
        marked = scheme.marked(source, self._scheme, limits_pairs=recipe.limits_pairs)
        return run_passes(marked, signature, recipe, torch.float32, torch.float32)

    @functools.cached_property
    def _scheme(self) -> scheme.Scheme:
        source, options = self._decomposed(()), self._options
        batches = for_calibration(self.program.signature, self.program.example, options)
        chosen = scheme.Scheme(scheme.calibrated(source, batches) if options.calibrates else {})
        names = [spec.name for spec in self.program.signature.inputs]
        return quant_file.read(Path(options.quant_file), source, names, chosen) if options.quant_file else chosen


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
