"""Makes the job for whatever the user named, looking first in the catalogues and among the tanks' named entries.

A name is served by a build that it links to, or else by compiling its portable program, or else from its source.
"""

from __future__ import annotations

import itertools
import os
from dataclasses import replace
from typing import Any

from runner.builder import keys
from runner.builder.job import Job
from runner.builder.lookup import Lookup
from runner.builder.named_source import NamedSource
from runner.core.options import parsers
from runner.core.options.table import Options
from runner.errors import UsageError
from runner.frontend import resolve
from runner.frontend.arguments import Arguments
from runner.frontend.hub import HubSource
from runner.frontend.source import Source
from tank import catalogue, names
from tank.catalogue import CatalogueModel
from tank.config import Config
from tank.manifest import Key, Manifest

EXAMPLE_FLAGS = frozenset({"inputs", "input_shape", "batch_size", "class_name", "seed"})
"""With any of these flags, the model is no longer the one that its name stands for."""

_DEFAULT_RTOL = 1e-4


def job_for(model: Any, arguments: Arguments, options: Options, *, is_local: bool = False) -> Job:
    """Returns the job for a model. A path wins over a name, and a name over a hub id. `is_local` asks no remote."""
    is_plain_word = isinstance(model, str) and names.PATTERN.fullmatch(model) and not os.path.exists(model)
    is_name = is_plain_word and not resolve.is_file_name(model)
    has_model_flags = options.model or options.module or options.pretrained
    if is_name and not has_model_flags and (job := _job_for_name(model, arguments, options, is_local)):
        return job
    source = resolve.resolve(model, options)
    return Job(source, arguments, options, Lookup.open(source.name, options, is_local=is_local))


def listings(options: Options) -> dict[str, CatalogueModel]:
    return catalogue.read(Config.of(options).catalogues)


def with_listing(item: CatalogueModel, arguments: Arguments, options: Options) -> Options:
    """Returns the options with the listing's settings wherever the user has chosen none."""
    listing = item.listing
    has_inputs = not arguments.is_empty or options.inputs or options.input_shape
    try:
        shapes = options.input_shape if has_inputs else tuple(map(parsers.input_shape, listing.inputs))
    except ValueError as error:
        raise UsageError(f"An input of {listing.source} in the catalogue {error}.") from None
    # The default bound is left implicit, so that a float64 run may still decide.
    has_own_bound = listing.rtol != _DEFAULT_RTOL and options.verify and options.rtol is None and not options.dtype
    rtol = listing.rtol if has_own_bound else options.rtol
    task, class_name = (
        options.task if "task" in options.given else listing.task,
        options.class_name or listing.class_name,
    )
    return replace(options, input_shape=shapes, class_name=class_name, rtol=rtol, task=task)


def source_of(item: CatalogueModel, options: Options) -> Source:
    source = resolve.resolve(item.path or item.listing.source, options)
    if isinstance(source, HubSource) and options.random_weights:
        return replace(source, configuration=item.listing.configuration)
    return source


def name_key(name: str, options: Options) -> Key:
    return names.key_of(name, dynamic=options.dynamic, random_weights=options.random_weights)


def _job_for_name(name: str, arguments: Arguments, options: Options, is_local: bool) -> Job | None:
    listing = listings(options).get(name.lower())
    is_as_stored = arguments.is_empty and arguments.dynamic_shapes is None and options.given.isdisjoint(EXAMPLE_FLAGS)
    options = with_listing(listing, arguments, options) if listing else options
    # A source on this machine may have been edited since the name was built, and only its own keys can tell.
    is_here = bool(listing and listing.path and os.path.exists(listing.path))
    listed = source_of(listing, options) if listing and (is_here or not listing.path) else None
    lookup = Lookup.open(name.lower(), options, is_local=is_local)
    may_use_entry = not listed or (is_as_stored and not is_here and not options.skip_padding)
    entry = _find_entry(lookup, listing, is_as_stored) if may_use_entry else None
    published = _published(entry, options) if entry and is_as_stored else []
    tags = listing.listing.tags if listing else ()
    if entry and ((names.linked(entry, "portable") and not options.generates) or not listed):
        # The listing's shapes would replace the stored example. They stay in `lookup.options`, for the original.
        options = replace(options, input_shape=()) if is_as_stored else options
        return Job(NamedSource(lookup, entry), arguments, options, lookup, published, listed, tags)
    if listed:
        return Job(listed, arguments, options, lookup, published, tags=tags)
    if listing:
        raise UsageError(f"No tank has {name}, and its source {listing.path} does not exist.")
    _refuse_other_forms(lookup)
    return None


def _find_entry(lookup: Lookup, listing: CatalogueModel | None, is_as_stored: bool) -> Manifest | None:
    """Returns the name's manifest. A remote's is accepted only once a build or its portable program has arrived."""
    store, remotes, options = lookup.store, lookup.remotes, lookup.options

    def is_current(entry: Manifest) -> bool:
        """Tells whether the entry was built from today's listing. One from another listing is another model."""
        return not listing or entry.metadata.get("listing") == listing.digest

    def fetch(entry: Manifest) -> object:
        force, builds = options.force_update_tank, _published(entry, options) if is_as_stored else []
        get = lookup.fetch if force else lookup.find
        return is_current(entry) and (get(builds) or names.portable(store, remotes, entry, force=force))

    entry = names.resolve(store, remotes, name_key(lookup.name, options), options, fetch)
    return entry if entry and is_current(entry) else None


def _published(entry: Manifest, options: Options) -> list[Key]:
    """Returns the keys of the name's builds that were made with these options. With no --target, any target serves."""
    wanted = {flag: value for flag, value in keys.keyed_options(options).items() if flag != "target" or value}

    def serves(key: Key) -> bool:
        own, bounds = key.parts.get("options", {}), key.parts.get("bounds", {})
        is_verified = bounds == {"verify": True, "rtol": options.rtol, "atol": options.atol}
        own = keys.keyed_options(Options()) | own  # An earlier version may have had fewer flags.
        return all(own[flag] == value for flag, value in wanted.items()) and (is_verified or not options.verify)

    return [key for key in entry.links if key.kind == "model" and serves(key)]


def _refuse_other_forms(lookup: Lookup) -> None:
    """Raises if a tank has the name in another form, so that it is not taken for a stranger's model on the hub."""
    for dynamic, is_random in itertools.product((False, True), repeat=2):
        key = names.key_of(lookup.name, dynamic=dynamic, random_weights=is_random)
        if lookup.store.variants(key) or lookup.remotes.offers(key):
            flags = " ".join(["--dynamic"] * dynamic + ["--random-weights"] * is_random)
            raise UsageError(
                f"No tank can give {lookup.name} as it is asked for.\n"
                f"It is stored with {flags or 'neither --dynamic nor --random-weights'}."
            )
