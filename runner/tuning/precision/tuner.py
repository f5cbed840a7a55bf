"""Finds the fastest build of a model within an error limit, in the tank or else by a search."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from runner.builder.blocks import BlockGenerationUnit
from runner.builder.driver import compile_model
from runner.builder.fallback import recipes_for
from runner.builder.job import Job
from runner.builder.tuning_records import TuningScope
from runner.builder.unit import GraphUnit
from runner.codegen import iree_compile
from runner.core.targets.cpu import CpuTarget
from runner.core.targets.cuda import CudaTarget
from runner.errors import BuildError, UsageError
from runner.frontend.program import Program
from runner.graph.evaluate import dimensions_in
from runner.graph.nodes import aten, shape
from runner.graph.passes import prequantized
from runner.graph.passes.integer_layers import layers_of
from runner.graph.quantization import scheme
from runner.graph.quantization.scheme import DataType
from runner.graph.sizes import at, product
from runner.perf.bench.tradeoff import Candidate, Tradeoff, WideLayer
from runner.runtime.loaded import LoadedModel
from runner.runtime.verify import metrics
from runner.tuning.cluster import runner_for
from runner.tuning.precision import samples
from runner.tuning.precision.candidates import ATTEMPTS, Builder, CheckedBuild
from runner.tuning.precision.forward import ForwardLayers
from runner.tuning.precision.generating import GeneratingLayers
from runner.tuning.precision.layers import Layers
from runner.tuning.precision.records import PrecisionRecord, PrecisionRecords, SearchLog
from runner.tuning.precision.samples import SampleCall, Split
from runner.tuning.precision.scoring import Scorer
from runner.tuning.precision.search import Deadline, LayerSearch, OutOfTimeError, candidate_of
from runner.tuning.tuner import estimate_build_s
from tank.manifest import Key

_log = logging.getLogger("tankrun")

# One simulation of a plan, and the effects of all layers together, may cost about this many of `seconds_to_verify`.
# Those seconds are estimated from the graph, so that a search which is resumed uses the same samples.
_PER_SIMULATION_S, _ALL_EFFECTS_S = 12, 120
_MOST_PROBED = 16
# A linear layer with no more rows than this is bound by reading its weights, so int4 may be its fastest precision.
_FEW_ROWS = 8


@dataclass(frozen=True)
class Tuned:
    model: LoadedModel
    job: Job
    tradeoff: Tradeoff
    record: PrecisionRecord | None
    """There is none if the budget ended the search before any build was within the limit."""


def tune(job: Job, scorer: Scorer, calls: Sequence[SampleCall], digest: str, budget_s: float, start: float) -> Tuned:
    """`digest` identifies the samples as the user gave them. The budget counts from `start`, a `time.monotonic()`."""
    limit, split = job.options.max_error or 0, samples.split(calls, job.options.seed)
    records, program = PrecisionRecords(job, metric := scorer.identity(split.scored[0])), job.trace()
    assert isinstance(program, Program)
    job = job.derived(program.example if job.options.generates else samples.made_up_example(program, job.options.seed))
    for known in records.find(digest):
        if known.is_for(program):
            return Tuned(compile_model(built := known.applied_to(job)), built, known.tradeoff, known)
    _require_enough(scorer, split, limit)
    for call in calls:  # This refuses bad samples now, and not at the end of the search.
        if not all(np.isfinite(array).all() for array in call.inputs):
            scorer.expected(call)
    with job.lookup.store.staging() as folder:
        builder = Builder(job, scorer, split, folder)
        if reason := builder.baseline.why_not_here:
            raise UsageError(f"The model cannot be tuned here: {reason}.\nTune it on such a machine.")
        search = _Search(builder, scorer, split, limit, Deadline(start + budget_s))
        chosen = search.run(Key("measurements", {"samples": digest, "metric": metric, "for": job.arguments.used_by}))
        tradeoff = Tradeoff(
            model=job.name,
            machine=search.scope.machine,
            metric=scorer.name,
            max_error=limit,
            samples_digest=digest,
            dtype=chosen.job.options.dtype if chosen else None,
            error=chosen.error if chosen else None,
            speedup=chosen.speedup if chosen else None,
            candidates=tuple(sorted(search.candidates, key=lambda own: -own.speedup)),
            wide_layers=search.wide_layers,
            why_unchanged=None if chosen else search.why_unchanged,
            budget_s=budget_s,
            spent_s=time.monotonic() - start,
            is_complete=search.is_complete,
        )
        built, model = (chosen.job, chosen.model) if chosen else (job, builder.baseline)
        quant_file = chosen.quant_file if chosen else None
        record = records.add(tradeoff, built, quant_file) if chosen or search.is_complete else None
    return Tuned(model, record.applied_to(job) if record else job, tradeoff, record)


def _require_enough(scorer: Scorer, split: Split, limit: float) -> None:
    """Raises if even a build that changes no prediction could not be shown to keep to a limit for top1."""
    if scorer.name != "top1" or scorer.is_function:
        return
    call, count = split.held_out[0], samples.count(split.held_out)
    each = max(positions for _, positions in scorer.distances(lambda _: scorer.expected(call), [call]))
    if count * each < (needed := metrics.positions_needed(limit, ATTEMPTS)):
        more = samples.needed_to_hold_out(-(-needed // each))
        raise UsageError(
            f"The {count} held-out samples are too few to show that top1 changes in at most {limit:g} of all.\n"
            f"Give at least {more} samples, or use --metric kl."
        )


class _Search:
    """Searches layer by layer where the device allows that, and otherwise among the precisions of the whole model."""

    def __init__(self, builder: Builder, scorer: Scorer, split: Split, limit: float, deadline: Deadline) -> None:
        self._builder, self._scorer, self._split, self._limit, self._deadline = builder, scorer, split, limit, deadline
        baseline, self._job = builder.baseline, builder.job
        self.scope = TuningScope.of(baseline.description.target, baseline.settings)
        self._target = iree_compile.target_for(self._job.options, "int8")
        self._build_s = self._job.compile_s or estimate_build_s(baseline, len(baseline.description.sites))
        self.candidates = [Candidate(f"all in {baseline.description.dtype}", 1.0, True, 0.0, "slower")]
        self.wide_layers: tuple[WideLayer, ...] = ()
        self.is_complete = True
        self.why_unchanged = f"no faster build keeps its error within {limit:g}."

    def run(self, log_key: Key) -> CheckedBuild | None:
        layers = self._layers()
        chosen = self._by_layer(layers, log_key) if layers else self._as_a_whole()
        if not chosen:
            self.candidates[0] = replace(self.candidates[0], outcome="chosen")
        return chosen

    def _by_layer(self, layers: Layers, log_key: Key) -> CheckedBuild | None:
        job, baseline, split = self._job, self._builder.baseline, self._split
        parts = {"model": job.capture()[1].model.digest, "machine": self.scope.machine, "seed": job.options.seed}
        log = SearchLog(job.lookup.store, replace(log_key, parts=log_key.parts | parts))
        scored = self._affordable(split.scored, _PER_SIMULATION_S, samples.FEWEST_SAMPLES // 2)
        search = LayerSearch(layers, self._builder, self._scorer, scored, split.held_out, log, self._deadline)
        with self._until_the_deadline():
            runner = functools.partial(runner_for, job.options, baseline.description, self.scope)
            search.run(self._limit, runner, self._build_s)
        chosen = self._fastest([*search.built.values()])
        self.candidates += search.candidates(chosen, self._limit)
        self.wide_layers = tuple(search.wide_layers(chosen))
        return chosen

    def _as_a_whole(self) -> CheckedBuild | None:
        built: dict[str, CheckedBuild] = {}
        with self._until_the_deadline():
            for dtype in self._whole_dtypes()[:ATTEMPTS]:
                self._deadline.check(self._build_s)
                try:
                    built[dtype] = self._builder.check(dtype)
                except (BuildError, UsageError) as error:
                    _log.warning("The model cannot be built in %s: %s", dtype, str(error).partition("\n")[0])
        chosen = self._fastest([*built.values()])
        self.candidates += [candidate_of(f"all in {dtype}", own, chosen, self._limit) for dtype, own in built.items()]
        return chosen

    def _whole_dtypes(self) -> list[str]:
        target, generates = self._target, self._job.options.generates
        if isinstance(target, CpuTarget):
            dtypes = ["bfloat16" if target.vector_unit.has_bfloat16_dot else "float16"]
        else:
            is_cuda = isinstance(target, CudaTarget)
            has_float8 = isinstance(target, CudaTarget) and target.is_hopper and not generates
            dtypes = [*["int8"] * generates, *["float8"] * has_float8, "float16", *["bfloat16"] * is_cuda]
        return [dtype for dtype in dtypes if dtype != self._builder.baseline.description.dtype]

    def _layers(self) -> Layers | None:
        """Returns None if the layers cannot have precisions of their own."""
        job, unit, split = self._job, self._job.capture()[0], self._split
        assert isinstance(unit, GraphUnit)
        if not isinstance(self._target, CpuTarget) or self._builder.baseline.signature.host_code:
            return None
        if not self._builder.baseline.recipe.own_kernels or prequantized.is_marked(unit.program.exported.graph):
            return None
        prepared = scheme.prepared(unit.captured)
        if not (layers := layers_of(prepared.graph)):
            return None
        probed = self._affordable(split.scored[:_MOST_PROBED], _ALL_EFFECTS_S / len(layers), 2)
        in_int8 = job.derived(dtype="int8")
        if job.options.generates:
            quantized = in_int8.capture()[0]
            assert isinstance(quantized, BlockGenerationUnit)
            return GeneratingLayers(quantized, self._scorer, probed)
        sizes = dimensions_in(prepared.graph, prepared.bind(split.scored[0].inputs))
        rows = [at(sizes, product(shape(layer)[:-1])) for layer in layers if layer.target is aten.linear.default]
        has = {
            "INT4": 2 * sum(count <= _FEW_ROWS for count in rows) > len(layers),  # type: ignore[operator]
            "BFLOAT16": self._target.vector_unit.has_bfloat16_dot,
        }
        kinds: tuple[DataType, ...] = ("INT4", "INT8", "INT16", "BFLOAT16", "FLOAT32")
        limits_pairs = recipes_for(unit, in_int8.options, self._target)[0].limits_pairs
        data_types = [kind for kind in kinds if has.get(kind, True)]
        return ForwardLayers(prepared, data_types, self._scorer, split.fitted, probed, limits_pairs=limits_pairs)

    def _affordable(self, calls: Sequence[SampleCall], seconds: float, fewest: int) -> list[SampleCall]:
        """Returns the first calls, up to these seconds, but with at least `fewest` samples if there are so many."""
        unit, chosen = self._job.capture()[0], list[SampleCall]()
        assert isinstance(unit, GraphUnit)
        for call in calls:
            seconds -= unit.seconds_to_verify(call.inputs)
            if seconds < 0 and samples.count(chosen) >= fewest:
                break
            chosen.append(call)
        return chosen

    def _fastest(self, builds: Sequence[CheckedBuild]) -> CheckedBuild | None:
        passed = (build for build in builds if build.is_within(self._limit) and build.is_faster)
        return max(passed, key=lambda build: build.speedup.ratio, default=None)

    @contextlib.contextmanager
    def _until_the_deadline(self) -> Iterator[None]:
        try:
            yield
        except OutOfTimeError:
            self.is_complete = False
            self.why_unchanged = "the budget ended the search. Run it again to go on from here, or raise the budget."
