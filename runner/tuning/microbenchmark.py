"""A kernel by itself, on the values that the model gives it.

It runs several times in a row, so that a call's own cost counts for little. Each time has its own copy of the
weights, which so come from as far away as they do in the model.
"""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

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
from runner.graph.evaluate import ancestors, dimensions_in, evaluate
from runner.graph.nodes import value
from runner.runtime.artifact import ENTRY_POINT, WEIGHTS, WEIGHTS_SCOPE
from runner.tuning import ab_benchmark
from runner.tuning.trial_builder import TrialBuilder
from runner.tuning.trials import Trial

_NAME = "kernel"
_CALL_S = 0.004
_MOST_LINKS = 32
_PAST_THE_CACHES = 2**26


class Microbenchmark:
    def __init__(self, shop: TrialBuilder, node: Node, use: KernelKey, kernel_s: float) -> None:
        self._shop, self._node, self._use, self._kernel_s = shop, node, use, kernel_s
        self._files: dict[str, Path] = {}

    def trial(self, choice: KernelConfig, seconds: float) -> Trial:
        self._files = self._files or self._prepare()
        return self._shop.trial(self._module(choice), self._files, replace(self._rules, seconds=seconds))

    def _prepare(self) -> dict[str, Path]:
        """The files that all of its trials share, with the default's program among them."""
        shop, node, artifact = self._shop, self._node, self._shop.loaded.artifact
        names = (source.name for source in node.graph.find_nodes(op="placeholder"))
        self._inputs = dict(zip(names, shop.inputs, strict=True))
        self._dimensions = dimensions_in(node.graph, self._inputs)
        sources = [source for source in node.args if isinstance(source, Node)]
        *operands, self._result = self._values([*sources, node])
        self._operands = {
            f"{'weight' if s.op == 'get_attr' else 'input'}{n}": operands[n] for n, s in enumerate(sources)
        }
        inputs, weights = (
            {name: to_numpy(tensor) for name, tensor in self._operands.items() if name.startswith(kind)}
            for kind in ("input", "weight")
        )
        each = sum(array.nbytes for array in weights.values())
        distance = min(artifact.path(WEIGHTS).stat().st_size, _PAST_THE_CACHES)
        self._links = max(1, min(_MOST_LINKS, math.ceil(_CALL_S / self._kernel_s)))
        self._copies = max(1, min(self._links, distance // max(1, each)))

        folder = shop.new_folder()
        files = {name: folder / name for name in (*ab_benchmark.HOLDER, ab_benchmark.INPUTS, ab_benchmark.EXPECTED)}
        files[ab_benchmark.CANDIDATE[1]] = folder / ab_benchmark.HOLDER[1]
        copies = {f"{name}.{n}": array for n in range(self._copies) for name, array in weights.items()}
        tensorfile.save(folder / ab_benchmark.HOLDER[1], copies)
        tensorfile.save(folder / ab_benchmark.INPUTS, inputs)
        tensorfile.save(folder / ab_benchmark.EXPECTED, {"result": to_numpy(self._result)})
        specs = tuple(TensorSpec.of(name, array) for name, array in inputs.items())
        signature = Signature((), (), specs, Tree("tensor"), (TensorSpec.of("result", self._result),))
        sweep = max(0, distance - self._copies * each) if shop.target.backend == "cpu" and weights else 0
        self._rules = ab_benchmark.Rules(signature, shop.loaded.settings, 0, sweep)
        default = shop.trial(self._module(()), files, self._rules)
        iree_compile.compile_program(
            default.mlir, default.flags, folder / ab_benchmark.HOLDER[0], default.compile_timeout_s
        )
        return files

    def _values(self, nodes: list[Node]) -> list[torch.Tensor]:
        """By PyTorch, in float32 wherever the program has 16 bits, and then in the program's types."""
        shop = self._shop
        stored, needed = tensorfile.load(shop.loaded.artifact.path(WEIGHTS)), {node.name for node in ancestors(nodes)}
        given = {name: array for name, array in stored.items() if name in needed}
        given |= {name: array.copy() for name, array in self._inputs.items()}
        precision = None if shop.default.rewritten.gemm_dtype == "float32" else torch.float32
        values = evaluate(nodes, {name: to_torch(array) for name, array in given.items()}, precision)
        return [tensor.to(value(node).dtype).contiguous() for node, tensor in zip(nodes, values, strict=True)]

    def _module(self, choice: KernelConfig) -> str:
        """Each link writes over the result of the one before, and so must wait for it."""
        use = replace(self._use, choice=choice)
        kernel = generation.generate({use: _NAME}, self._shop.target)[use]
        types = {name: lowering.tensor_type(tensor.shape, tensor.dtype) for name, tensor in self._operands.items()}
        result = lowering.tensor_type(self._result.shape, self._result.dtype)
        kind, formulas = ("index", kernel.dimensions) if kernel.constants is None else ("i32", kernel.constants)
        declared, body = [kernel.text], [f"%link0 = flow.tensor.empty : {result}"]
        body += [f"%size{n} = arith.constant {self._dimensions[d]} : index" for n, d in enumerate(kernel.dimensions)]
        body += [f"%scalar{n} = arith.constant {compute(f, self._dimensions)} : {kind}" for n, f in enumerate(formulas)]
        for copy, name in ((copy, name) for copy in range(self._copies) for name in types if name.startswith("weight")):
            parameter = f'#flow.parameter.named<"{WEIGHTS_SCOPE}"::"{name}.{copy}">'
            declared.append(f"util.global private @{name}.{copy} = {parameter} : {types[name]}")
            body.append(f"%{name}.{copy} = util.global.load @{name}.{copy} : {types[name]}")
        sizes = ", ".join(f"%size{n}" for n in range(len(kernel.dimensions)))
        for link in range(self._links):
            operands = [f"%scalar{n}" for n in range(len(formulas))]
            operands += [
                f"%{name}.{link % self._copies}" if name.startswith("weight") else f"%{name}" for name in types
            ]
            call = f"@{_NAME}::@{_NAME}{f'[{sizes}]' * bool(sizes)}({', '.join(operands)}, %link{link})"
            taken = ", ".join([*[kind] * len(formulas), *types.values(), result])
            body.append(f"%link{link + 1} = flow.dispatch {call} : ({taken}) -> %link{link}")
        parameters = ", ".join(f"%{name}: {own}" for name, own in types.items() if name.startswith("input"))
        head = f"func.func @{ENTRY_POINT}({parameters}) -> {result} {{"
        return "\n".join([*declared, head, *body, f"return %link{self._links} : {result}", "}"])
