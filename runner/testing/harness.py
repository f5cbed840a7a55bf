"""What the `tankrun` fixture does with a model."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runner.api.measuring import benchmark_of
from runner.api.models import compile_or_load
from runner.api.result import CompileResult
from runner.builder.diagnosis import bundles, reproducer
from runner.core.interface.arrays import Array
from runner.core.options.table import Options
from runner.errors import UsageError, VerificationError
from runner.frontend.arguments import Arguments
from runner.parser import options_from_keywords
from runner.perf.bench import peers
from runner.perf.bench.results import Benchmark
from runner.perf.dispatches import dumps
from runner.perf.report import sheet
from runner.runtime.model import CompiledModel
from runner.runtime.verify.results import Check, Verification
from runner.testing.settings import Settings

REPRODUCERS = "reproducers"

_Verdicts = list[tuple[Check, Array]]


@dataclass(frozen=True)
class Harness:
    _settings: Settings
    _test: str
    _name: str
    """Of this test's own folders."""
    _keywords: Mapping[str, Any]
    _turns: Path
    """A lock that all of xdist's workers share."""
    _timings: list[Benchmark]

    def check(
        self,
        model: Any,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        dynamic_shapes: Any = None,
        **options: Any,
    ) -> CompiledModel:
        """Takes what `runner.compile` takes. It raises if the answer is wrong today, whatever the tank says of it."""
        __tracebackhide__ = True
        settings = self._options(options)
        with self._turn(fcntl.LOCK_SH):
            arguments = Arguments.of(args, kwargs, dynamic_shapes)
            found = compile_or_load(model, arguments, replace(settings, dispatch_benchmarks=None))
            if not isinstance(model, str | os.PathLike):  # Many tests' models are of one class.
                found = replace(found, name=self._test)
            self._verify(found, is_dynamic=settings.dynamic or dynamic_shapes is not None)
        if settings.dispatch_benchmarks or self._settings.benchmark:
            with self._turn(fcntl.LOCK_EX):
                self._time(found, settings)
        return model if isinstance(model, CompiledModel) else CompiledModel(found.model)

    def _options(self, own: Mapping[str, Any]) -> Options:
        settings = self._settings
        keywords = {**settings.flags, **self._keywords, **own}
        if settings.save_fails or settings.save_repro:
            keywords.setdefault("reproducer_dir", settings.folder / REPRODUCERS / self._name)
        options = options_from_keywords(keywords, with_namespace=False)
        if not options.verify:
            raise UsageError("A test is a verification.\nLeave out no_verify.")
        folder = settings.folder / Path(options.dispatch_benchmarks_dir).expanduser() / self._name
        return replace(options, dispatch_benchmarks_dir=str(folder))

    def _verify(self, found: CompileResult, *, is_dynamic: bool) -> None:
        __tracebackhide__ = True
        model = found.model
        if model.verification.verified is None:
            raise UsageError(f"{found.name} cannot be tested: {model.verification.reason}.")
        if is_dynamic and not model.signature.sizes.dimensions:
            raise VerificationError(f"{found.name} was to be dynamic, and takes only {model.signature}.")
        for position, (inputs, verdicts) in enumerate(_runs(found)):
            verification = Verification.of((check for check, _ in verdicts), model.settings.name)
            is_wanted = self._settings.save_repro and position == 0
            if is_wanted or (found.options.reproducer_dir and not verification.verified):
                evidence = bundles.evidence(model, inputs, verdicts)
                reproducer.save(verification.reason or "The model is right.", "model", evidence, found.options)
            verification.or_raise()

    def _time(self, found: CompileResult, options: Options) -> None:
        if options.dispatch_benchmarks:
            dumps.write(found.model, found.inputs, options)
        if engines := self._settings.benchmark:
            against = peers.chosen([peers.ORIGINAL] if engines != "native" else [], options)
            result = benchmark_of(found, against, with_ours=engines != "baseline")
            sheet.append_or_divert(self._settings.folder / sheet.NAME, result)
            self._timings.append(result)

    @contextlib.contextmanager
    def _turn(self, kind: int) -> Iterator[None]:
        """Workers compile side by side, and all wait while one of them times."""
        with self._turns.open("a") as file:
            fcntl.flock(file, kind)
            yield


def _runs(found: CompileResult) -> Iterator[tuple[Sequence[Array], _Verdicts]]:
    """The example against its goldens, and then a dynamic model at other sizes against its original."""
    loaded, signature = found.model, found.model.signature
    example = loaded.artifact.example()
    yield example, list(zip(loaded.check(loaded.run(example)).checks, loaded.artifact.goldens() or (), strict=True))
    if signature.sizes.dimensions and (verifier := found.verifier()):
        for comparator in verifier.comparators(signature)[1:]:
            yield (
                comparator.inputs,
                comparator.compare([spec.name for spec in signature.outputs], loaded.run(comparator.inputs)),
            )
