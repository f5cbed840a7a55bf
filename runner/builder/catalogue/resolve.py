"""A model by its name: in a catalogue, or in a tank.

A name is served by the build that it links to, else by its portable program compiled here, else from its source.
"""

from __future__ import annotations

import functools
import itertools
import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.builder import keys
from runner.builder.job import Job
from runner.builder.lookup import Explanation
from runner.core.options import parsers
from runner.core.options.table import Options
from runner.errors import UsageError
from runner.frontend import resolve
from runner.frontend.arguments import Arguments
from runner.frontend.hub import HubSource
from runner.frontend.mlir_program import MlirProgram
from runner.frontend.portable import PortableSource
from runner.frontend.source import Source
from runner.runtime.artifact import Artifact
from tank import catalogue, names
from tank.catalogue import Listed
from tank.config import Config
from tank.errors import TankError
from tank.manifest import Key, Manifest

if TYPE_CHECKING:
    from runner.frontend.program import Program

EXAMPLE_FLAGS = frozenset({"inputs", "input_shape", "batch_size", "class_name", "seed"})
"""With any of these, a model is not the one that its name stands for."""

_DEFAULT_RTOL = 1e-4


def job_for(model: Any, arguments: Arguments, options: Options, *, is_local: bool = False) -> Job:
    """A file or a folder wins over a name, and a name over a hub id. A local job asks no remote."""
    is_plain_word = isinstance(model, str) and names.PATTERN.fullmatch(model) and not os.path.exists(model)
    if (
        is_plain_word
        and not resolve.is_file_name(model)
        and not (options.model or options.module or options.pretrained)
    ):
        job = NamedJob(model, listings(options).get(model.lower()), arguments, options, is_local)
        if job.listing or job.entry:
            return job
        job.refuse_other_forms()
    return Job(resolve.resolve(model, options), arguments, options, is_local=is_local)


def listings(options: Options) -> dict[str, Listed]:
    return catalogue.read(Config.of(options).catalogues)


def with_listing(item: Listed, arguments: Arguments, options: Options) -> Options:
    """The options, with the listing's settings wherever the user has chosen none."""
    listing = item.listing
    has_inputs = not arguments.is_empty or options.inputs or options.input_shape
    try:
        shapes = options.input_shape if has_inputs else tuple(map(parsers.input_shape, listing.inputs))
    except ValueError as error:
        raise UsageError(f"An input of {listing.source} in the catalogue {error}.") from None
    # The default bound is left implicit, so that a float64 run may still decide.
    has_own_bound = listing.rtol != _DEFAULT_RTOL and options.verify and options.rtol is None and not options.dtype
    rtol = listing.rtol if has_own_bound else options.rtol
    return replace(options, input_shape=shapes, class_name=options.class_name or listing.class_name, rtol=rtol)


def source_of(item: Listed, options: Options) -> Source:
    source = resolve.resolve(item.path or item.listing.source, options)
    if isinstance(source, HubSource) and options.random_weights:
        return replace(source, configuration=item.listing.configuration)
    return source


def name_key(name: str, options: Options) -> Key:
    return names.key_of(name, dynamic=options.dynamic, random_weights=options.random_weights)


class NamedJob(Job):
    def __init__(
        self, name: str, listing: Listed | None, arguments: Arguments, options: Options, is_local: bool
    ) -> None:
        self.listing = listing
        self._is_as_stored = (
            arguments.is_empty and arguments.dynamic_shapes is None and options.given.isdisjoint(EXAMPLE_FLAGS)
        )
        options = with_listing(listing, arguments, options) if listing else options
        # A source on this machine may have been edited since, and its own keys tell.
        is_here = bool(listing and listing.path and os.path.exists(listing.path))
        self._listed = source_of(listing, options) if listing and (is_here or not listing.path) else None
        source = self._listed or PortableSource(name, self._portable_files)
        super().__init__(source, arguments, options, name.lower(), is_local=is_local)
        self.entry = None
        if not self._listed or (self._is_as_stored and not is_here):
            entry = names.resolve(self.store, self.remotes, name_key(name, options), options, self._bring)
            self.entry = entry if entry and self._is_current(entry) else None
        if listing and not (self.entry or self._listed):
            raise UsageError(f"No tank has {name}, and its source {listing.path} does not exist.")
        if self.entry and (portable := names.linked(self.entry, "portable")):
            self.source = PortableSource(self.name, self._portable_files, portable.digest)
            self._listed_options = options
            if self._is_as_stored:
                self.options = replace(options, input_shape=())

    @functools.cached_property
    def original(self) -> Program | MlirProgram:
        if self._listed and self._listed is not self.source:
            return self._listed.capture(self.arguments, self._listed_options)
        return self.program

    def artifact(self) -> Artifact:
        try:
            return super().artifact()
        except _NoPortableError:
            if not self._listed:
                raise
        self.source, self.options, self.entry = self._listed, self._listed_options, None
        return super().artifact()

    def explain(self) -> Explanation:
        artifact = self.entry and self.lookup.local(self._models(self.entry))
        return self.lookup.explain(artifact.entry.manifest.key, self.name) if artifact else super().explain()

    def refuse_other_forms(self) -> None:
        """A name that a tank knows must not be taken for a stranger's model on the hub."""
        for dynamic, is_random in itertools.product((False, True), repeat=2):
            key = names.key_of(self.name, dynamic=dynamic, random_weights=is_random)
            if self.store.variants(key) or self.remotes.offers(key):
                flags = " ".join(["--dynamic"] * dynamic + ["--random-weights"] * is_random)
                raise UsageError(
                    f"No tank can give {self.name} as it is asked for.\n"
                    f"It is stored with {flags or 'neither --dynamic nor --random-weights'}."
                )

    def _find_without_tracing(self) -> Artifact | None:
        models, key = self._models(self.entry) if self.entry else [], self._source_key()
        local = self.lookup.local(models) or (key and self.lookup.by_source(key, may_fetch=False))
        return local or self.lookup.find(models) or super()._find_without_tracing()

    def _is_current(self, name: Manifest) -> bool:
        """An entry that was built from another listing of this name is another model."""
        return not self.listing or name.metadata.get("listing") == self.listing.digest

    def _models(self, name: Manifest) -> list[Key]:
        """Those of its builds that were made with these options. With no --target, any target may serve."""
        options = self.options
        wanted = {flag: value for flag, value in keys.keyed_options(options).items() if flag != "target" or value}

        def serves(key: Key) -> bool:
            own, bounds = key.parts.get("options", {}), key.parts.get("bounds", {})
            is_proved = bounds == {"verify": True, "rtol": options.rtol, "atol": options.atol}
            own = keys.keyed_options(Options()) | own  # An earlier version may have had fewer flags.
            return all(own[flag] == value for flag, value in wanted.items()) and (is_proved or not options.verify)

        return [key for key in name.links if key.kind == "model" and serves(key)] if self._is_as_stored else []

    def _bring(self, name: Manifest) -> object:
        force = self.options.force_update_tank
        if not self._is_current(name):
            return False
        has_model = self.lookup.fetch(self._models(name)) if force else self.lookup.find(self._models(name))
        return has_model or names.portable(self.store, self.remotes, name, force=force)

    def _portable_files(self) -> Mapping[str, Path]:
        assert self.entry
        self._portable = names.portable(self.store, self.remotes, self.entry)  # Held for as long as the job lives.
        if not self._portable:
            raise _NoPortableError(f"No tank has the program of {self.name} any longer.\nPull or import it again.")
        # Readers go by a file's name and by what lies beside it, and blobs have neither.
        self._links = tempfile.TemporaryDirectory()
        for name, blob in self._portable.paths.items():
            Path(self._links.name, name).symlink_to(blob)
        return {name: Path(self._links.name, name) for name in self._portable.paths}


class _NoPortableError(TankError):
    pass
