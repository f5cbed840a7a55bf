"""Bisects a graph to the ops that a build fails on, and finds out whether decomposing one of them avoids the fault."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from runner.builder.diagnosis import reproducer, subgraph
from runner.builder.diagnosis.harness import Experiment, ExperimentRunner
from runner.builder.diagnosis.origin import origin_of
from runner.builder.diagnosis.search import smallest_failing
from runner.builder.unit import CompilationUnit, GraphUnit
from runner.builder.verifier import Verifier
from runner.core.interface.arrays import Array
from runner.core.interface.signature import TensorSpec
from runner.core.interface.sizes import Sizes
from runner.core.options.table import Options
from runner.core.recipes import Recipe
from runner.core.targets.target import Target
from runner.errors import BuildError, CompileTimeoutError, ModelError, TrialError, UsageError, VerificationError
from runner.graph.ops.fused import FusedOp
from runner.graph.passes import decompositions
from runner.graph.passes.decompose import Decomposed
from runner.runtime.verify.comparator import Comparator
from runner.runtime.verify.results import EXAMPLE, Fault, FaultKind
from tank.store import Store

_log = logging.getLogger("tankrun")

# Without a limit, an error that only builds up over a whole model would have the search try each op in turn.
_MAX_SUBGRAPHS = 80
UNFAITHFUL = "The graph that PyTorch captured differs from the original even before it is compiled"


@dataclass(frozen=True)
class Finding:
    fault: Fault
    experiment: Experiment
    """This is the smallest experiment that was seen to fail, and `error` is how it fails."""
    error: BuildError
    ops: tuple[Node, ...] = ()
    is_in_capture: bool = False
    """This is set if the captured graph is wrong already, so that every recipe would be."""
    is_cut_short: bool = False
    """This is set if the search ran out of time."""


class Bisector:
    def __init__(
        self, unit: CompilationUnit, verifier: Verifier | None, target: Target, store: Store, options: Options
    ) -> None:
        self._unit, self._verifier, self._options = unit, verifier, options
        self.experiments = ExperimentRunner(target, options, store)
        self.findings: list[Finding] = []
        self._seconds_left = options.bisect_timeout
        self._output_names = [spec.name for spec in unit.program.signature.outputs]

    def locate(self, recipe: Recipe, error: BuildError) -> Finding:
        """Finds the ops that a recipe fails on, and says in the fault whether decomposing one of them would avoid it.

        The searches that find no such workaround share one time limit.
        """
        start = time.monotonic()
        finding = self._locate(recipe, error, start + self._seconds_left)
        if (op := self._op_to_decompose(finding)) is None:
            self._seconds_left -= time.monotonic() - start
        self.findings.append(replace(finding, fault=replace(finding.fault, decomposed=op)))
        return self.findings[-1]

    def report(self, finding: Finding) -> Fault:
        """Writes a reproducer, and returns the fault with its path."""
        with self.experiments.evidence(finding.experiment, finding.error) as evidence:
            return replace(finding.fault, reproducer=str(reproducer.write(finding.fault, evidence, self._options)))

    def whole(self, recipe: Recipe) -> Experiment:
        """Returns the experiment for the whole model. It raises if the graph cannot be rewritten."""
        rewritten = self._unit.rewrite(recipe)
        comparators = self._verifier.comparators(self._verifier.narrowed(rewritten.signature)) if self._verifier else []
        return Experiment(recipe, lambda: rewritten, self._output_names, self._unit.program.example, comparators)

    def _locate(self, recipe: Recipe, error: BuildError, deadline: float) -> Finding:
        if isinstance(error, TrialError):
            whole = self.whole(recipe)
            case, inputs, work = error.draw, dict(whole.cases)[error.draw], whole.rewrite().work
        else:
            case, inputs, work = EXAMPLE, self._unit.program.example, None
            comparators = [self._verifier.example] if self._verifier else []
            rewrite = functools.cache(lambda: self.whole(recipe).rewrite())
            whole = Experiment(recipe, rewrite, self._output_names, inputs, comparators)
        unlocated = Finding(Fault(_kind(error), recipe.name, error.headline), whole, error)
        if not isinstance(unit := self._unit, GraphUnit):
            return unlocated
        if isinstance(error, VerificationError) and not self._is_faithful(unit, whole, case):
            fault = replace(unlocated.fault, problem=f"{error.headline}. {UNFAITHFUL}")
            return replace(unlocated, fault=fault, is_in_capture=not recipe.decomposed)

        if (left := deadline - time.monotonic()) > 0:
            _log.warning("Looking for the op at fault, for at most %.0f s (--bisect-timeout).", left)
        failures: dict[tuple[Node, ...], tuple[Experiment, BuildError]] = {}
        allowance = iter(range(_MAX_SUBGRAPHS))

        def fails(graph: Decomposed, given: Sequence[Array], ops: tuple[Node, ...]) -> bool:
            if next(allowance, None) is None or time.monotonic() > deadline:
                return False
            experiment = self._experiment_for(unit, recipe, subgraph.cut(graph, ops, given), case)
            experiment = experiment and replace(experiment, work=work)
            if experiment and (failure := self._failure_of(experiment, error, deadline)):
                failures[ops] = experiment, failure
            return ops in failures

        ops = None
        for graph, given in unit.graphs_run_by(recipe, inputs):
            every = subgraph.ops_of(graph.graph)
            ops = ops or smallest_failing(every, functools.partial(fails, graph, given), self._suspects(every, error))
        if time.monotonic() > deadline and len(ops or ()) != 1:  # The last op of an unfinished search may be innocent.
            experiment, failure = failures[min(failures, key=len)] if failures else (whole, error)
            return Finding(unlocated.fault, experiment, failure, is_cut_short=True)
        if not ops:
            return unlocated
        origins = tuple(map(origin_of, ops))
        fault = Fault(_kind(error), recipe.name, failures[ops][1].headline, origins[-1], origins)
        return Finding(fault, *failures[ops], ops)

    def _is_faithful(self, unit: GraphUnit, whole: Experiment, case: str) -> bool:
        comparator = next(comparator for comparator in whole.comparators if comparator.case == case)
        try:
            outputs = unit.run_graphs(whole.recipe, comparator.inputs)
        except (RuntimeError, IndexError):
            return False
        return all(check.passed for check, _ in comparator.compare(whole.output_names, outputs))

    def _suspects(self, ops: Sequence[Node], error: BuildError) -> Iterator[tuple[Node, ...]]:
        """Yields the ops to try first: those that an earlier recipe failed on, and those that the compiler names."""
        for finding in self.findings:
            if finding.ops and finding.fault.kind == _kind(error) and set(finding.ops) <= set(ops):
                yield finding.ops
        for name in dict.fromkeys(re.findall(r"\b\w+\.\w+(?=[.'\" ])", str(error).replace("torch.", ""))):
            if named := [op for op in ops if str(op.target).startswith(f"{name}.")]:
                yield (named[0],)

    def _experiment_for(
        self, unit: GraphUnit, recipe: Recipe, part: subgraph.Subgraph | None, case: str
    ) -> Experiment | None:
        if part is None:
            return None
        signature = replace(
            unit.program.signature,
            inputs=tuple(TensorSpec.of(name, array) for name, array in part.inputs.items()),
            outputs=tuple(TensorSpec.of(name, array) for name, array in part.outputs.items()),
            sizes=Sizes(),
            state=(),
            functions={},
            stages={},
            host_code=None,
        )
        arrays, options = list(part.inputs.values()), self._options
        comparator = Comparator(unit.reference_for(part.decomposed), case, arrays, options.rtol, options.atol)
        rewrite = functools.cache(functools.partial(unit.rewrite_graph, part.decomposed, signature, recipe))
        return Experiment(recipe, rewrite, list(part.outputs), arrays, [comparator])

    def _failure_of(self, experiment: Experiment, like: BuildError, deadline: float) -> BuildError | None:
        """Returns the experiment's error if it is of the same kind. Another kind would be another fault."""
        experiments = self.experiments.limited_to(deadline - time.monotonic())
        try:
            if isinstance(like, TrialError):
                experiments.verify(experiment).or_raise()
            else:
                experiments.compile(experiment)
        except BuildError as error:
            if _kind(error) == _kind(like) and not isinstance(error, CompileTimeoutError):
                return error
        return None

    def _op_to_decompose(self, finding: Finding) -> str | None:
        """Returns a failing op that can be decomposed. A fault in our own kernels is left to the next recipe."""
        unit, recipe = self._unit, finding.experiment.recipe
        if not isinstance(unit, GraphUnit) or not finding.ops or _has_kernels(finding.experiment):
            return None
        for op in dict.fromkeys(node.target for node in reversed(finding.ops)):
            if str(op) not in recipe.decomposed and decompositions.fallback_for(op):
                with contextlib.suppress(ModelError, UsageError):
                    graphs = unit.graphs_run_by(recipe.decomposing(str(op)), unit.program.example)
                    if all(node.target is not op for own, _ in graphs for node in own.graph.nodes):
                        return str(op)
        return None


def _has_kernels(experiment: Experiment) -> bool:
    try:
        graph = experiment.rewrite().graph
    except BuildError:
        return False
    return graph is not None and any(isinstance(node.target, FusedOp) for node in graph.nodes)


def _kind(error: BuildError) -> FaultKind:
    return "mismatch" if isinstance(error, VerificationError) else "run" if isinstance(error, TrialError) else "compile"
