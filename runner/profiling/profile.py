"""Profiles a compiled model: its own calls and their replays take turns, so that the two can be compared."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from runner import spans
from runner.interface.arrays import Array
from runner.interface.signature import TensorSpec
from runner.measure import engines, machine, timer
from runner.measure.records import Timing
from runner.options import Options
from runner.profiling import census, peaks, ranking
from runner.profiling.events import Call
from runner.profiling.recorders import recorder
from runner.profiling.records import Profile
from runner.runtime.model import CompiledModel
from runner.sources.batches import batch_size_of
from runner.verify.records import Verification

_ROUNDS = 5
_BUDGET_S = 8.0
# The events of more calls than this would tell no more, and take long to read.
_MAX_CALLS = 200


def run(
    name: str, model: CompiledModel, inputs: Sequence[Array], verification: Verification, options: Options
) -> Profile:
    loaded, call = model._loaded, engines.public_call(model, inputs)
    artifact, settings = loaded.artifact, loaded.settings
    plan = timer.Plan.of(options, _BUDGET_S)
    iterations = timer.warm_up({"": call}, plan)
    with spans.step("Listing the dispatches"):
        kernels = census.take(artifact, [array.shape for array in inputs], options.compile_timeout).kernels
    with spans.step("Measuring the device's peaks"):
        limits = peaks.measure(settings, artifact.description.products)

    count, warmup = min(_ROUNDS, iterations), min(plan.warmup, 2)
    rounds, calls = timer.Rounds(), list[Call]()
    with spans.step("Replaying the call under a profiler"), recorder(artifact, inputs, settings) as again:
        for size in timer.round_sizes(iterations, count):
            rounds.append([*itertools.chain(*timer.time_interleaved({"": call}, timer.Plan(warmup, size))[""])])
            calls += again.record(min(size, math.ceil(_MAX_CALLS / count)), warmup)

    timing = Timing.of(rounds)
    result = ranking.breakdown(kernels, calls, timing.median_ms, limits)
    spans.report(ranking.as_spans(ranking.typical_call(calls), result))
    pairs = zip(model.signature.inputs, inputs, strict=True)
    return Profile(
        **vars(result),
        model=name,
        inputs=tuple(str(TensorSpec.of(spec.name, array)) for spec, array in pairs),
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
