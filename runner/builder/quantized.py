"""Defines the compilation units for models that are built in int16, int8 or float8."""

from __future__ import annotations

import functools
import hashlib
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path

import torch
from torch.fx import Node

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
from runner.graph.ops import float8, int16
from runner.graph.passes.decompose import Decomposed
from runner.graph.passes.integer_layers import is_depthwise, layers_of
from runner.graph.quantization import quant_file, scheme
from runner.graph.quantization.block_scheme import mixed
from runner.runtime.verify.reference import Reference


class _QuantizedUnit(GraphUnit, ABC):
    """Builds a graph whose layers are marked, and verifies it against that graph's run in PyTorch."""

    def __init__(self, program: Program, options: Options) -> None:
        super().__init__(program, name_of(program.dtype))
        self.dtype, self._options = str(options.dtype), options

    @abstractmethod
    def marked(self, source: Decomposed, *, simulates: bool) -> Decomposed: ...

    def reference_for(self, source: Decomposed) -> Reference:
        simulation = functools.cache(lambda: self.marked(source, simulates=True))
        return replace(super().reference_for(source), simulated=lambda x: simulation().run(x), simulates=self.dtype)

    def rewrite_graph(self, source: Decomposed, signature: Signature, recipe: Recipe) -> RewrittenUnit:
        others = self.program.dtype if self.dtype == "float8" else torch.float32
        return run_passes(self.marked(source, simulates=False), signature, recipe, torch.float32, others)


class Float8Unit(_QuantizedUnit):
    """Builds a model's linear layers in float8. Everything else stays at the model's own precision."""

    def check(self) -> None:
        super().check()
        target = iree_compile.target_for(self._options)
        if not (isinstance(target, CudaTarget) and target.is_hopper):
            raise UsageError(f"The float8 kernels are for sm_90, and the target is {target.name}.\nUse bfloat16.")
        if not toolchain.version("triton"):
            import_extra("triton", "cuda", "float8")
        if not scheme.float8_layers_of(scheme.prepared(self.captured).graph):
            raise UsageError(
                f"The model has no linear layer whose inputs are a multiple of {float8.K_MULTIPLE} wide, for float8.\n"
                "Use bfloat16, which --disable_quant gives a pipeline."
            )

    def marked(self, source: Decomposed, *, simulates: bool) -> Decomposed:
        return scheme.marked_by_rows(source, scheme.float8_layers_of, float8.fake_quantize)


class Int16Unit(_QuantizedUnit):
    """Builds a model's linear layers and 1x1 convolutions in 16-bit integers. Everything else computes in float32."""

    def check(self) -> None:
        super().check()
        if not scheme.int16_layers_of(scheme.prepared(self.captured).graph):
            warn(
                "--dtype int16 changes nothing: the model has no linear layer or 1x1 convolution that it can quantize."
            )

    def marked(self, source: Decomposed, *, simulates: bool) -> Decomposed:
        return scheme.marked_by_rows(source, scheme.int16_layers_of, int16.fake_quantize)


class Int8Unit(_QuantizedUnit):
    """Builds a model's layers in int8, or at the precisions that its quantization file gives them."""

    def digests(self) -> tuple[str, str]:
        """Returns the two digests. Which layers have fixed scales is part of the program. The scales are weights."""
        (graph, weights), chosen = super().digests(), self._scheme
        numbers = keys.digest_of_arrays(to_numpy(x) for own in chosen.values() for x in own.tensors)
        marked = scheme.marked(self.captured, chosen).graph
        layout = [(node.name, [source.name for source in node.all_input_nodes]) for node in marked.nodes]
        kinds = [(own.data_type, own.rotates) for own in chosen.values()]
        return _digest(graph, layout, kinds), _digest(weights, numbers)

    def check(self) -> None:
        super().check()
        layers = {layer: self._scheme[scheme.name_of(layer)] for layer in self._layers}
        if all(own.data_type == "FLOAT32" or is_depthwise(layer) for layer, own in layers.items()):
            warn("--dtype int8 changes nothing: the model has no linear layer or convolution that it can quantize.")
        missing = [layer for layer, own in layers.items() if own.input_qparams is None and not own.tensors]
        if missing and self._options.calibrates:
            warn(f"`{module_of(missing[0])}` is given NaN or an infinity, so its range is found in each call.")

    def reference_for(self, source: Decomposed) -> Reference:
        has_bfloat16 = any(own.data_type == "BFLOAT16" for own in self._scheme.values())
        return replace(super().reference_for(source), simulates_roughly=has_bfloat16)

    def marked(self, source: Decomposed, *, simulates: bool) -> Decomposed:
        return mixed(source, self._scheme, limits_pairs=self._limits_pairs, simulates=simulates)

    def rewrite_graph(self, source: Decomposed, signature: Signature, recipe: Recipe) -> RewrittenUnit:
        marked = mixed(source, self._scheme, limits_pairs=recipe.limits_pairs)
        return run_passes(marked, signature, recipe, torch.float32, torch.float32)

    @functools.cached_property
    def _limits_pairs(self) -> bool:
        return fallback_order(self._options, iree_compile.target_for(self._options, self.dtype))[0].limits_pairs

    @functools.cached_property
    def _layers(self) -> list[Node]:
        return layers_of(scheme.prepared(self.captured).graph)

    @functools.cached_property
    def _scheme(self) -> scheme.Scheme:
        source, options = self.captured, self._options
        batches = for_calibration(self.program.signature, self.program.example, options)
        ranges = scheme.calibrated(source, batches) if options.calibrates else {}
        chosen = {
            name: scheme.LayerScheme(input_qparams=ranges.get(name)) for name in map(scheme.name_of, self._layers)
        }
        names = [spec.name for spec in self.program.signature.inputs]
        return quant_file.read(Path(options.quant_file), source, names, chosen) if options.quant_file else chosen


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
