"""What the public functions and the commands share: from a request and its `Options` to a result.

Each task imports what only it needs, so that a cached run starts fast.
"""

from __future__ import annotations

import functools
import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner import outputs
from runner.build import upgrade
from runner.build.job import Job
from runner.build.named import job_for
from runner.diagnosis import bundles
from runner.errors import RunnerError, UsageError, warn
from runner.interface import userfiles
from runner.interface.arrays import Array, to_numpy, to_torch
from runner.options import FLAGS, RECORDS, Options
from runner.runtime.artifact import Artifact
from runner.runtime.loaded import Loaded, on_its_device
from runner.runtime.model import CompiledModel
from runner.sources import naming
from runner.sources.batches import batched
from runner.sources.module import MlirProgram
from runner.sources.source import Arguments
from runner.verify.records import Diagnosis, Verification
from tank import bundle
from tank.flags import number

if TYPE_CHECKING:
    from runner.build.proof import Proof
    from runner.measure.records import Benchmark
    from runner.profiling.records import Profile
    from runner.report.page import Section
    from runner.sources.program import Program
    from runner.tuning.results import Tuning

_AHEAD = "export_aoti"
_SHORT_SEARCH_S = 30
_OF_A_SOURCE = ("input_shape", "random_weights", "class_name", "pretrained")


@dataclass(frozen=True)
class Found:
    """A compiled model, with the request that it answers."""

    name: str
    model: CompiledModel
    job: Job | None
    """Holds the original, unless the model came already compiled."""
    arguments: Arguments
    options: Options

    def own_inputs(self) -> list[Array] | None:
        """The caller's inputs for a model that was already compiled with others. A job's are its example."""
        signature, options = self.model.signature, self.options
        if self.job or (self.arguments.is_empty and not options.inputs and not options.batch_size):
            return None
        if not self.arguments.is_empty:
            arrays = list(map(to_numpy, signature.tensors(self.arguments.args, self.arguments.kwargs)))
        else:
            arrays = userfiles.read_for(signature, Path(options.inputs)) if options.inputs else self._example()
        return batched(arrays, options.batch_size)

    @functools.cached_property
    def inputs(self) -> list[Array]:
        return self.own_inputs() or self._example()

    @functools.cached_property
    def verification(self) -> Verification:
        """A timing never goes out without a word on its answer, so a model that skipped its proof is compared now."""
        model = self.model
        if model.verification.verified is not None or not (proof := self.proof()):
            return model.verification
        verdicts = proof.example.judge([spec.name for spec in model.signature.outputs], model._loaded.run(self.inputs))
        return Verification.of((check for check, _ in verdicts), model._loaded.settings.name)

    def proof(self) -> Proof | None:
        """What the original gives, if there is one to run."""
        if not self.job:
            return None
        from runner.build.proof import Proof
        from runner.build.subject import subject_of

        reference = subject_of(self.job.original, self.job.options).reference
        return Proof(reference, self.inputs, self.job.options) if reference else None

    def _example(self) -> list[Array]:
        return self.model._loaded.artifact.example()


def obtain(model: Any, arguments: Arguments, options: Options) -> Found:
    """Also does what the options ask of any model."""
    _refuse_other_modes(options)
    if options.profile_config:
        from runner.steps import config, profiler

        windows = config.read(options.profile_config)
    found = _find(model, arguments, options)
    if options.dispatch_benchmarks:
        from runner.profiling import dumps

        dumps.write(found.model._loaded, found.inputs, options)
    if options.enable_tensor_debug:
        _dump_tensors(found.model._loaded.artifact, found.job and found.job.program, found.inputs, options)
    if options.profile_config:
        from runner.measure.engines import public_call

        profiler.run_through(windows, public_call(found.model, found.inputs))
    return found


def measure(model: Any, arguments: Arguments, against: str | Sequence[str], options: Options) -> Section:
    from runner.measure import peers
    from runner.report.page import Section

    names = peers.chosen(against, options)
    _check_report(options)
    found = replace(obtain(model, arguments, replace(options, compile_export_mode=_AHEAD)), options=options)
    if options.compile_export_mode != _AHEAD:
        _torch_program(found.job)
    benchmark = benchmark_of(found, names)
    try:
        return Section(benchmark, profile_of(found) if options.report else None)
    except RunnerError as error:
        warn(f"The report has no profile of {found.name}. {error}")
        return Section(benchmark, None)


def run_in_torch(model: Any, options: Options) -> tuple[str, dict[str, Array], Verification]:
    """The model's name and its outputs by name, from the original or by way of torch.compile."""
    import torch

    from runner.measure import in_torch

    job = None if naming.is_bundle(model) else job_for(model, Arguments(), options)
    program = _torch_program(job)
    assert job
    if options.compile_export_mode == "disabled":
        results, verification = program.run_original(program.example), Verification(None, "nothing was compiled")
    else:
        with torch.no_grad():
            inputs = (to_torch(array.copy()) for array in program.example)
            results = [*map(to_numpy, in_torch.through_our_backend(program.flat, job.options)(*inputs))]
        verification = Verification(True) if options.verify else Verification(None, "verification was turned off")
    return job.name, dict(zip((spec.name for spec in program.signature.outputs), results, strict=True)), verification


def benchmark_of(found: Found, against: Sequence[str], *, with_ours: bool = True) -> Benchmark:
    from runner.measure import bench
    from runner.measure.engines import Workload

    job = found.job
    listing = getattr(job, "listing", None)
    tags, build_s = listing.listing.tags if listing else (), job.build_s if job else None
    request = bench.Request(found.name, found.verification, build_s, against, tags, with_ours)
    with tempfile.TemporaryDirectory() as folder:
        work = Workload(found.model, job.original if job else None, found.inputs, found.options, Path(folder))
        return bench.run(request, work)


def profile(model: Any, arguments: Arguments, options: Options) -> Section:
    from runner.report.page import Section

    _check_report(options)
    return Section(None, profile_of(obtain(model, arguments, options)))


def profile_of(found: Found) -> Profile:
    from runner.profiling import profile

    return profile.run(found.name, found.model, found.inputs, found.verification, found.options)


def write_report(sections: Sequence[Section], options: Options) -> None:
    if options.report and sections:
        from runner.report import page

        outputs.write(outputs.checked(options.report, "--report"), page.render(sections), "--report")


def tune(
    model: Any, arguments: Arguments, options: Options, budget_s: float, *, is_dry_run: bool = False
) -> tuple[CompiledModel, Tuning]:
    start = time.monotonic()
    from runner.tuning import tuner

    _refuse_other_modes(options)
    if isinstance(model, CompiledModel) or naming.is_bundle(model):
        raise UsageError("A compiled model's schedules are fixed.\nTune the original, and save it again.")
    job = job_for(model, arguments, options)
    tuned, result = tuner.tune(job, tuner.Request(budget_s, is_dry_run), start)
    _export(job, tuned)
    return tuned, result


def budget_of(given: object) -> float:
    try:
        seconds: float = number(allow_zero=False)(given)
    except ValueError as error:
        raise UsageError(f"The budget {error}.") from None
    return seconds


def diagnose(model: Any, arguments: Arguments, options: Options) -> Diagnosis:
    _refuse_other_modes(options)
    if not options.verify:
        raise UsageError("A check is a verification.\nLeave out --no-verify.")
    if not isinstance(model, CompiledModel) and not naming.is_bundle(model):
        from runner.diagnosis import inquiry

        return inquiry.check(job_for(model, arguments, options).original, options)
    if options.inputs or not arguments.is_empty:
        raise UsageError("A compiled model knows the answer only for its own example.\nCheck the original instead.")
    artifact = model._loaded.artifact if isinstance(model, CompiledModel) else _read(Path(model), options)
    if options.enable_tensor_debug:
        _dump_tensors(artifact, None, artifact.example(), options)
    return bundles.check(artifact, options)


def open_bundle(path: Path, options: Options) -> CompiledModel:
    return CompiledModel(Loaded(_read(path, options), options), "hit")


def _refuse_other_modes(options: Options) -> None:
    if options.compile_export_mode != _AHEAD:
        raise UsageError(
            f"This needs a build, and --compile_export_mode {options.compile_export_mode} makes none ahead of time.\n"
            "Leave it out. It applies to run, bench, generate and pipelines."
        )


def _torch_program(job: Job | None) -> Program:
    if not job or isinstance(job.original, MlirProgram) or job.original.reference:
        raise UsageError("--compile_export_mode applies only to a PyTorch model.\nLeave it out.")
    return job.original


def _find(model: Any, arguments: Arguments, options: Options) -> Found:
    if isinstance(model, CompiledModel):
        return _compiled("compiled model", model, arguments, options)
    if naming.is_bundle(model):
        for name in sorted(options.given):
            if FLAGS[name].keyed or FLAGS[name].group == RECORDS or name in _OF_A_SOURCE:
                warn(f"--{name} has no effect on a bundle, which is already built.")
        return _compiled(os.fspath(model), open_bundle(Path(model), options), arguments, options)
    job = job_for(model, arguments, options)
    built = _searched(job, job.compile()) if options.tuning_level else job.compile()
    _export(job, built)
    return Found(job.name, built, job, arguments, options)


def _searched(job: Job, built: CompiledModel) -> CompiledModel:
    """A model that has been searched has a record for its whole program, if only of the default."""
    description = built._loaded.artifact.description
    if job.book.best(job.book.scope(description.target, description.work), description.sites[:1]):
        return built
    from runner.tuning import tuner

    return tuner.tune(job, tuner.Request(_SHORT_SEARCH_S, is_for_new_sites=True), time.monotonic())[0]


def _export(job: Job, built: CompiledModel) -> None:
    if job.options.export_algo_file:
        description = built._loaded.artifact.description
        job.book.export(job.book.scope(description.target, description.work), description.sites)


def _compiled(name: str, model: CompiledModel, arguments: Arguments, options: Options) -> Found:
    return Found(name, model, None, arguments, on_its_device(model._loaded.artifact.description.target, options))


def _read(path: Path, options: Options) -> Artifact:
    return upgrade.for_installed_iree(Artifact.of(bundle.read(path.expanduser())), options)


def _dump_tensors(artifact: Artifact, program: Any, inputs: Sequence[Array], options: Options) -> None:
    from runner.diagnosis import tensors

    tensors.dump_artifact(artifact, program, inputs, options)


def _check_report(options: Options) -> None:
    if options.report:
        outputs.checked(options.report, "--report")
