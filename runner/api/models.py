"""Turns whatever a user can name as a model into a loaded one. Every public function and command starts here."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from runner.api import tuning_level
from runner.api.modes import refuse_other_modes
from runner.api.result import CompileResult, read_profile_config
from runner.builder import keys
from runner.builder.catalogue.resolve import job_for
from runner.builder.driver import compile_model
from runner.builder.prebuilt import Prebuilt
from runner.core.options.table import FLAGS, RECORDS, Options
from runner.errors import UsageError, warn
from runner.frontend.arguments import Arguments
from runner.runtime.loaded import LoadedModel
from runner.runtime.model import CompiledModel, unwrap

_FLAGS_OF_A_SOURCE = ("input_shape", "random_weights", "class_name", "pretrained")


def compile_or_load(model: Any, arguments: Arguments, options: Options) -> CompileResult:
    """Opens a built model or compiles a model, and then writes any dumps and profiles that the options ask for."""
    refuse_other_modes(options)
    profile_config = read_profile_config(options)
    if isinstance(model, CompiledModel):
        result = CompileResult.of_loaded("compiled model", unwrap(model), arguments, options)
    elif prebuilt := Prebuilt.find(model, arguments, options):
        loaded = prebuilt.load(options)
        _warn_of_building_flags(prebuilt, loaded, options)
        result = CompileResult.of_loaded(prebuilt.name, loaded, arguments, options)
    else:
        job = job_for(model, arguments, options)
        if options.max_error:
            from runner.api import tuned_builds

            job, record = tuned_builds.find(model, job)
            tuned_builds.export(record, options)
            options = replace(options, dtype=job.options.dtype, activation_ranges="dynamic")
        elif options.metric or options.export_quant_file:
            raise UsageError("--metric and --export-quant-file go with an error limit.\nAdd --max-error.")
        loaded = compile_model(job)
        if options.tuning_level:
            loaded = tuning_level.tune_briefly(job, loaded)
        tuning_level.export_records(job, loaded)
        result = CompileResult(job.name, loaded, job, arguments, options)
    result.run_requested_tools(profile_config)
    return result


def _warn_of_building_flags(prebuilt: Prebuilt, loaded: LoadedModel, options: Options) -> None:
    """Warns of each flag that only a build would heed, unless the tank's entry was built with that very setting."""
    own, given = loaded.artifact.entry.manifest.key.parts.get("options", {}), keys.keyed_options(options)
    for name in sorted(options.given):
        is_for_builds = FLAGS[name].keyed or FLAGS[name].group == RECORDS or name in _FLAGS_OF_A_SOURCE
        is_for_builds &= not (name == "task" and options.generates == bool(loaded.signature.functions))
        if is_for_builds and not (prebuilt.builds and name in own and own[name] == given[name]):
            warn(f"--{name} has no effect on {prebuilt.kind}, which is already built.")
