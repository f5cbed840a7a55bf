"""Builds a model afresh with its fastest recipe, and reports a fault where a normal build would fall back."""

from __future__ import annotations

import logging

from runner.builder.diagnosis import tensors
from runner.builder.diagnosis.bisector import Bisector
from runner.builder.fallback import FallbackChain, recipes_for
from runner.builder.unit_choice import unit_of
from runner.builder.verifier import Verifier
from runner.codegen import iree_compile
from runner.core.options.table import Options
from runner.errors import BuildError, CompileTimeoutError
from runner.frontend.mlir_program import MlirProgram
from runner.frontend.program import Program
from runner.runtime.verify.results import Diagnosis, Verification
from tank.store import Store

_log = logging.getLogger("tankrun")


def diagnose(program: Program | MlirProgram, options: Options) -> Diagnosis:
    unit = unit_of(program, options)
    target = iree_compile.target_for(options, unit.gemm_dtype)
    tensors.check_target(target, options)
    bisector = Bisector(unit, Verifier.of(unit, options), target, Store(options.local_tank_cache), options)
    fastest = last = next(recipe for recipe in recipes_for(unit, options, target) if not recipe.why_unavailable())
    chain, verification = FallbackChain([fastest], (), bisector, options), Verification(False)
    while recipe := chain.next():
        _log.info("Checking the recipe `%s` for %s", recipe.name, target.name)
        last, result = recipe, None
        try:
            result = bisector.experiments.verify(bisector.whole(recipe))
            verification = result.or_raise()
        except CompileTimeoutError as error:
            raise CompileTimeoutError(f"With the recipe `{recipe.name}`, {error}.\nRaise --compile-timeout.") from None
        except BuildError as error:
            verification = Verification(False, str(error)) if result is None else result
            chain.fall_back(recipe, error)
    faults = [bisector.report(finding) for finding in bisector.findings]
    fault = faults.pop() if verification.verified is False else None
    if options.enable_tensor_debug and not (fault and fault.kind == "compile"):
        bisector.experiments.dump_tensors(bisector.whole(last))
    return Diagnosis(**vars(verification), recipe=fastest.name, cache="miss", fault=fault, avoided=tuple(faults))
