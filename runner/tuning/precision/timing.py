"""Measures each group's time at each precision, in trials that build the whole model with one precision.

A layer is thus timed with its real epilogue, and with its weights as cold in the caches as they are in a real call.
"""

from __future__ import annotations

import collections
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch.fx import Node

from runner.builder.build_folder import BuildFolder, compiler_flags
from runner.builder.fallback import recipes_for
from runner.builder.job import Job
from runner.builder.unit import RewrittenUnit
from runner.codegen import iree_compile
from runner.codegen.kernels import generation
from runner.core.interface import tensorfile
from runner.core.interface.arrays import Array
from runner.core.targets.target import Target
from runner.graph.evaluate import ancestors
from runner.graph.ops.blocks import QuantizeBlocks
from runner.graph.ops.int16 import Int16Rows
from runner.graph.ops.quantized import Quantize
from runner.graph.ops.winograd import WinogradInput
from runner.graph.passes.constants import Constant
from runner.graph.passes.views import before_reshapes
from runner.graph.quantization.block_scheme import STANDS_FOR
from runner.perf.bench.results import Speedup
from runner.runtime.artifact import PROGRAM, WEIGHTS
from runner.runtime.loaded import LoadedModel
from runner.tuning import ab_benchmark as ab
from runner.tuning.precision.layers import LayerGroup
from runner.tuning.results import TrialOutcome
from runner.tuning.trials import Trial

_SECONDS, _TIMEOUT_S = 1.5, 600
# These kernels prepare the input of the layer that follows them.
_BEFORE_A_LAYER = (Quantize, Int16Rows, QuantizeBlocks, WinogradInput)


@dataclass(frozen=True)
class UniformTiming:
    """Holds the outcome of one trial."""

    speedup: Speedup | None
    """This is None if the trial failed, and `failure` then says how."""
    times: tuple[float, ...] = ()
    """Each group takes this fraction of the time of the whole model in float32."""
    failure: str | None = None


class UniformTrial:
    def __init__(
        self, job: Job, baseline: LoadedModel, groups: Sequence[LayerGroup], inputs: Sequence[Array], parent: Path
    ) -> None:
        """Prepares to time the job's build against the baseline, on these inputs."""
        (unit, _), options, path = job.capture(), job.options, baseline.artifact.path
        target = iree_compile.target_for(options, unit.gemm_dtype)
        recipe = recipes_for(unit, options, target)[0] if options.dtype else baseline.recipe
        rewritten, folder = unit.rewrite(recipe), BuildFolder(Path(tempfile.mkdtemp(dir=parent)), target, options)
        folder.pack(rewritten)
        tensorfile.save(folder.path / ab.INPUTS, {str(position): array for position, array in enumerate(inputs)})
        files = {ab.BASELINE_PROGRAM: path(PROGRAM), ab.BASELINE_WEIGHTS: path(WEIGHTS)}
        files |= {ab.INPUTS: folder.path / ab.INPUTS, ab.CANDIDATE_WEIGHTS: folder.files[WEIGHTS]}
        is_one_graph = rewritten.graph is not None
        settings = ab.ABSettings(baseline.signature, baseline.settings, _SECONDS, compares=False, profiles=is_one_graph)
        flags = tuple(iree_compile.with_absolute_paths(compiler_flags(target, recipe, options)))
        self.trial = Trial(rewritten.lower(target), flags, (), files, settings, options.compile_timeout, _TIMEOUT_S)
        self._groups, self._owners = groups, [*_owners(rewritten, target, groups)] if is_one_graph else []

    def timing(self, outcome: TrialOutcome) -> UniformTiming:
        """Divides the call's time among the groups. Decoding is bound by memory, so there the weights' sizes do."""
        if not outcome.gain:
            return UniformTiming(None, failure=f"{outcome.kind}: {outcome.detail}")
        spent = [0.0 if self._owners else float(group.weights) for group in self._groups]
        calls = collections.Counter(kernel for kernel, _ in self._owners)
        for kernel, position in self._owners:
            spent[position] += outcome.kernel_ms.get(kernel, 0) / calls[kernel]
        return UniformTiming(outcome.gain, tuple(own / (sum(spent) or 1) / outcome.gain.ratio for own in spent))


def _owners(rewritten: RewrittenUnit, target: Target, groups: Sequence[LayerGroup]) -> Iterator[tuple[str, int]]:
    """Yields each call of a kernel with the position of the group that it counts for.

    That is the group whose weights it reads, or whose input it prepares, or else the one that came last before it.
    """
    keys = generation.keys_in(rewritten.nodes, target, rewritten.gemm_dtype)
    kernels = generation.names_of(keys.values())
    by_weight = {word: n for n, group in enumerate(groups) for name in group.labels for word in name.split()}
    latest, waiting = 0, list[str]()
    for node in (node for node in rewritten.nodes if node.name in keys):
        waiting.append(kernels[keys[node.name]])
        if not isinstance(node.target, _BEFORE_A_LAYER):
            latest = next(
                (by_weight[own] for own in _weights_of(node, rewritten.weights.tensors) if own in by_weight), latest
            )
            yield from ((kernel, latest) for kernel in waiting)
            waiting = []


def _weights_of(kernel: Node, constants: Mapping[str, Constant | Array]) -> Iterator[str]:
    """Yields the names of the original weights behind a kernel's second operand, which is a layer's packed weight."""
    for source in kernel.all_input_nodes[1:2]:
        if isinstance(constant := constants.get(before_reshapes(source).name), Constant):
            yield from (node.meta.get(STANDS_FOR, node.name) for node in ancestors([constant.node]))
