"""`check` for a model that is already compiled. It has goldens and no graph, and needs no torch."""

from __future__ import annotations

from dataclasses import replace

from runner.diagnosis import reproducer
from runner.options import Options
from runner.runtime.artifact import SOURCE, WEIGHTS, Artifact
from runner.runtime.loaded import Loaded
from runner.verify.records import Diagnosis, Fault, Verification


def check(artifact: Artifact, options: Options) -> Diagnosis:
    description, example = artifact.description, artifact.example()
    loaded = Loaded(artifact, replace(options, verify=False))  # It would raise what is to be reported.
    reason = description.target.why_not_here()
    verification = Verification(None, reason) if reason else loaded.check(loaded.run(example))
    fault = None
    if verification.verified is False:
        fault = Fault("mismatch", description.recipe.name, f"The compiled model is wrong in {verification.reason}")
        evidence = reproducer.Evidence(
            {name: artifact.path(name) for name in (SOURCE, WEIGHTS)},
            description.compiler_flags,
            loaded.settings,
            example,
            list(zip(verification.checks, artifact.goldens() or (), strict=True)),
            len(description.signature.guards),
        )
        fault = replace(fault, reproducer=str(reproducer.write(fault, evidence, options)))
    return Diagnosis(**vars(verification), recipe=description.recipe.name, cache="hit", fault=fault)
