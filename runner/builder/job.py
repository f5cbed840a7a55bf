"""A job is a request to compile one model. Nothing here imports torch until the model has to be captured."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from runner.builder import keys
from runner.builder.keys import BuildKeys
from runner.builder.lookup import Lookup
from runner.builder.named_source import NamedSource
from runner.builder.tuning_records import TuningDatabase
from runner.core import spans
from runner.core.interface.arrays import Array
from runner.core.options.table import Options
from runner.errors import UsageError
from runner.frontend.arguments import Arguments
from runner.frontend.mlir_program import MlirProgram
from runner.frontend.source import Source
from tank.manifest import Key

if TYPE_CHECKING:
    from runner.builder.unit import CompilationUnit
    from runner.frontend.program import Program


@dataclass
class Job:
    """Holds what was asked for, the tank that may already have it, and the model once it has been captured."""

    source: Source
    arguments: Arguments
    options: Options
    lookup: Lookup
    published: Sequence[Key] = ()
    """These are the builds that a catalogue's name links to and that were made with the same options."""
    original_source: Source | None = None
    """If `source` is a portable program, this is the model that it was made from."""
    tags: tuple[str, ...] = ()
    compile_s: float | None = field(default=None, init=False)
    """This is how long the build took after tracing. It stays None if nothing was built."""
    is_derived: bool = field(default=False, init=False)
    _program: Program | MlirProgram | None = field(default=None, init=False)
    _original: Program | MlirProgram | None = field(default=None, init=False)
    _captured: tuple[CompilationUnit, BuildKeys] | None = field(default=None, init=False)

    @property
    def name(self) -> str:
        return self.lookup.name

    @property
    def build_s(self) -> float | None:
        """This is how long tracing and building took together, if anything was built."""
        return self.compile_s and self.compile_s + self.trace().tracing_s

    def trace(self) -> Program | MlirProgram:
        """Loads the model and traces it. A job does this only once."""
        if self._program is None:
            self.fall_back_to_original()
            with spans.step(f"Loading {self.source.name}"):
                self._program = self.source.capture(self.arguments, self.options)
        return self._program

    def trace_original(self) -> Program | MlirProgram:
        """Returns the model that peers run and that a check compares with. It is traced only once."""
        if self.original_source and self._original is None:
            self._original = self.original_source.capture(self.arguments, self.lookup.options)
        return self._original or self.trace()

    def fall_back_to_original(self) -> bool:
        """Makes the original the source if no tank has the portable program any longer, and tells whether it did."""
        if not (self.original_source and isinstance(self.source, NamedSource)) or self.source.portable:
            return False
        self.source, self.original_source, self.options = self.original_source, None, self.lookup.options
        return True

    def capture(self) -> tuple[CompilationUnit, BuildKeys]:
        """Traces the model, and hashes its graph and weights into the keys of its build. A job does this only once."""
        from runner.builder.unit_choice import unit_of

        if self._captured is None:
            unit = unit_of(program := self.trace(), self.options)
            graph, weights = unit.digests()
            program_key = keys.program_key(graph, program.signature, self.options, self.lookup.store)
            example = "any" if self.arguments.accepts_any_example else keys.digest_of_arrays(program.example)
            model_key = keys.model_key(program_key, weights, example, self.options)
            self._captured = unit, BuildKeys(program_key, weights, model_key)
        return self._captured

    def source_key(self) -> Key | None:
        """Returns a key that needs no tracing, if the model's name or files settle what it is."""
        store = self.lookup.store
        if self.is_derived:
            return None
        try:
            if (call := keys.call_of(self.arguments)) is None or not (identity := self.source.identity(store)):
                return None
            return keys.source_key(identity | call, self.options, store)
        except OSError as error:
            raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from error

    def derived(self, example: list[Array] | None = None, **changes: Any) -> Job:
        """Returns the request with other options, and perhaps another example of the same shapes, for the same trace.

        Its build is found and stored only by its own keys, and never by the model's name or files.
        """
        program, job = self.trace_original(), copy.copy(self)
        job.options = replace(self.options, max_error=None, metric=None, export_quant_file=None, **changes)
        # The samples that give an error limit are not for calibration. A quantization file has the ranges.
        job.options = replace(job.options, inputs=None) if self.options.max_error else job.options
        job._program, job._captured = program if example is None else replace(program, example=example), None
        job.published, job.original_source, job._original, job.compile_s, job.is_derived = (), None, None, None, True
        job.source = self.original_source or self.source
        return job

    def without_tuning(self) -> Job:
        """Returns the same request with all tuning records ignored. The model is captured once for both."""
        self.capture()
        untuned, options = copy.copy(self), replace(self.options, disable_inductor_tuning_flags=True)
        untuned.lookup = replace(self.lookup, tuning=TuningDatabase(self.lookup.store, options))
        return untuned
