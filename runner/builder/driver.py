"""Turns a job into a loaded model. If the model's name or files are known to the tank, torch is never imported."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from runner.builder.job import Job
from runner.builder.lookup import Explanation
from runner.errors import warn
from runner.runtime.artifact import Artifact, Description
from runner.runtime.loaded import CacheOutcome, LoadedModel
from tank import upkeep
from tank.config import Config

_LARGE_ERROR, _LARGE_DIVERGENCE = 0.1, 0.25
_REMEDIES = {
    "int16": "Use float32.",
    "int8": "Try --activation-ranges dynamic, keep some layers in float32 with --quant-file, or use float16.",
    "int4": "Use int8.",
    "float8": "Use bfloat16, which --disable_quant gives a pipeline.",
}


def compile_model(job: Job) -> LoadedModel:
    """Takes the model from the local tank or a remote, or else builds it, and loads it on its device."""
    artifact = _find_without_tracing(job) or _find_or_build(job)
    _warn_of_shortcomings(job, artifact.description)
    is_fetched = any(manifest.files for manifest in job.lookup.remotes.fetched)
    cache: CacheOutcome = "miss" if job.compile_s else "remote" if is_fetched else "hit"
    if cache != "hit":
        upkeep.keep_within(job.lookup.store, Config.of(job.options).max_bytes)
    constructors = getattr(job.trace(), "constructors", None) if job.source.is_live else None
    return LoadedModel(artifact, job.options, cache, constructors, is_in_tank=True)


def explain(job: Job) -> Explanation:
    """Says whether the local tank has the model, and if not, how its nearest entry differs."""
    artifact = job.lookup.local(job.published) or job.lookup.by_source(job.source_key(), may_fetch=False)
    return job.lookup.explain(artifact.entry.manifest.key if artifact else job.capture()[1].model)


def _find_without_tracing(job: Job) -> Artifact | None:
    """Tries the builds of the model's name and of its source, first in the local tank and then on the remotes."""
    lookup, key = job.lookup, job.source_key()
    # With --force-update-tank, a name's builds were already fetched again when the name was resolved.
    is_stale = job.options.force_update_tank and not job.published
    local = None if is_stale else lookup.local(job.published) or lookup.by_source(key, may_fetch=False)
    artifact = local or lookup.find(job.published) or lookup.by_source(key, may_fetch=True)
    return _find_without_tracing(job) if not artifact and job.fall_back_to_original() else artifact


def _find_or_build(job: Job) -> Artifact:
    from runner.builder import pipeline
    from runner.graph.lock import compile_lock

    before = job.source_key()
    with compile_lock, _fewer_collections():
        artifact = pipeline.find_or_build(job)
    # A hub model has no source key until it is downloaded, so compute the key again. If it changed during the build,
    # the files were edited, and the artifact must not be cached under it.
    if (after := job.source_key()) and before in (None, after):
        job.lookup.remember_source(after, artifact)
    return artifact


@contextlib.contextmanager
def _fewer_collections() -> Iterator[None]:
    """Runs Python's garbage collector less often. It would spend a tenth of a build on scanning the graphs."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _warn_of_shortcomings(job: Job, description: Description) -> None:
    job.lookup.tuning.warn_of_ignored_records(description.target, description.work)
    for rejection in description.rejected:
        cause = f"`{rejection.recipe}` failed: {rejection.reason}"
        warn(f"Built with the recipe `{description.recipe.name}`, because {cause}.")
    if cut_points := description.signature.cut_points:
        warn(
            f"{job.name} magnifies rounding errors at `{cut_points[0]}`, so its outputs differ between any two "
            "runtimes.\nIt is verified in parts, each of which starts from the original's values."
        )
    if job.is_derived:  # Its error is measured on real samples, which says more than its test cases do.
        return
    if (divergence := description.verification.kl_divergence) is not None:
        if divergence > _LARGE_DIVERGENCE:
            remedy = "Use int8." if description.dtype == "int4" else "Use float32."
            warn(f"In {description.dtype}, {job.name} has a KL divergence of {divergence:.2g} from float32.\n{remedy}")
    elif (error := description.verification.quantization_error or 0) > _LARGE_ERROR:
        warn(f"In {description.dtype}, {job.name} is {error:.0%} off the original.\n{_REMEDIES[description.dtype]}")
