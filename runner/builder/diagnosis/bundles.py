"""Checks a model that is already compiled against its stored expected outputs. This needs no torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from runner.builder.diagnosis import reproducer
from runner.core.interface.arrays import Array
from runner.core.options.table import Options
from runner.runtime.artifact import MLIR, WEIGHTS, Artifact
from runner.runtime.loaded import LoadedModel
from runner.runtime.verify.results import Check, Diagnosis, Fault, Verification


def check(artifact: Artifact, options: Options) -> Diagnosis:
    description, example = artifact.description, artifact.test_case()
    loaded = LoadedModel(artifact, replace(options, verify=False))  # It would raise what is to be reported.
    reason = loaded.why_not_here
    verification = Verification(None, reason) if reason else loaded.check(loaded.run(example))
    fault = None
    if verification.verified is False:
        fault = Fault("mismatch", description.recipe.name, f"The compiled model is wrong in {verification.reason}")
        expected = list(zip(verification.checks, artifact.goldens() or (), strict=True))
        fault = replace(fault, reproducer=str(reproducer.write(fault, evidence(loaded, example, expected), options)))
    return Diagnosis(**vars(verification), recipe=description.recipe.name, cache="hit", fault=fault)


def evidence(
    loaded: LoadedModel, inputs: Sequence[Array], expected: Sequence[tuple[Check, Array]]
) -> reproducer.Evidence:
    description, files = loaded.artifact.description, {name: loaded.artifact.path(name) for name in (MLIR, WEIGHTS)}
    return reproducer.Evidence.of(
        files, description.compiler_flags, loaded.settings, inputs, expected, loaded.signature
    )
