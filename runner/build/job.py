"""From a source to a loaded model by the shortest way: the source's name, the graph's, or a build."""

from __future__ import annotations

import functools
import logging
from typing import TYPE_CHECKING

from runner.build import keys, lookup
from runner.errors import UsageError, warn
from runner.options import Options
from runner.runtime.artifact import Artifact
from runner.runtime.loaded import Loaded
from runner.runtime.model import CacheOutcome, CompiledModel
from runner.sources.module import MlirProgram
from runner.sources.source import Arguments, Source
from tank.manifest import Key
from tank.store import Store

if TYPE_CHECKING:
    from runner.sources.program import Program

_log = logging.getLogger("tankrun")


class Job:
    """Torch and the compiler are imported only by the steps that need them, which a hit by name never takes."""

    def __init__(self, source: Source, arguments: Arguments, options: Options) -> None:
        self.source, self.arguments, self.options = source, arguments, options
        self._store = Store(options.local_tank_cache)

    @functools.cached_property
    def program(self) -> Program | MlirProgram:
        _log.info("Loading %s", self.source.name)
        return self.source.capture(self.arguments, self.options)

    def compile(self) -> CompiledModel:
        source_key = self._source_key()
        artifact = source_key and lookup.find_by_source(self._store, source_key, self.options)
        cache: CacheOutcome = "hit"
        if not artifact:
            artifact, cache = self._find_or_build()
            # Loading may have downloaded the model, which names it; but files that changed meanwhile name nothing.
            if (loaded := self._source_key()) and source_key in (None, loaded):
                lookup.remember_source(self._store, loaded, artifact)
        description = artifact.description
        for rejection in description.rejected:
            cause = f"`{rejection.recipe}` failed: {rejection.reason}"
            warn(f"Built with the recipe `{description.recipe.name}`, because {cause}.")
        constructors = getattr(self.program, "constructors", None) if self.source.is_live else None
        return CompiledModel(Loaded(artifact, self.options), cache, constructors)

    def _source_key(self) -> Key | None:
        is_named = self.arguments.is_empty and self.arguments.dynamic_shapes is None
        identity = self.source.identity(self._store) if is_named else None
        try:
            return keys.source_key(identity, self.options, self._store) if identity else None
        except OSError as error:
            raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from error

    def _find_or_build(self) -> tuple[Artifact, CacheOutcome]:
        program, options, store = self.program, self.options, self._store
        from runner.build.ladder import Build, Request
        from runner.build.subject import subject_of

        subject = subject_of(program, options)
        graph, weights = subject.digests()
        program_key = keys.program_key(graph, program.signature, options, store)
        model_key = keys.model_key(program_key, weights, keys.digest_of_arrays(program.example), options)
        if artifact := lookup.find(store, model_key, options):
            return artifact, "hit"
        with store.lock(program_key):
            if artifact := lookup.find(store, model_key, options):
                return artifact, "hit"
            build = Build(subject, Request(program_key, weights, model_key), options, store)
            return build.run(), "miss" if build.made_anything else "hit"
