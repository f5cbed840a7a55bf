"""Serves --max-error and --metric: it gathers the user's samples, and tunes, finds or measures a build with them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runner.api import prompts, tuned_builds
from runner.api.requests import SampleRequest
from runner.builder.catalogue.resolve import job_for
from runner.builder.driver import compile_model
from runner.builder.job import Job
from runner.core import spans
from runner.core.interface import output_files
from runner.core.interface.arrays import is_tensor
from runner.core.interface.tree import flatten
from runner.core.options.table import Options
from runner.errors import UsageError
from runner.frontend.arguments import Arguments
from runner.frontend.program import Program
from runner.runtime.loaded import LoadedModel
from runner.runtime.verify.metrics import Distance
from runner.tuning.precision import samples, tuner
from runner.tuning.precision.samples import SampleCall
from runner.tuning.precision.scoring import Head, ScoredModel, Scorer
from runner.tuning.precision.tuner import Tuned


@dataclass(frozen=True)
class Sampled:
    """Holds a model that has been traced for its first sample, and all of its samples as calls."""

    job: Job
    calls: Sequence[SampleCall]
    digest: str

    @classmethod
    def of(cls, model: Any, arguments: Arguments, options: Options, request: SampleRequest) -> Sampled:
        if options.generates:
            job = job_for(model, arguments, replace(options, inputs=None, batch_size=None))
            return cls(job, *prompts.continued(job, options.inputs or request.samples))
        if options.inputs:
            given = options.given | {"batch_size"}
            job = job_for(model, arguments, replace(options, batch_size=options.batch_size or 1, given=given))
            program = job.trace_original()
            calls = samples.of_file(program.signature, program.example, Path(options.inputs), options.seed)
            return cls(job, calls, job.lookup.store.hash(Path(options.inputs)).sha256)
        items = [*map(samples.as_arguments, request.samples or ())]
        if not items:
            raise UsageError("There are no samples.\nGive inputs a file, or the arguments of several calls.")
        if options.batch_size:
            raise UsageError("Each sample is a whole call, with its own batch.\nLeave out batch_size.")
        is_dynamic = options.dynamic or (arguments.dynamic_shapes is None and len({*map(_shapes_in, items)}) > 1)
        if arguments.is_empty:  # The largest call is the least likely to have an axis of 1, which would be fixed.
            largest = max(items, key=lambda item: sum(map(sum, _shapes_in(item))))
            arguments = replace(arguments, args=largest.args, kwargs=largest.kwargs)
        job = job_for(model, arguments, replace(options, dynamic=is_dynamic))
        if is_dynamic and (varying := samples.fixed_axes_that_vary(job.trace_original().signature, items)):
            job = job_for(model, replace(arguments, varying=varying), job.options)
        calls = samples.of_calls(job.trace_original().signature, job.trace_original().example, items)
        return cls(job, calls, samples.digest_of(calls))

    def scorer(self, request: SampleRequest, head: Head | None = None) -> Scorer:
        program = self.job.trace_original()
        if not isinstance(program, Program):
            raise UsageError("An MLIR module has no original to measure its error from.\nName its source instead.")
        original = ScoredModel(
            program.run_original, program.signature, None if program.reference else program.constructors, head
        )
        return Scorer(request.metric or self.job.options.metric or "l2", original)


def tune(
    model: Any,
    arguments: Arguments,
    options: Options,
    request: SampleRequest,
    budget_s: float,
    start: float,
    head: Head | None = None,
) -> Tuned:
    """Searches for the fastest build within the limit. Without samples, it can only find an earlier result."""
    for flag in ("report", "export_quant_file"):
        if path := getattr(options, flag):
            output_files.checked(path, f"--{flag.replace('_', '-')}")
    if options.inputs or request.samples is not None:
        sampled = Sampled.of(model, arguments, options, request)
        tuned = tuner.tune(sampled.job, sampled.scorer(request, head), sampled.calls, sampled.digest, budget_s, start)
    elif request.metric:
        raise UsageError("A metric that is a function needs the samples.\nGive inputs.")
    else:
        job, record = tuned_builds.find(model, job_for(model, arguments, options))
        tuned = Tuned(compile_model(job), job, record.tradeoff, record)
    tuned_builds.export(tuned.record, options)
    return tuned


def measure(sampled: Sampled, model: LoadedModel, request: SampleRequest) -> Distance:
    """Returns a build's distance from the original on all of the samples."""
    scorer = sampled.scorer(request)
    with spans.step(f"Measuring the error on {samples.count(sampled.calls)} samples"):
        return Distance.of(scorer.name, scorer.distances(model.run, sampled.calls))


def build_for(model: Any, sampled: Sampled) -> LoadedModel:
    """Builds the model as its options say, with an example that is none of the samples."""
    job = sampled.job
    example = None if job.options.generates else samples.made_up_example(job.trace_original(), job.options.seed)
    if job.options.dtype or not job.options.max_error:
        return compile_model(job.derived(example))
    job, record = tuned_builds.find(model, job)
    tuned_builds.export(record, sampled.job.options)
    return compile_model(job.derived(example))


def _shapes_in(call: Arguments) -> tuple[tuple[int, ...], ...]:
    leaves: dict[str, Any] = {}
    flatten((call.args, dict(call.kwargs)), "", leaves, {})
    return tuple(tuple(x.shape) for x in leaves.values() if is_tensor(x))
