"""From a build's failure to the ops that cause it, and to a way round them where PyTorch knows one."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from runner.builder.diagnosis import reproducer, subgraph
from runner.builder.diagnosis.harness import Experiment, ExperimentRunner
from runner.builder.diagnosis.origin import origin_of
from runner.builder.diagnosis.search import smallest_failing
from runner.builder.unit import CompilationUnit, GraphUnit, RewrittenUnit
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
from runner.runtime.verify.comparator import Comparator
from runner.runtime.verify.results import EXAMPLE, Fault, FaultKind
from tank.store import Store

_log = logging.getLogger("tankrun")

# An error that only builds up over a whole model would have the search try each op in turn.
_MAX_EXCERPTS = 80
UNFAITHFUL = "The graph that PyTorch captured differs from the original even before it is compiled"


@dataclass(frozen=True)
class Finding:
    fault: Fault
    case: Experiment
    """The smallest that was seen to fail."""
    error: BuildError
    """How that case fails."""
    ops: tuple[Node, ...] = ()
    is_in_capture: bool = False
    """Whether the captured graph is wrong already, so that every recipe would be."""
    is_cut_short: bool = False
    """Whether the search ran out of time."""


class Bisector:
    def __init__(
        self, unit: CompilationUnit, verifier: Verifier | None, target: Target, store: Store, options: Options
    ) -> None:
        self._unit, self._verifier, self._options = unit, verifier, options
        self.experiments = ExperimentRunner(target, options, store)
        self.findings: list[Finding] = []
        self._seconds_left = options.bisect_timeout

    def locate(self, recipe: Recipe, error: BuildError) -> Finding:
        """Finds the ops that a recipe fails on, and says in the fault whether decomposing one of them would avoid it.

        The searches that find no such workaround share one time limit.
        """
        start = time.monotonic()
        finding = self._locate(recipe, error, start + self._seconds_left)
        if (op := self._way_round(finding)) is None:
            self._seconds_left -= time.monotonic() - start
        self.findings.append(replace(finding, fault=replace(finding.fault, decomposed=op)))
        return self.findings[-1]

    def report(self, finding: Finding) -> Fault:
        """The fault, with a reproducer written for it."""
        with self.experiments.evidence(finding.case, finding.error) as evidence:
            return replace(finding.fault, reproducer=str(reproducer.write(finding.fault, evidence, self._options)))

    def whole(self, recipe: Recipe) -> Experiment:
        """The model itself. Rewriting it may fail already."""
        plan = self._unit.rewrite(recipe)
        comparators = self._verifier.comparators(self._verifier.narrowed(plan.signature)) if self._verifier else []
        return Experiment(recipe, lambda: plan, self._output_names, self._unit.program.example, comparators)

    @property
    def _output_names(self) -> list[str]:
        return [spec.name for spec in self._unit.program.signature.outputs]

    def _locate(self, recipe: Recipe, error: BuildError, deadline: float) -> Finding:
        if isinstance(error, TrialError):
            whole = self.whole(recipe)
            draw, inputs, work = error.draw, dict(whole.draws)[error.draw], whole.plan().work
        else:
            draw, inputs, work = EXAMPLE, self._unit.program.example, None
            comparators = [self._verifier.example] if self._verifier else []
            whole = Experiment(
                recipe, functools.cache(lambda: self.whole(recipe).plan()), self._output_names, inputs, comparators
            )
        unlocated = Finding(Fault(_kind(error), recipe.name, error.headline), whole, error)
        if not isinstance(unit := self._unit, GraphUnit):
            return unlocated
        if isinstance(error, VerificationError) and not self._is_faithful(unit, whole, draw):
            fault = replace(unlocated.fault, problem=f"{error.headline}. {UNFAITHFUL}")
            return replace(unlocated, fault=fault, is_in_capture=not recipe.decomposed)

        if (left := deadline - time.monotonic()) > 0:
            _log.warning("Looking for the op at fault, for at most %.0f s (--bisect-timeout).", left)
        failures: dict[tuple[Node, ...], tuple[Experiment, BuildError]] = {}
        allowance = iter(range(_MAX_EXCERPTS))

        def fails(ops: tuple[Node, ...]) -> bool:
            if next(allowance, None) is None or time.monotonic() > deadline:
                return False
            case = self._case_of(unit, recipe, ops, draw, inputs)
            if case and (failure := self._failure_of(case := replace(case, work=work), error, deadline)):
                failures[ops] = case, failure
            return ops in failures

        every = subgraph.ops_of(unit.decomposed(recipe).graph)
        ops = smallest_failing(every, fails, self._suspects(every, error))
        if time.monotonic() > deadline and len(ops or ()) != 1:  # The last op of an unfinished search may be innocent.
            case, failure = failures[min(failures, key=len)] if failures else (whole, error)
            return Finding(unlocated.fault, case, failure, is_cut_short=True)
        if not ops:
            return unlocated
        origins = tuple(map(origin_of, ops))
        fault = Fault(_kind(error), recipe.name, failures[ops][1].headline, origins[-1], origins)
        return Finding(fault, *failures[ops], ops)

    def _is_faithful(self, unit: GraphUnit, whole: Experiment, draw: str) -> bool:
        comparator = next(comparator for comparator in whole.comparators if comparator.case == draw)
        try:
            outputs = unit.decomposed(whole.recipe).run(comparator.inputs)
        except (RuntimeError, IndexError):
            return False
        return all(check.passed for check, _ in comparator.compare(whole.names, outputs))

    def _suspects(self, ops: Sequence[Node], error: BuildError) -> Iterator[tuple[Node, ...]]:
        """What an earlier recipe failed on, and the first call of each op that the compiler names."""
        for finding in self.findings:
            if finding.ops and finding.fault.kind == _kind(error) and set(finding.ops) <= set(ops):
                yield finding.ops
        for name in dict.fromkeys(re.findall(r"\b\w+\.\w+(?=[.'\" ])", str(error).replace("torch.", ""))):
            if named := [op for op in ops if str(op.target).startswith(f"{name}.")]:
                yield (named[0],)

    def _case_of(
        self, unit: GraphUnit, recipe: Recipe, ops: Sequence[Node], draw: str, inputs: Sequence[Array]
    ) -> Experiment | None:
        if (part := subgraph.cut(unit.decomposed(recipe), ops, inputs)) is None:
            return None
        signature = replace(
            unit.program.signature,
            inputs=tuple(TensorSpec.of(name, array) for name, array in part.inputs.items()),
            outputs=tuple(TensorSpec.of(name, array) for name, array in part.outputs.items()),
            sizes=Sizes(),
        )
        arrays, options = list(part.inputs.values()), self._options
        comparator = Comparator(unit.reference_for(part.source), draw, arrays, options.rtol, options.atol)
        plan: Callable[[], RewrittenUnit] = functools.cache(lambda: unit.rewrite_graph(part.source, signature, recipe))
        return Experiment(recipe, plan, list(part.outputs), arrays, [comparator])

    def _failure_of(self, case: Experiment, like: BuildError, deadline: float) -> BuildError | None:
        """Another kind of failure is another fault, and following it would lead away from this one."""
        rig = self.experiments.limited_to(deadline - time.monotonic())
        try:
            if isinstance(like, TrialError):
                rig.verify(case).or_raise()
            else:
                rig.compile(case)
        except BuildError as error:
            if _kind(error) == _kind(like) and not isinstance(error, CompileTimeoutError):
                return error
        return None

    def _way_round(self, finding: Finding) -> str | None:
        """An op that the graph can do without. For a fault in our own kernels, the way round is the next recipe."""
        unit, recipe = self._unit, finding.case.recipe
        if not isinstance(unit, GraphUnit) or not finding.ops or _has_kernels(finding.case):
            return None
        for op in dict.fromkeys(node.target for node in reversed(finding.ops)):
            if str(op) not in recipe.decomposed and decompositions.in_reserve(op):
                with contextlib.suppress(ModelError, UsageError):
                    graph = unit.decomposed(recipe.decomposing(str(op))).graph
                    if all(node.target is not op for node in graph.nodes):
                        return str(op)
        return None


def _has_kernels(case: Experiment) -> bool:
    try:
        graph = case.plan().graph
    except BuildError:
        return False
    return graph is not None and any(isinstance(node.target, FusedOp) for node in graph.nodes)


def _kind(error: BuildError) -> FaultKind:
    return "mismatch" if isinstance(error, VerificationError) else "run" if isinstance(error, TrialError) else "compile"
