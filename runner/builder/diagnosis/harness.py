"""One try at a model or an excerpt: compiled afresh, run and judged, with nothing taken from the tank or left in it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from runner.builder import isolated_run
from runner.builder.diagnosis import tensors
from runner.builder.diagnosis.origin import listing_of
from runner.builder.diagnosis.reproducer import Evidence
from runner.builder.unit import RewrittenUnit
from runner.codegen import iree_compile
from runner.core.interface import tensorfile
from runner.core.interface.arrays import Array
from runner.core.options.table import Options
from runner.core.recipes import Recipe
from runner.core.targets.target import Target
from runner.errors import BuildError, TrialError
from runner.runtime import devices
from runner.runtime.artifact import MLIR, PROGRAM, WEIGHTS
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
    judges: Sequence[Comparator]
    """Empty where there is no reference."""
    work: int | None = None
    """That of the whole model, so that an excerpt runs on the same device."""

    @property
    def draws(self) -> list[isolated_run.NamedInputs]:
        return [(judge.draw, judge.inputs) for judge in self.judges] or [(EXAMPLE, self.example)]


class ExperimentRunner:
    def __init__(self, target: Target, options: Options, store: Store) -> None:
        self.target, self._options, self._store = target, options, store

    def limited_to(self, seconds: float) -> ExperimentRunner:
        """The same, with no more than this long for a compile."""
        timeout_s = min(max(seconds, 0), self._options.compile_timeout)
        return ExperimentRunner(self.target, replace(self._options, compile_timeout=timeout_s), self._store)

    def flags(self, recipe: Recipe) -> list[str]:
        flags = (*self.target.compiler_flags, *recipe.compiler_flags, *self._options.additional_compile_args)
        return iree_compile.with_absolute_paths(flags)

    def compile(self, case: Experiment) -> None:
        with self._scratch() as folder:
            self._compile(case, folder)

    def verify(self, case: Experiment) -> Verification:
        with self._scratch() as folder:
            self._compile(case, folder)
            if reason := self.target.why_not_here(self._options.device_index):
                return Verification(None, reason)
            outputs = self._run(case, case.draws, folder)
        if not case.judges:
            return Verification(None, "the model has no reference to compare with")
        verdicts = compare_all(case.judges, case.names, outputs)
        return Verification.of((check for draw in verdicts for check, _ in draw), self._settings(case).name)

    @contextlib.contextmanager
    def evidence(self, case: Experiment, error: BuildError) -> Iterator[Evidence]:
        """Runs the case as far as it goes, on the inputs that it failed with."""
        position = [name for name, _ in case.draws].index(error.draw) if isinstance(error, TrialError) else 0
        draw, judge = case.draws[position], case.judges[position] if case.judges else None
        expected = judge.standards(case.names) if judge else []
        with self._scratch() as folder:
            with contextlib.suppress(BuildError):
                self._pack(case, folder)
                self._compile(case, folder)
                if judge and not self.target.why_not_here(self._options.device_index):
                    expected = judge.judge(case.names, self._run(case, [draw], folder)[0])
            if (folder / MLIR).exists():
                files, guards = {name: folder / name for name in (MLIR, WEIGHTS)}, len(case.plan().signature.guards)
                yield Evidence(files, self.flags(case.recipe), self._settings(case), draw[1], expected, guards)
            else:
                yield Evidence({}, (), devices.DeviceSettings.choose(self._options, 0), draw[1], expected)

    def dump_tensors(self, case: Experiment) -> None:
        plan, flags = case.plan(), self.flags(case.recipe)
        with self._scratch() as folder:
            self._pack(case, folder)
            listing = listing_of(plan, self.target)
            run = tensors.TracedRun(
                listing, flags, folder / WEIGHTS, plan.signature, self._settings(case), case.example
            )
            tensors.dump(run, self._options)

    def _compile(self, case: Experiment, folder: Path) -> None:
        mlir = case.plan().mlir(self.target)
        (folder / MLIR).write_text(mlir, encoding="utf-8")
        iree_compile.compile_program(mlir, self.flags(case.recipe), folder / PROGRAM, self._options.compile_timeout)

    def _pack(self, case: Experiment, folder: Path) -> None:
        if not (folder / WEIGHTS).exists():
            tensorfile.write(folder / WEIGHTS, case.plan().weight_specs, case.plan().weights())

    def _run(self, case: Experiment, draws: Sequence[isolated_run.NamedInputs], folder: Path) -> list[list[Array]]:
        self._pack(case, folder)
        return isolated_run.run(
            folder / PROGRAM, folder / WEIGHTS, case.plan().signature, self._settings(case), draws, folder
        )

    def _settings(self, case: Experiment) -> devices.DeviceSettings:
        return devices.DeviceSettings.choose(self._options, case.plan().work if case.work is None else case.work)

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        with self._store.staging() as folder, self._store.writing():
            yield folder
