"""Runs a model in eager PyTorch or through torch.compile, when --compile_export_mode asks for no build beforehand."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from runner.core.interface.arrays import Array, to_numpy, to_torch
from runner.core.options.table import Options
from runner.errors import UsageError
from runner.frontend.arguments import Arguments
from runner.frontend.mlir_program import MlirProgram
from runner.runtime.verify.results import Verification

if TYPE_CHECKING:
    from runner.builder.job import Job
    from runner.frontend.program import Program

AHEAD_OF_TIME = "export_aoti"


def run_in_torch(model: Any, options: Options) -> tuple[str, dict[str, Array], Verification]:
    """Runs the model once, and returns its name, its outputs by name, and whether they are verified."""
    import torch

    from runner.builder.catalogue.resolve import job_for
    from runner.builder.prebuilt import Prebuilt
    from runner.perf.bench import in_torch

    job = None if Prebuilt.find(model, Arguments(), options) else job_for(model, Arguments(), options)
    program = torch_program(job)
    assert job
    if options.compile_export_mode == "disabled":
        results, verification = program.run_original(program.example), Verification(None, "nothing was compiled")
    else:
        with torch.no_grad():
            inputs = (to_torch(array.copy()) for array in program.example)
            results = [*map(to_numpy, in_torch.through_our_backend(program.flat, job.options)(*inputs))]
        verification = Verification(True) if options.verify else Verification(None, "verification was turned off")
    return job.name, dict(zip((spec.name for spec in program.signature.outputs), results, strict=True)), verification


def refuse_other_modes(options: Options) -> None:
    if options.compile_export_mode != AHEAD_OF_TIME:
        raise UsageError(
            f"This needs a build, and --compile_export_mode {options.compile_export_mode} makes none ahead of time.\n"
            "Leave it out. It applies to run, bench, generate and pipelines."
        )


def torch_program(job: Job | None) -> Program:
    program = job.trace_original() if job else None
    if program is None or isinstance(program, MlirProgram) or program.reference:
        raise UsageError("--compile_export_mode applies only to a PyTorch model.\nLeave it out.")
    return program
