"""Defines the object that the `tankrun` fixture gives to a test."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runner.api.generation.model import wrap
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
from runner.runtime.verify.comparator import CheckedOutput
from runner.runtime.verify.results import Verification
from runner.testing.settings import Settings

REPRODUCERS = "reproducers"


@dataclass(frozen=True)
class Harness:
    _settings: Settings
    _test: str
    _folder_name: str
    _keywords: Mapping[str, Any]
    _lock_file: Path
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
        """Compiles a model as `runner.compile` does, and returns it. It is verified again even on a cache hit."""
        __tracebackhide__ = True
        settings = self._options(options)
        with self._locked(fcntl.LOCK_SH):
            arguments = Arguments.of(args, kwargs, dynamic_shapes)
            compiled = compile_or_load(model, arguments, replace(settings, dispatch_benchmarks=None))
            if not isinstance(model, str | os.PathLike):  # A class's name would not tell the tests apart.
                compiled = replace(compiled, name=self._test)
            self._verify(compiled, is_dynamic=settings.dynamic or dynamic_shapes is not None)
        if settings.dispatch_benchmarks or self._settings.benchmark:
            with self._locked(fcntl.LOCK_EX):
                self._time(compiled, settings)
        return model if isinstance(model, CompiledModel) else wrap(compiled.model)

    def _options(self, overrides: Mapping[str, Any]) -> Options:
        settings = self._settings
        keywords = {**settings.flags, **self._keywords, **overrides}
        if settings.save_fails or settings.save_repro:
            keywords.setdefault("reproducer_dir", settings.folder / REPRODUCERS / self._folder_name)
        options = options_from_keywords(keywords, with_namespace=False)
        if not options.verify:
            raise UsageError("A test is a verification.\nLeave out no_verify.")
        folder = settings.folder / Path(options.dispatch_benchmarks_dir).expanduser() / self._folder_name
        return replace(options, dispatch_benchmarks_dir=str(folder))

    def _verify(self, compiled: CompileResult, *, is_dynamic: bool) -> None:
        __tracebackhide__ = True
        model = compiled.model
        if model.verification.verified is None:
            raise UsageError(f"{compiled.name} cannot be tested: {model.verification.reason}.")
        if is_dynamic and not model.signature.sizes.dimensions:
            raise VerificationError(f"{compiled.name} was to be dynamic, and takes only {model.signature}.")
        for position, (inputs, checked) in enumerate(_runs(compiled)):
            verification = Verification.of((check for check, _ in checked), model.settings.name)
            is_wanted = self._settings.save_repro and position == 0
            if is_wanted or (compiled.options.reproducer_dir and not verification.verified):
                evidence = bundles.evidence(model, inputs, checked)
                reproducer.save(verification.reason or "The model is right.", "model", evidence, compiled.options)
            verification.or_raise()

    def _time(self, compiled: CompileResult, options: Options) -> None:
        if options.dispatch_benchmarks:
            dumps.write(compiled.model, compiled.inputs, options)
        if engines := self._settings.benchmark:
            against = peers.chosen([peers.ORIGINAL] if engines != "native" else [], options)
            result = benchmark_of(compiled, against, with_ours=engines != "baseline")
            sheet.append_or_divert(self._settings.folder / sheet.NAME, result)
            self._timings.append(result)

    @contextlib.contextmanager
    def _locked(self, kind: int) -> Iterator[None]:
        """Holds a lock that all xdist workers share. They compile in parallel, but all wait while one is timing."""
        with self._lock_file.open("a") as file:
            fcntl.flock(file, kind)
            yield


def _runs(compiled: CompileResult) -> Iterator[tuple[Sequence[Array], list[CheckedOutput]]]:
    """Checks the example against its goldens, and then a dynamic model's other test cases against the original."""
    loaded, signature = compiled.model, compiled.model.signature
    example = loaded.artifact.test_case()
    yield example, list(zip(loaded.check(loaded.run(example)).checks, loaded.artifact.goldens() or (), strict=True))
    if signature.sizes.dimensions and (verifier := compiled.verifier()):
        for comparator in verifier.comparators(signature)[1:]:
            outputs = loaded.run(comparator.inputs)
            yield comparator.inputs, comparator.compare([spec.name for spec in signature.outputs], outputs)
