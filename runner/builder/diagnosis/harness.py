"""One try at a model or an excerpt: compiled afresh, run and judged, with nothing taken from the tank or left in it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from runner.builder.build_folder import BuildFolder, compiler_flags
from runner.builder.diagnosis import tensors
from runner.builder.diagnosis.origin import listing_of
from runner.builder.diagnosis.reproducer import Evidence
from runner.builder.isolated_run import NamedInputs
from runner.builder.unit import RewrittenUnit
from runner.codegen import iree_compile
from runner.core.interface.arrays import Array
from runner.core.options.table import Options
from runner.core.recipes import Recipe
from runner.core.targets.target import Target
from runner.errors import BuildError, TrialError
from runner.runtime import devices
from runner.runtime.artifact import MLIR, WEIGHTS
from runner.runtime.verify.comparator import Comparator, compare_all
from runner.runtime.verify.results import EXAMPLE, Verification
from tank.store import Store


@dataclass(frozen=True)
class Experiment:
    recipe: Recipe
    plan: Callable[[], RewrittenUnit]
    """Lazy, because rewriting the graph is one of the things that can fail."""
    names: Sequence[str]
    """Of the outputs."""
    example: Sequence[Array]
    comparators: Sequence[Comparator]
    """Empty where there is no reference."""
    work: int | None = None
    """That of the whole model, so that an excerpt runs on the same device."""

    @property
    def draws(self) -> list[NamedInputs]:
        return [(comparator.case, comparator.inputs) for comparator in self.comparators] or [(EXAMPLE, self.example)]


class ExperimentRunner:
    def __init__(self, target: Target, options: Options, store: Store) -> None:
        self.target, self._options, self._store = target, options, store

    def limited_to(self, seconds: float) -> ExperimentRunner:
        """Returns a runner whose compiles may take no more than this long."""
        timeout_s = min(max(seconds, 0), self._options.compile_timeout)
        return ExperimentRunner(self.target, replace(self._options, compile_timeout=timeout_s), self._store)

    def compile(self, case: Experiment) -> None:
        with self._scratch() as folder:
            self._compile(case, folder)

    def verify(self, case: Experiment) -> Verification:
        with self._scratch() as folder:
            self._compile(case, folder)
            if reason := self.target.why_not_here(self._options.device_index):
                return Verification(None, reason)
            outputs = self._run(case, case.draws, folder)
        if not case.comparators:
            return Verification(None, "the model has no reference to compare with")
        verdicts = compare_all(case.comparators, case.names, outputs)
        return Verification.of((check for draw in verdicts for check, _ in draw), self._settings(case).name)

    @contextlib.contextmanager
    def evidence(self, case: Experiment, error: BuildError) -> Iterator[Evidence]:
        """Runs the case as far as it goes, on the inputs that it failed with."""
        position = [name for name, _ in case.draws].index(error.draw) if isinstance(error, TrialError) else 0
        draw, comparator = case.draws[position], case.comparators[position] if case.comparators else None
        expected = comparator.expected_outputs(case.names) if comparator else []
        with self._scratch() as folder:
            with contextlib.suppress(BuildError):
                folder.pack(case.plan())
                self._compile(case, folder)
                if comparator and not self.target.why_not_here(self._options.device_index):
                    expected = comparator.compare(case.names, self._run(case, [draw], folder)[0])
            if MLIR in folder.files:
                files, guards = (
                    {name: folder.files[name] for name in (MLIR, WEIGHTS)},
                    len(case.plan().signature.guards),
                )
                yield Evidence(files, self._flags(case.recipe), self._settings(case), draw[1], expected, guards)
            else:
                yield Evidence({}, (), devices.DeviceSettings.choose(self._options, 0), draw[1], expected)

    def dump_tensors(self, case: Experiment) -> None:
        plan, flags = case.plan(), self._flags(case.recipe)
        with self._scratch() as folder:
            folder.pack(plan)
            listing, weights = listing_of(plan, self.target), folder.files[WEIGHTS]
            run = tensors.TracedRun(listing, flags, weights, plan.signature, self._settings(case), case.example)
            tensors.dump(run, self._options)

    def _flags(self, recipe: Recipe) -> list[str]:
        return iree_compile.with_absolute_paths(compiler_flags(self.target, recipe, self._options))

    def _compile(self, case: Experiment, folder: BuildFolder) -> None:
        folder.compile(case.plan().lower(self.target), case.recipe)

    def _run(self, case: Experiment, draws: Sequence[NamedInputs], folder: BuildFolder) -> list[list[Array]]:
        if WEIGHTS not in folder.files:
            folder.pack(case.plan())
        return folder.run(case.plan().signature, self._settings(case), draws)

    def _settings(self, case: Experiment) -> devices.DeviceSettings:
        return devices.DeviceSettings.choose(self._options, case.plan().work if case.work is None else case.work)

    def _scratch(self) -> contextlib.AbstractContextManager[BuildFolder]:
        return BuildFolder.in_tank(self._store, self.target, self._options)
