"""Profiles a compiled model. Its real calls alternate with replays under a profiler, so the two can be compared."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from runner.core import spans
from runner.core.interface.arrays import Array
from runner.core.options.table import Options
from runner.frontend.batches import batch_size_of
from runner.perf.bench import engines, generation, machine, timer
from runner.perf.bench.results import Timing
from runner.perf.dispatches import function_calls, peaks, ranking
from runner.perf.dispatches.events import CallEvents
from runner.perf.dispatches.results import Profile
from runner.runtime.loaded import LoadedModel
from runner.runtime.verify.results import Verification

_ROUNDS = 5
_BUDGET_S = 8.0
# Recording more calls than this would add no information, and their events take long to read.
_MAX_CALLS = 200


def run(
    name: str, model: LoadedModel, inputs: Sequence[Array], verification: Verification, options: Options
) -> Profile:
    """For a model that generates, this profiles the last call of a generation that has `inputs` as its prompt."""
    if model.signature.functions:
        function, arrays, call = generation.last_call(model, inputs, options)
        own = model.signature.functions[function]
        described = tuple(f"{function} {text}" for text in own.describe(arrays)[: len(own.own_inputs)])
        functions = [function_calls.FunctionCall(function, arrays)]
    else:
        call, described = engines.public_call(model, inputs), model.signature.describe(inputs)
        functions = function_calls.made_by(model, inputs)
    artifact, settings = model.artifact, model.settings
    plan = timer.TimingPlan.of(options, _BUDGET_S)
    iterations = timer.warm_up({"": call}, plan)
    with spans.step("Listing the dispatches"):
        kernels = function_calls.kernels_of(model, functions, options.compile_timeout)
    with spans.step("Measuring the device's peaks"):
        limits = peaks.measure(settings, artifact.description.gemm_dtype)

    count, warmup = min(_ROUNDS, iterations), min(plan.warmup, 2)
    rounds, calls = timer.Rounds(), list[CallEvents]()
    with spans.step("Replaying the call under a profiler"), function_calls.recording(model, functions) as record:
        for size in timer.round_sizes(iterations, count):
            rounds.append([*itertools.chain(*timer.time_interleaved({"": call}, timer.TimingPlan(warmup, size))[""])])
            calls += record(min(size, math.ceil(_MAX_CALLS / count)), warmup)

    timing = Timing.of(rounds)
    result = ranking.breakdown(kernels, calls, timing.median_ms, limits)
    spans.report(ranking.as_spans(ranking.typical_call(calls), result))
    return Profile(
        **vars(result),
        model=name,
        inputs=described,
        batch_size=batch_size_of(inputs),
        dtype=artifact.description.dtype,
        recipe=model.recipe.name,
        cache=model.cache,
        verified=verification.verified,
        reason=verification.reason,
        device=options.device,
        threads=settings.threads,
        machine=machine.describe(settings),
        timing=timing,
    )
