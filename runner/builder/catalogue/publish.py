"""Builds a catalogue's model from its source and stores it under its name, for `tankrun tank build`."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from runner.builder import keys
from runner.builder.catalogue import resolve
from runner.builder.driver import compile_model
from runner.builder.job import Job
from runner.builder.lookup import Lookup
from runner.builder.unit import GraphUnit
from runner.core.interface import tensorfile, userfiles
from runner.core.interface.arrays import to_numpy
from runner.core.interface.signature import TensorSpec
from runner.core.options.table import Options
from runner.errors import RunnerError, UsageError
from runner.frontend import portable
from runner.frontend.arguments import Arguments
from runner.frontend.mlir_program import MlirProgram
from runner.runtime.artifact import ENTRY_POINT, Artifact
from runner.runtime.loaded import LoadedModel
from tank import names
from tank.catalogue import CatalogueModel
from tank.manifest import Key

_log = logging.getLogger("tankrun")


def build_each(
    listings: Mapping[str, CatalogueModel], options: Options
) -> Iterator[tuple[str, LoadedModel | RunnerError]]:
    for name, listing in listings.items():
        try:
            yield name, build(name, listing, options)
        except RunnerError as error:
            yield name, error


def build(name: str, listing: CatalogueModel, options: Options) -> LoadedModel:
    """Builds and names a model. The name keeps its other builds, if they are of the same program and weights."""
    refuse_unfit(name, options)
    job = job_for(name, listing, options)
    model = compile_model(job)
    artifact, store = model.artifact, job.lookup.store

    portable_key = keys.portable_key(artifact.entry.manifest.key)
    if model.signature.state:
        raise UsageError(
            f"{name} changes its buffers, so it has no portable program.\nPush its build by its id instead."
        )
    if not store.get(portable_key) and not job.options.generates:
        _log.info("Writing the portable program")
        with store.staging() as folder, store.writing():
            store.put(portable_key, _write_portable(job, artifact, folder), {"function": ENTRY_POINT})
    link(job, listing, artifact.entry.manifest.key)
    return model


def job_for(name: str, listing: CatalogueModel, options: Options) -> Job:
    options = resolve.with_listing(listing, Arguments(), options)
    return Job(resolve.source_of(listing, options), Arguments(), options, Lookup.open(name, options))


def refuse_unfit(name: str, options: Options) -> None:
    if given := sorted(options.given & resolve.EXAMPLE_FLAGS) + ["skip_padding"] * bool(options.skip_padding):
        raise UsageError(f"--{given[0]} would change what {name} means.\nList the model in a catalogue of your own.")
    if not options.verify:
        raise UsageError("A named entry holds the original's outputs.\nLeave out --no-verify.")


def link(job: Job, listing: CatalogueModel, model_key: Key) -> None:
    """Links the job's name to a build that is in its tank."""
    store, key, portable_key = job.lookup.store, resolve.name_key(job.name, job.options), keys.portable_key(model_key)
    known = (*reversed(job.lookup.remotes.offers(key)), *store.variants(key))
    # A model that generates has no portable program, so its builds stay beside whichever one the name has.
    current = [link for item in known if item.metadata.get("listing") == listing.digest for link in item.links]
    earlier = [link for item in known if portable_key in item.links for link in item.links]
    generating = [link for link in current if link.parts.get("options", {}).get("task") == "generate"]
    kept_before = current if job.options.generates else [portable_key, *earlier, *generating]
    links = {link.digest: link for link in (*kept_before, model_key)}
    # A build by an earlier version of tankrun gives way to this one's for the same options.
    kept = {
        (link.kind, repr(link.parts.get("options")), repr(link.parts.get("bounds"))): link for link in links.values()
    }
    metadata = {"listing": listing.digest}
    if not any((item.links, item.metadata) == (tuple(kept.values()), metadata) for item in store.variants(key)):
        store.put(key, {}, metadata, links=list(kept.values()))


def _write_portable(job: Job, artifact: Artifact, folder: Path) -> dict[str, Path]:
    program, (unit, _), description = job.trace(), job.capture(), artifact.description
    files = {name: folder / name for name in (names.PROGRAM, names.WEIGHTS, names.INPUTS, names.GOLDENS)}
    if isinstance(program, MlirProgram):
        text, original = program.text, program.reference
        tensorfile.save(files[names.WEIGHTS], program.weights)
    else:
        from runner.codegen.lowering import lower
        from runner.graph.passes.pipeline import portable_form

        assert isinstance(unit, GraphUnit)
        graph, constants = portable_form(unit.decomposed(replace(description.recipe, own_kernels=False)))
        text = portable.header(replace(description.signature, guards=())) + lower(graph, description.target)
        specs = [TensorSpec.of(name, constant.node.meta["val"]) for name, constant in constants.items()]
        tensorfile.write(files[names.WEIGHTS], specs, (to_numpy(constant.compute()) for constant in constants.values()))
        original = program.run_original
    files[names.PROGRAM].write_text(text, "utf-8")
    example = artifact.example()
    for name, arrays in ((names.INPUTS, example), (names.GOLDENS, original(example) if original else [])):
        userfiles.write(files[name], {f"arr_{n}": array for n, array in enumerate(arrays)})
    return files
