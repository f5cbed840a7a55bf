"""Compiles, runs and verifies a model or a subgraph afresh, without reading the tank or storing anything in it."""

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
from runner.runtime.artifact import MLIR, WEIGHTS
from runner.runtime.devices import DeviceSettings
from runner.runtime.verify.comparator import Comparator, compare_all
from runner.runtime.verify.results import EXAMPLE, Verification
from tank.store import Store


@dataclass(frozen=True)
class Experiment:
    recipe: Recipe
    rewrite: Callable[[], RewrittenUnit]
    """The graph is rewritten only on demand, because rewriting is one of the things that can fail."""
    output_names: Sequence[str]
    example: Sequence[Array]
    comparators: Sequence[Comparator]
    """There are no comparators if the model has no original to compare with."""
    work: int | None = None
    """A subgraph is given the whole model's amount of work, so that it runs with the same threads."""

    @property
    def cases(self) -> list[NamedInputs]:
        return [(comparator.case, comparator.inputs) for comparator in self.comparators] or [(EXAMPLE, self.example)]


class ExperimentRunner:
    def __init__(self, target: Target, options: Options, store: Store) -> None:
        self.target, self._options, self._store = target, options, store

    def limited_to(self, seconds: float) -> ExperimentRunner:
        """Returns a runner whose compiles may take no more than this long."""
        timeout_s = min(max(seconds, 0), self._options.compile_timeout)
        return ExperimentRunner(self.target, replace(self._options, compile_timeout=timeout_s), self._store)

    def compile(self, experiment: Experiment) -> None:
        with self._scratch() as folder:
            self._compile(experiment, folder)

    def verify(self, experiment: Experiment) -> Verification:
        with self._scratch() as folder:
            self._compile(experiment, folder)
            if reason := self.target.why_not_here(self._options.device_index):
                return Verification(None, reason)
            outputs = self._run(experiment, experiment.cases, folder)
        if not experiment.comparators:
            return Verification(None, "the model has no reference to compare with")
        results = compare_all(experiment.comparators, experiment.output_names, outputs)
        return Verification.of((check for case in results for check, _ in case), self._settings(experiment).name)

    @contextlib.contextmanager
    def evidence(self, experiment: Experiment, error: BuildError) -> Iterator[Evidence]:
        """Runs the experiment as far as it goes on the inputs that it failed with, for a reproducer."""
        name = error.draw if isinstance(error, TrialError) else experiment.cases[0][0]
        inputs, names = dict(experiment.cases)[name], experiment.output_names
        comparator = next((item for item in experiment.comparators if item.case == name), None)
        expected = comparator.expected_outputs(names) if comparator else []
        with self._scratch() as folder:
            with contextlib.suppress(BuildError):
                folder.pack(experiment.rewrite())
                self._compile(experiment, folder)
                if comparator and not self.target.why_not_here(self._options.device_index):
                    expected = comparator.compare(names, self._run(experiment, [(name, inputs)], folder)[0])
            if MLIR in folder.files:
                files, flags = {file: folder.files[file] for file in (MLIR, WEIGHTS)}, self._flags(experiment.recipe)
                signature = experiment.rewrite().signature
                yield Evidence.of(files, flags, self._settings(experiment), inputs, expected, signature)
            else:
                yield Evidence({}, (), DeviceSettings.choose(self._options, 0), inputs, expected)

    def dump_tensors(self, experiment: Experiment) -> None:
        rewritten, flags, settings = experiment.rewrite(), self._flags(experiment.recipe), self._settings(experiment)
        with self._scratch() as folder:
            folder.pack(rewritten)
            listing, weights = listing_of(rewritten, self.target), folder.files[WEIGHTS]
            run = tensors.TracedRun(listing, flags, weights, rewritten.signature, settings, experiment.example)
            tensors.dump(run, self._options)

    def _flags(self, recipe: Recipe) -> list[str]:
        return iree_compile.with_absolute_paths(compiler_flags(self.target, recipe, self._options))

    def _compile(self, experiment: Experiment, folder: BuildFolder) -> None:
        folder.compile(experiment.rewrite().lower(self.target), experiment.recipe)

    def _run(self, experiment: Experiment, cases: Sequence[NamedInputs], folder: BuildFolder) -> list[list[Array]]:
        if WEIGHTS not in folder.files:
            folder.pack(experiment.rewrite())
        return folder.run(experiment.rewrite().signature, self._settings(experiment), cases)

    def _settings(self, experiment: Experiment) -> DeviceSettings:
        work = experiment.rewrite().work if experiment.work is None else experiment.work
        return DeviceSettings.choose(self._options, work)

    def _scratch(self) -> contextlib.AbstractContextManager[BuildFolder]:
        return BuildFolder.in_tank(self._store, self.target, self._options)
