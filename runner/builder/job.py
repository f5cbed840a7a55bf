"""From a source to a loaded model by the shortest way: the source's name, the graph's, a remote, or a build."""

from __future__ import annotations

import copy
import functools
import platform
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from runner.builder import keys
from runner.builder.lookup import Explanation, Lookup
from runner.builder.tuning_records import TuningDatabase
from runner.codegen import iree_compile
from runner.core import spans, toolchain
from runner.core.options.table import Options
from runner.core.targets import backends
from runner.errors import RunnerError, UsageError, warn
from runner.frontend.arguments import Arguments
from runner.frontend.mlir_program import MlirProgram
from runner.frontend.source import Source
from runner.runtime.artifact import Artifact
from runner.runtime.loaded import LoadedModel
from runner.runtime.model import CacheOutcome, CompiledModel
from tank import upkeep
from tank.config import Config
from tank.documents import plain
from tank.manifest import Key, Provenance
from tank.remotes import Remotes
from tank.store import Store

if TYPE_CHECKING:
    from runner.builder.fallback import BuildKeys
    from runner.builder.unit import CompilationUnit
    from runner.frontend.program import Program

_LARGE_ERROR = 0.1
_REMEDIES = {
    "int8": "Try --activation-ranges dynamic, keep some layers in float32 with --quant-file, or use float16.",
    "float8": "Use bfloat16, which --disable_quant gives a pipeline.",
}


class Job:
    """Torch and the compiler are imported only by the steps that need them, which a hit by name never takes."""

    def __init__(
        self, source: Source, arguments: Arguments, options: Options, name: str | None = None, *, is_local: bool = False
    ) -> None:
        self.source, self.arguments, self.options, self.name = source, arguments, options, name or source.name
        if options.backend != "cpu" and not options.target:
            backends.find_gpu(options.backend, options.device_index)
        versions = {package: toolchain.version(package) for package in ("tankrun", "iree-base-compiler", "torch")}
        provenance = Provenance(self.name, versions=versions | {"python": platform.python_version()})
        self.store, self._config = Store(options.local_tank_cache, provenance), Config.of(options)
        self.remotes = Remotes(self.store, self._config, replace(options, offline=True) if is_local else options)
        self.book = TuningDatabase(self.store, options)
        self.lookup = Lookup(self.store, self.remotes, options, self.book)
        self.build_s: float | None = None
        """How long tracing and building took, if anything was built."""
        self.compile_s: float | None = None
        """The same without the tracing."""

    @functools.cached_property
    def program(self) -> Program | MlirProgram:
        with spans.step(f"Loading {self.source.name}"):
            return self.source.capture(self.arguments, self.options)

    @property
    def original(self) -> Program | MlirProgram:
        """What peers are given, and what a check compares with."""
        return self.program

    @functools.cached_property
    def subject(self) -> CompilationUnit:
        from runner.builder.unit_choice import unit_of

        return unit_of(self.program, self.options)

    def without_records(self) -> Job:
        """The same request for the default schedules. The model is traced once for both."""
        _ = self.request
        twin = copy.copy(self)
        twin.book = TuningDatabase(self.store, replace(self.options, disable_inductor_tuning_flags=True))
        twin.lookup = replace(self.lookup, book=twin.book)
        return twin

    def compile(self) -> CompiledModel:
        artifact = self.artifact()
        description = artifact.description
        self.book.warn_of_strangers(description.target, description.work)
        for rejection in description.rejected:
            cause = f"`{rejection.recipe}` failed: {rejection.reason}"
            warn(f"Built with the recipe `{description.recipe.name}`, because {cause}.")
        if (error := description.verification.quantization_error or 0) > _LARGE_ERROR:
            warn(
                f"In {description.dtype}, {self.name} is {error:.0%} off the original.\n{_REMEDIES[description.dtype]}"
            )
        is_fetched = any(manifest.files for manifest in self.remotes.fetched)
        cache: CacheOutcome = "miss" if self.build_s else "remote" if is_fetched else "hit"
        if cache != "hit":
            upkeep.keep_within(self.store, self._config.max_bytes)
        constructors = getattr(self.program, "constructors", None) if self.source.is_live else None
        return CompiledModel(LoadedModel(artifact, self.options), cache, constructors)

    def artifact(self) -> Artifact:
        if artifact := self._find_without_tracing():
            return artifact
        from runner.graph.lock import compile_lock

        before = self._source_key()
        with compile_lock:
            artifact = self.lookup.find([self.request.model_key]) or self._build()
        # Loading may have downloaded the model, which names it; but files that changed meanwhile name nothing.
        if (after := self._source_key()) and before in (None, after):
            self.lookup.remember_source(after, artifact)
        return artifact

    def explain(self) -> Explanation:
        key = self._source_key()
        artifact = key and self.lookup.by_source(key, may_fetch=False)
        return self.lookup.explain(artifact.entry.manifest.key if artifact else self.request.model_key, self.name)

    def _find_without_tracing(self) -> Artifact | None:
        if not (key := self._source_key()):
            return None
        local = None if self.options.force_update_tank else self.lookup.by_source(key, may_fetch=False)
        return local or self.lookup.by_source(key, may_fetch=True)

    def _source_key(self) -> Key | None:
        is_named = self.arguments.is_empty and self.arguments.dynamic_shapes is None
        try:
            identity = self.source.identity(self.store) if is_named else None
            return keys.source_key(identity, self.options, self.store) if identity else None
        except OSError as error:
            raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from error

    @functools.cached_property
    def request(self) -> BuildKeys:
        from runner.builder.fallback import BuildKeys

        graph, weights = self.subject.digests()
        program = keys.program_key(graph, self.program.signature, self.options, self.store)
        example = "any" if self.arguments.is_one_of_many else keys.digest_of_arrays(self.program.example)
        return BuildKeys(program, weights, keys.model_key(program, weights, example, self.options))

    def _build(self) -> Artifact:
        from runner.builder.fallback import Build

        request, options = self.request, self.options
        if options.use_cached_model:
            explanation = self.lookup.explain(request.model_key, self.name)
            raise RunnerError(f"{self.name} is in no tank, and --use-cached-model forbids a build.\n{explanation}")
        with self.store.lock(request.program_key.digest):
            if artifact := self.lookup.local([request.model_key]):
                return artifact
            if self._config.remotes and not self.store.variants(request.program_key):  # It serves any weights.
                target = plain(iree_compile.target_for(options))
                self.remotes.fetch(
                    request.program_key, lambda all: [m for m in all if m.variant.get("target") == target][:1]
                )
            start = time.perf_counter()
            build = Build(self.subject, request, self.lookup, options)
            artifact = build.run()
        if build.made_anything:
            self.compile_s = time.perf_counter() - start
            self.build_s = self.compile_s + self.program.tracing_s
        return artifact
