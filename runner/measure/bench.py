"""Times a compiled model beside its peers."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from runner.errors import summarize
from runner.interface.arrays import Array, aligned, to_torch
from runner.measure import peers, timer
from runner.measure.records import OURS, Benchmark, Engine, Speedup, Timing
from runner.options import Options
from runner.runtime.model import CompiledModel
from runner.sources.module import MlirProgram
from runner.targets import cpu
from runner.verify.compare import compare
from runner.verify.records import Verification

if TYPE_CHECKING:
    from runner.sources.program import Program

_log = logging.getLogger("tankrun")

_BUDGET_S = 40.0


def run(
    name: str,
    model: CompiledModel,
    program: Program | MlirProgram | None,
    inputs: list[Array],
    against: Sequence[str],
    options: Options,
) -> Benchmark:
    """Without a `program` there is no original, and so no peer."""
    loaded = model._loaded
    description, threads = loaded.artifact.description, loaded.settings.threads
    original = program.reference if isinstance(program, MlirProgram) else program and program.run_original
    expected = original(inputs) if original else None
    outputs = loaded.run(inputs)
    verification = model.verification
    if program and original and verification.verified is None:  # A timing never goes out without a word on its answer.
        verification = _verify_late(program, outputs, options)

    openers = peers.for_program(against, program, description.dtype, threads)
    calls = {OURS: _our_call(model, inputs, as_torch="eager" in openers)}
    errors, failures = {OURS: _error(outputs, expected)}, {}
    with contextlib.ExitStack() as open_peers:
        for peer_name, opened in openers.items():
            _log.info("Preparing %s", peer_name)
            try:
                peer = open_peers.enter_context(opened())
                errors[peer_name], calls[peer_name] = _error(peer.outputs(), expected), peer.call
            except Exception as error:  # noqa: BLE001
                failures[peer_name] = summarize(error)
        _log.info("Timing %s", ", ".join(calls))
        is_counted = not options.given.isdisjoint({"num_iterations", "num_warmup_iterations"})
        plan = timer.Plan(options.num_warmup_iterations, options.num_iterations, None if is_counted else _BUDGET_S)
        rounds = timer.time_interleaved(calls, plan)

    engines = [
        Engine(engine, Timing.of(own), None if engine == OURS else Speedup.of(rounds[OURS], own), errors[engine])
        for engine, own in rounds.items()
    ]
    engines += [Engine(engine, failure=failure) for engine, failure in failures.items()]
    return Benchmark(
        model=name,
        signature=str(model.signature),
        dtype=description.dtype,
        recipe=model.recipe.name,
        cache=model.cache,
        verified=verification.verified,
        reason=verification.reason,
        processor=cpu.host_name(),
        threads=threads,
        engines=tuple(engines),
    )


def _our_call(model: CompiledModel, inputs: list[Array], *, as_torch: bool) -> Callable[[], Any]:
    """The whole public call, with its checks and conversions, on tensors aligned as torch would allocate them."""
    leaves = (to_torch(array) if as_torch else array for array in (aligned(array.copy()) for array in inputs))
    return functools.partial(model, **{name: tree.build(leaves, {}) for name, tree in model.signature.arguments})


def _verify_late(program: Program | MlirProgram, outputs: list[Array], options: Options) -> Verification:
    from runner.build.proof import Proof
    from runner.build.subject import subject_of

    reference = subject_of(program, options).reference
    assert reference
    judge = Proof(reference, program.example, options).example
    verdicts = judge.judge([spec.name for spec in program.signature.outputs], outputs)
    return Verification.of((check for check, _ in verdicts), cpu.host_name())


def _error(outputs: list[Array], expected: list[Array] | None) -> float | None:
    if expected is None:
        return None
    checks = [compare("", ours.astype(theirs.dtype), theirs) for ours, theirs in zip(outputs, expected, strict=True)]
    return Verification.of(checks, "").relative_error
