"""Chooses a precision for each layer of a model on the CPU, within an error limit and a time budget.

1. It fits each layer's int8 settings to some of the samples.
2. It builds the whole model once at each precision, and so measures each layer's time.
3. It simulates the fastest plan in PyTorch. If that is over the limit, it measures each layer's effect on the error.
4. These give a frontier of plans. It simulates a few of them, to find the fastest one that should keep to the limit.
5. It builds that plan, and checks it on the held-out samples. If it is over the limit there, it goes back to step 4.
"""

from __future__ import annotations

import collections
import contextlib
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

from runner.errors import BuildError, warn
from runner.graph.quantization.scheme import DataType
from runner.perf.bench.tradeoff import Candidate, WideLayer
from runner.runtime.verify import metrics
from runner.runtime.verify.metrics import Distances
from runner.tuning.precision import samples
from runner.tuning.precision.candidates import ATTEMPTS, Builder, CheckedBuild
from runner.tuning.precision.frontier import Choices, Option, Point, frontier
from runner.tuning.precision.layers import Effects, Layers, Plan
from runner.tuning.precision.records import SearchLog
from runner.tuning.precision.samples import SampleCall
from runner.tuning.precision.scoring import Scorer
from runner.tuning.precision.timing import UniformTiming, UniformTrial
from runner.tuning.trials import TrialRunner

_log = logging.getLogger("tankrun")

_SIMULATIONS = 5
# A plan that would be faster by less than this is not worth another simulation or another build.
_NEGLIGIBLE = 0.01
# Each guess aims this far below the limit, so that it is more likely to pass than not.
_AIM = 0.97


class OutOfTimeError(Exception):
    pass


class Deadline:
    def __init__(self, end: float) -> None:
        self._end = end

    def check(self, needed_s: float = 0) -> None:
        """Raises unless there is time for a step that is expected to take this long."""
        if time.monotonic() + needed_s > self._end:
            raise OutOfTimeError

    def each(self, steps: Iterator[object]) -> None:
        self.check()
        for _ in steps:
            self.check()


class LayerSearch:
    def __init__(
        self,
        layers: Layers,
        builder: Builder,
        scorer: Scorer,
        scored: Sequence[SampleCall],
        held_out: Sequence[SampleCall],
        log: SearchLog,
        deadline: Deadline,
    ) -> None:
        self._layers, self._builder, self._scorer, self._log, self._deadline = layers, builder, scorer, log, deadline
        self._scored, self._held_out = scored, len(held_out) if scorer.is_function else samples.count(held_out)
        self._timings: dict[DataType, UniformTiming] = {}
        self._choices: Choices = ()
        self._simulated: dict[Plan, Distances] = {}
        self.built: dict[Plan, CheckedBuild] = {}

    def run(
        self, limit: float, runner: Callable[[], contextlib.AbstractContextManager[TrialRunner]], build_s: float
    ) -> None:
        """Fills `built`. A build is expected to take `build_s` seconds."""
        _log.info("Fitting each layer's rounding to the samples")
        self._deadline.each(self._layers.prepare())
        self._time_layers(runner, build_s)
        points, aim = self._frontier(has_effects=False), limit
        if self._expected_bound(points[0].plan) > limit:
            points = self._frontier(has_effects=True)
        while len(self.built) < ATTEMPTS and (point := self._best_point(points, aim, limit)):
            self._deadline.check(build_s)
            _log.info("Building the model with %s", self._describe(point.plan))
            self.built[point.plan] = build = self._builder.check("int8", self._layers.quant_file(point.plan))
            if not build.is_within(limit):
                aim = min(aim, self._expected_bound(point.plan)) * _AIM * limit / (build.error.bound or math.inf)
                points = self._frontier(has_effects=True)
                loss = min(
                    Point.of(plan, self._choices).loss for plan, own in self.built.items() if not own.is_within(limit)
                )
                points = [other for other in points if other.loss < loss]

    def candidates(self, chosen: CheckedBuild | None, limit: float) -> list[Candidate]:
        rows = []
        for plan, distances in self._simulated.items():
            if build := self.built.get(plan):
                rows.append(candidate_of(self._describe(plan), build, chosen, limit))
            else:
                is_timed = any(plan == self._layers.uniform(own) for own in self._timings)
                speedup, error = 1 / self._time_of(plan), statistics.fmean(value for value, _ in distances)
                rows.append(Candidate(self._describe(plan), speedup, is_timed, error, "simulated"))
        return rows

    def wide_layers(self, chosen: CheckedBuild | None) -> Iterator[WideLayer]:
        """Yields the groups that are wider than they could be, with the reason."""
        plan = next((plan for plan, build in self.built.items() if build is chosen), ())
        point = Point.of(plan, self._choices) if plan else None
        for group, options, own in zip(self._layers.groups, self._choices, plan, strict=False):
            narrower = [kind for kind in options if group.data_types.index(kind) < group.data_types.index(own)]
            if not (narrower and point and chosen):
                continue
            fastest = min(narrower, key=lambda kind: options[kind].time)
            saved = (options[own].time - options[fastest].time) / point.time
            cost = self._cost_of(options[fastest].loss - options[own].loss, point, chosen.error.mean)
            reason = f"{fastest.lower()} would save {saved:.1%} of the time, and {cost}"
            yield WideLayer(group.name, own.lower(), reason if saved > 0 else "no narrower type is faster here")

    def _cost_of(self, added_loss: float, point: Point, error: float) -> str:
        """Says what more loss would do to a build's error. The loss for top1 is not in that metric's own units."""
        if self._scorer.name == "top1" and not self._scorer.is_function:
            return f"add {added_loss / (point.loss or 1):.0%} to the KL divergence"
        power = self._scorer.power
        return f"raise the error to about {(error**power + max(added_loss, 0)) ** (1 / power):.3g}"

    def _time_layers(
        self, runner: Callable[[], contextlib.AbstractContextManager[TrialRunner]], build_s: float
    ) -> None:
        layers, builder = self._layers, self._builder
        wanted = dict.fromkeys(own for group in layers.groups for own in group.data_types)
        self._timings = {own: known for own in wanted if (known := self._log.get(("time", own), UniformTiming))}
        missing = [own for own in wanted if own not in self._timings]
        with runner() if missing else contextlib.nullcontext() as trials:
            while missing and trials:
                batch, missing = missing[: trials.batch_size], missing[trials.batch_size :]
                self._deadline.check(build_s)
                _log.info("Timing the layers in %s", " and ".join(batch).lower())
                prepared = {own: trial for own in batch if (trial := self._trial(own))}
                for position, outcome in trials.run([own.trial for own in prepared.values()]):
                    timing = prepared[own := [*prepared][position]].timing(outcome)
                    self._timings[own] = timing if outcome.kind == "lost" else self._log.add(("time", own), timing)
        for own, timing in self._timings.items():
            if timing.failure:
                warn(
                    f"No layer of {builder.job.name} gets {own.lower()}, because its trial ended with {timing.failure}"
                )

    def _trial(self, data_type: DataType) -> UniformTrial | None:
        builder, layers = self._builder, self._layers
        is_baseline = data_type == "FLOAT32"
        job = builder.job if is_baseline else builder.job_for("int8", layers.quant_file(layers.uniform(data_type)))
        try:
            return UniformTrial(job, builder.baseline, layers.groups, self._scored[0].inputs, builder.folder)
        except BuildError as error:
            self._timings[data_type] = UniformTiming(None, failure=error.headline)
            return None

    def _frontier(self, *, has_effects: bool) -> list[Point]:
        """Without the layers' effects, which take long to measure, the frontier has only the fastest plan."""
        self._choices = [self._options_of(position, has_effects) for position in range(len(self._layers.groups))]
        return frontier(self._choices)

    def _options_of(self, position: int, has_effects: bool) -> dict[DataType, Option]:
        groups = self._layers.groups

        def measure() -> Effects:
            self._deadline.check()
            _log.info("Measuring the effect of layer %d of %d, %s", position + 1, len(groups), groups[position].name)
            return self._layers.effects(position)

        effects = self._log.cached(("effects", position), Effects, measure) if has_effects else {}
        times = {own: timing.times[position] for own, timing in self._timings.items() if timing.times}
        times.setdefault("FLOAT32", 1 / len(groups))
        return {own: Option(times[own], effects.get(own, 0)) for own in groups[position].data_types if own in times}

    def _best_point(self, points: Sequence[Point], aim: float, limit: float) -> Point | None:
        """Returns the fastest plan that should keep to the aim, if it should beat every build that has so far.

        The layers' times do not show what it costs to convert between precisions, so the plans that have only one
        precision, and whose whole time is known, compete with the frontier.
        """
        passed = [1 / build.speedup.ratio for build in self.built.values() if build.is_within(limit)]
        to_beat = min([1.0, *passed]) * (1 - _NEGLIGIBLE)
        found = [] if passed else [*self._on_frontier(points, aim)]
        for data_type, timing in self._timings.items():
            plan = self._layers.uniform(data_type)
            best = min([to_beat, *(point.time for point in found if point.plan not in self.built)])
            is_promising = timing.times and data_type != "FLOAT32" and self._time_of(plan) < best
            if is_promising and plan not in self.built and self._expected_bound(plan) <= aim:
                found.append(Point.of(plan, self._choices))
        found = [point for point in found if point.time < to_beat and point.plan not in self.built]
        return min(found, key=lambda point: point.time, default=None)

    def _on_frontier(self, points: Sequence[Point], aim: float) -> Iterator[Point]:
        """Narrows the range between a plan that fails and one that passes, and yields the last that passed."""
        failing, passing, guess = -1, len(points), 0
        for _ in range(_SIMULATIONS):
            if not failing < guess < passing:
                break
            bound = self._expected_bound(points[guess].plan)
            failing, passing = (failing, guess) if bound <= aim else (guess, passing)
            if passing < len(points) and points[passing].time <= points[failing + 1].time * (1 + _NEGLIGIBLE):
                break
            loss = points[guess].loss * (_AIM * aim / bound) ** self._scorer.power if bound else math.inf
            guess = next((n for n, point in enumerate(points) if point.loss <= loss), len(points) - 1)
            if not failing < guess < passing:  # The losses mislead here, so halve the range.
                guess = (failing + passing) // 2
        yield from points[passing : passing + 1]

    def _expected_bound(self, plan: Plan) -> float:
        """Predicts the bound that the held-out samples would give, with room for the search's own sampling error."""

        def measure() -> Distances:
            self._deadline.check()
            _log.info("Simulating the model with %s", self._describe(plan))
            return self._scorer.distances(self._layers.simulation(plan), self._scored)

        distances = self._simulated[plan] = self._log.cached(("error", plan), Distances, measure)
        if len(distances) < 2:
            return distances[0][0]
        room = statistics.stdev(value for value, _ in distances) / math.sqrt(len(distances))
        return metrics.upper_bound(self._scorer.name, distances, self._held_out, ATTEMPTS) + room

    def _time_of(self, plan: Plan) -> float:
        return Point.of(plan, self._choices).time

    def _describe(self, plan: Plan) -> str:
        counts = collections.Counter[str]()
        for group, own in zip(self._layers.groups, plan, strict=True):
            counts[own.lower()] += len(group.labels)
        return ", ".join(f"{count} in {own}" for own, count in counts.most_common())


def candidate_of(precisions: str, build: CheckedBuild, chosen: CheckedBuild | None, limit: float) -> Candidate:
    if build is chosen:
        return Candidate(precisions, build.speedup.ratio, True, build.error.mean, "chosen")
    if build.is_within(limit):
        return Candidate(precisions, build.speedup.ratio, True, build.error.mean, "slower")
    return Candidate(precisions, build.speedup.ratio, True, build.error.mean, "over the limit")
