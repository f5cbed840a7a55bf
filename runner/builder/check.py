"""`check`: the fastest recipe, proved afresh. A build would step down from a fault; this reports it."""

from __future__ import annotations

import logging

from runner.builder.diagnosis import tensors
from runner.builder.diagnosis.bisector import Bisector
from runner.builder.diagnosis.harness import ExperimentRunner
from runner.builder.unit_choice import unit_of
from runner.builder.verifier import Verifier
from runner.codegen import iree_compile
from runner.core.options.table import Options
from runner.core.recipes import Recipe, fallback_order
from runner.errors import BuildError, CompileTimeoutError
from runner.frontend.mlir_program import MlirProgram
from runner.frontend.program import Program
from runner.runtime.verify.results import Diagnosis, Verification
from tank.store import Store

_log = logging.getLogger("tankrun")


def check(program: Program | MlirProgram, options: Options) -> Diagnosis:
    subject = unit_of(program, options)
    target = iree_compile.target_for(options)
    subject.check()
    tensors.check_target(target, options)
    proof = Verifier(subject.reference, program.example, options) if subject.reference else None
    rig = ExperimentRunner(target, options, Store(options.local_tank_cache))
    investigator = Bisector(subject, proof, rig, options)
    fastest = next(
        recipe for recipe in fallback_order(options) if subject.takes(recipe) and not recipe.why_unavailable()
    )
    tried, verification = fastest, Verification(False)

    def attempt(recipe: Recipe) -> None:
        nonlocal tried, verification
        tried = recipe
        _log.info("Checking the recipe `%s` for %s", recipe.name, target.name)
        try:
            verification = rig.verify(investigator.whole(recipe))
        except CompileTimeoutError as error:
            raise CompileTimeoutError(f"With the recipe `{recipe.name}`, {error}.\nRaise --compile-timeout.") from None
        except BuildError as error:
            verification = Verification(False, str(error))
            raise
        verification.or_raise()

    try:
        investigator.persist(attempt, fastest)
    except CompileTimeoutError:
        raise
    except BuildError:
        pass  # It is the last finding.
    faults = [investigator.report(finding) for finding in investigator.findings]
    fault = faults.pop() if verification.verified is False else None
    if options.enable_tensor_debug and not (fault and fault.kind == "compile"):
        rig.dump_tensors(investigator.whole(tried))
    return Diagnosis(**vars(verification), recipe=fastest.name, cache="miss", fault=fault, avoided=tuple(faults))
