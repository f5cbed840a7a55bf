"""Finds the build that an earlier search has chosen for a model and an error limit."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from runner.builder.catalogue.resolve import job_for
from runner.builder.job import Job
from runner.core.interface import output_files
from runner.core.options.table import Options
from runner.errors import UsageError, warn
from runner.frontend.program import Program
from runner.tuning.precision.records import EXAMPLE, QUANT_FILE, PrecisionRecord, PrecisionRecords


def find(model: Any, job: Job) -> tuple[Job, PrecisionRecord]:
    """Returns the job that builds a model as an earlier search has chosen for its limit, and that search's result."""
    options, metric = job.options, job.options.metric or "l2"
    records, has_example = PrecisionRecords(job, metric), job.arguments.give_inputs(options)
    has_example |= options.generates or not options.given.isdisjoint({"inputs", "input_shape"})
    for record in records.find():
        own, example = (job, None) if has_example else (_for_stored_example(model, job, record), record.example)
        if isinstance(program := own.trace_original(), Program) and record.is_for(program):
            return record.applied_to(own, None if options.batch_size or not example else [*example.values()]), record
    elsewhere = f" It has one only for {', '.join(sorted(records.other_targets))}." * bool(records.other_targets)
    raise UsageError(
        f"The tank has no build of {job.name} on {records.target} within {options.max_error:g} by {metric}."
        f"{elsewhere}\nSearch for one with tankrun tune or runner.tune, and give it samples as --inputs."
    )


def export(record: PrecisionRecord | None, options: Options) -> None:
    if not options.export_quant_file:
        return
    if record and QUANT_FILE in record.entry.paths:
        flag = "--export-quant-file"
        output_files.write(
            output_files.checked(options.export_quant_file, flag), record.entry.paths[QUANT_FILE].read_bytes(), flag
        )
    else:
        warn(f"{options.export_quant_file} is not written, because this build has no precisions for single layers.")


def _for_stored_example(model: Any, job: Job, record: PrecisionRecord) -> Job:
    """Returns a job that is traced for the example that the search used, so that it finds that search's build."""
    options, traced = job.options, job.trace_original()
    is_dynamic = options.dynamic or (record.is_dynamic and "dynamic" not in options.given)
    shapes = [(spec.name, array.shape) for spec, array in zip(traced.signature.inputs, traced.example, strict=True)]
    stored = [(name, x.shape) for name, x in record.example.items()]
    if (shapes, options.dynamic) == (stored, is_dynamic) and not record.varying:
        return job
    with job.lookup.store.staging() as folder:
        (path := folder / EXAMPLE).symlink_to(record.entry.paths[EXAMPLE])
        options = replace(options, inputs=os.fspath(path), input_shape=(), dynamic=is_dynamic)
        arguments = replace(job.arguments, varying=frozenset(record.varying))
        (own := job_for(model, arguments, replace(options, given=options.given | {"inputs"}))).trace_original()
    return own
