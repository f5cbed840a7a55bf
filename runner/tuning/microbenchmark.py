"""Builds trials that time one kernel in a program of its own, on the values that the model gives it.

The program repeats the kernel, so that the overhead of a call counts for little. The repetitions read separate
copies of the weights, so that the weights are as cold in the caches as they are in the model.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from runner.codegen import iree_compile, lowering
from runner.codegen.kernels import generation
from runner.codegen.kernels.executable import KernelKey
from runner.core.interface import tensorfile
from runner.core.interface.arrays import to_numpy, to_torch
from runner.core.interface.signature import Signature, TensorSpec
from runner.core.interface.sizes import evaluate as compute
from runner.core.interface.tree import Tree
from runner.core.schedules import KernelConfig
from runner.graph.evaluate import Evaluator, ancestors, dimensions_in
from runner.graph.nodes import value
from runner.graph.ops.tokens import ValidRows
from runner.graph.sizes import fixed
from runner.runtime.artifact import ENTRY_POINT, WEIGHTS, WEIGHTS_SCOPE
from runner.tuning import ab_benchmark as ab
from runner.tuning.trial_builder import TrialBuilder
from runner.tuning.trials import Trial

_NAME = "kernel"
_TARGET_CALL_S = 0.004
_MAX_REPETITIONS = 32
_MAX_CACHE_BYTES = 2**26


class Microbenchmark:
    def __init__(self, builder: TrialBuilder, node: Node, key: KernelKey, kernel_s: float) -> None:
        self._builder, self._node, self._key, self._kernel_s = builder, node, key, kernel_s
        self._files: dict[str, Path] = {}

    def trial(self, config: KernelConfig, seconds: float) -> Trial:
        self._files = self._files or self._prepare()
        return self._builder.trial(self._module(config), self._files, replace(self._settings, seconds=seconds))

    def _prepare(self) -> dict[str, Path]:
        """Writes the files that all trials of this kernel share, and compiles the default config as their baseline."""
        builder, node = self._builder, self._node
        names = (source.name for source in node.graph.find_nodes(op="placeholder"))
        self._inputs = dict(zip(names, builder.inputs, strict=True))
        self._dimensions = dimensions_in(node.graph, self._inputs)
        sources = [source for source in node.args if isinstance(source, Node)]
        *operands, self._result = self._values([*sources, node])
        kinds = ("weight" if source.op == "get_attr" else "input" for source in sources)
        self._operands = {f"{kind}{n}": operands[n] for n, kind in enumerate(kinds)}
        inputs, weights = (
            {name: to_numpy(tensor) for name, tensor in self._operands.items() if name.startswith(kind)}
            for kind in ("input", "weight")
        )
        weight_bytes = sum(array.nbytes for array in weights.values())
        # The model reads all its other weights between two uses of this kernel's, and the benchmark reads as much.
        working_set = min(builder.baseline.artifact.path(WEIGHTS).stat().st_size, _MAX_CACHE_BYTES)
        self._repetitions = max(1, min(_MAX_REPETITIONS, math.ceil(_TARGET_CALL_S / self._kernel_s)))
        self._copies = max(1, min(self._repetitions, working_set // max(1, weight_bytes)))
        flush = max(0, working_set - self._copies * weight_bytes) if builder.target.backend == "cpu" and weights else 0

        folder = builder.new_folder()
        files = {name: folder / name for name in (ab.BASELINE_PROGRAM, ab.BASELINE_WEIGHTS, ab.INPUTS, ab.EXPECTED)}
        files[ab.CANDIDATE_WEIGHTS] = files[ab.BASELINE_WEIGHTS]
        copies = {f"{name}.{n}": array for n in range(self._copies) for name, array in weights.items()}
        tensorfile.save(files[ab.BASELINE_WEIGHTS], copies)
        tensorfile.save(files[ab.INPUTS], inputs)
        tensorfile.save(files[ab.EXPECTED], {"result": to_numpy(self._result)})
        specs = tuple(TensorSpec.of(name, array) for name, array in inputs.items())
        signature = Signature((), (), specs, Tree("tensor"), (TensorSpec.of("result", self._result),))
        self._settings = ab.ABSettings(signature, builder.baseline.settings, 0, flush)
        default = builder.trial(self._module(()), files, self._settings)
        iree_compile.compile_program(default.mlir, default.flags, files[ab.BASELINE_PROGRAM], default.compile_timeout_s)
        return files

    def _values(self, nodes: list[Node]) -> list[torch.Tensor]:
        """Computes the nodes with PyTorch, in float32 where the program has 16 bits, and casts them to its dtypes."""
        stored = tensorfile.load(self._builder.baseline.artifact.path(WEIGHTS))
        needed = {node.name for node in ancestors(nodes)}
        given = {name: array for name, array in stored.items() if name in needed}
        given |= {name: array.copy() for name, array in self._inputs.items()}
        precision = None if self._builder.default.rewritten.gemm_dtype == "float32" else torch.float32
        values = Evaluator(nodes)({name: to_torch(array) for name, array in given.items()}, precision, _without_padding)
        return [tensor.to(value(node).dtype).contiguous() for node, tensor in zip(nodes, values, strict=True)]

    def _module(self, config: KernelConfig) -> str:
        """Returns the program's MLIR. Each repetition overwrites the previous one's result, so none can overlap."""
        key = replace(self._key, config=config)
        kernel = generation.generate({key: _NAME}, self._builder.target)[key]
        types = {name: lowering.tensor_type(tensor.shape, tensor.dtype) for name, tensor in self._operands.items()}
        result = lowering.tensor_type(self._result.shape, self._result.dtype)
        kind, formulas = ("index", kernel.dimensions) if kernel.constants is None else ("i32", kernel.constants)
        declared, body = [kernel.text], [f"%result0 = flow.tensor.empty : {result}"]
        body += [f"%size{n} = arith.constant {self._dimensions[d]} : index" for n, d in enumerate(kernel.dimensions)]
        body += [f"%scalar{n} = arith.constant {compute(f, self._dimensions)} : {kind}" for n, f in enumerate(formulas)]
        for copy, name in ((copy, name) for copy in range(self._copies) for name in types if name.startswith("weight")):
            parameter = f'#flow.parameter.named<"{WEIGHTS_SCOPE}"::"{name}.{copy}">'
            declared.append(f"util.global private @{name}.{copy} = {parameter} : {types[name]}")
            body.append(f"%{name}.{copy} = util.global.load @{name}.{copy} : {types[name]}")
        sizes = ", ".join(f"%size{n}" for n in range(len(kernel.dimensions)))
        workload = f"[{sizes}]" if sizes else ""
        scalars = [f"%scalar{n}" for n in range(len(formulas))]
        operand_types = ", ".join([*[kind] * len(formulas), *types.values(), result])
        for n in range(self._repetitions):
            tensors = [f"%{name}.{n % self._copies}" if name.startswith("weight") else f"%{name}" for name in types]
            call = f"@{_NAME}::@{_NAME}{workload}({', '.join([*scalars, *tensors])}, %result{n})"
            body.append(f"%result{n + 1} = flow.dispatch {call} : ({operand_types}) -> %result{n}")
        parameters = ", ".join(f"%{name}: {types[name]}" for name in types if name.startswith("input"))
        head = f"func.func @{ENTRY_POINT}({parameters}) -> {result} {{"
        return "\n".join([*declared, head, *body, f"return %result{self._repetitions} : {result}", "}"])


def _without_padding(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls an op of the graph so that every token counts, because the rows that a kernel skips cannot be compared."""
    if isinstance(op, ValidRows):
        args[0].fill_(fixed(op.length))  # Attention reads this same tensor of lengths.
    return op(*args, **kwargs)
