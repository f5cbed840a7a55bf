"""Keeps a loaded model together with the request that it answers."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from runner.core.interface import userfiles
from runner.core.interface.arrays import Array, to_numpy
from runner.core.options.table import Options
from runner.errors import UsageError
from runner.frontend.arguments import Arguments
from runner.frontend.batches import batched
from runner.runtime.loaded import LoadedModel, on_its_device
from runner.runtime.verify.results import Verification

if TYPE_CHECKING:
    from runner.builder.job import Job
    from runner.builder.verifier import Verifier
    from runner.perf.profiler.config import ProfilerConfig

_FOR_ONE_CALL = ("dispatch_benchmarks", "enable_tensor_debug", "profile_config")


@dataclass(frozen=True)
class CompileResult:
    name: str
    model: LoadedModel
    job: Job | None
    """The job holds the original model. There is none if the model came already compiled."""
    arguments: Arguments
    options: Options

    @classmethod
    def of_loaded(cls, name: str, model: LoadedModel, arguments: Arguments, options: Options) -> CompileResult:
        return cls(name, model, None, arguments, on_its_device(model.description.target, options))

    def own_inputs(self) -> list[Array] | None:
        """Returns the caller's inputs, if the model was already compiled with another example."""
        signature, options = self.model.signature, self.options
        if self.job or (self.arguments.is_empty and not options.inputs and not options.batch_size):
            return None
        if not self.arguments.is_empty:
            arrays = list(map(to_numpy, signature.tensors(self.arguments.args, self.arguments.kwargs)))
        elif options.inputs:
            arrays = userfiles.read_for(replace(signature, inputs=signature.own_inputs), Path(options.inputs))
        else:
            arrays = self.model.artifact.example()[: len(signature.own_inputs)]
        return [*batched(arrays, options.batch_size), *self.model.first_state.values()]

    @functools.cached_property
    def inputs(self) -> list[Array]:
        return self.own_inputs() or self.model.artifact.example()

    @functools.cached_property
    def verification(self) -> Verification:
        """Verifies the model now if it was built with --no-verify, since a timing must say if its answer is right."""
        model = self.model
        if model.verification.verified is not None or not (verifier := self.verifier()):
            return model.verification
        results = verifier.example.compare([spec.name for spec in model.signature.outputs], model.run(self.inputs))
        return Verification.of((check for check, _ in results), model.settings.name)

    def verifier(self) -> Verifier | None:
        """Runs the original on the inputs, if there is an original."""
        if not self.job:
            return None
        from runner.builder.unit_choice import unit_of
        from runner.builder.verifier import Verifier

        reference = unit_of(self.job.trace_original(), self.job.options).reference
        return Verifier(reference, self.inputs, self.job.options) if reference else None

    def run_requested_tools(self, profile_config: ProfilerConfig | None) -> None:
        """Writes the dispatch benchmarks, tensor dumps and profiles that the options ask for."""
        model, options = self.model, self.options
        if model.signature.functions and (
            flag := next((name for name in _FOR_ONE_CALL if getattr(options, name)), None)
        ):
            raise UsageError(f"--{flag} does not apply to a model that generates.\nUse tankrun profile.")
        if options.dispatch_benchmarks:
            from runner.perf.dispatches import dumps

            dumps.write(model, self.inputs, options)
        if options.enable_tensor_debug:
            from runner.builder.diagnosis import tensors

            tensors.dump_artifact(model.artifact, self.job.trace() if self.job else None, self.inputs, options)
        if profile_config:
            from runner.perf.bench.engines import public_call
            from runner.perf.profiler import profiler

            profiler.run_through(profile_config, public_call(model, self.inputs))


def read_profile_config(options: Options) -> ProfilerConfig | None:
    """Reads the file of --profile-config. Call this first, so that a mistake in it shows before a long build."""
    if not options.profile_config:
        return None
    from runner.perf.profiler import config

    return config.read(options.profile_config)
