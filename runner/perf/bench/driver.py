"""Times a compiled model beside its peers."""

from __future__ import annotations

import contextlib
import datetime
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from runner.core import spans
from runner.core.interface.arrays import Array
from runner.errors import NoiseWarning, RunnerError, UsageError, summarize, warn
from runner.frontend.batches import batch_size_of
from runner.frontend.mlir_program import MlirProgram
from runner.perf.bench import engines, machine, peers, timer
from runner.perf.bench.engines import Prepare, PreparedEngine, SetupMeter, Workload
from runner.perf.bench.results import OURS, AblationStep, Benchmark, Engine, Speedup, Timing
from runner.runtime.verify.compare import compare, default_rtol
from runner.runtime.verify.results import Verification

_BUDGET_S = 40.0


@dataclass(frozen=True)
class BenchmarkRequest:
    name: str
    verification: Verification
    build_s: float | None
    against: Sequence[str]
    tags: tuple[str, ...] = ()
    with_ours: bool = True


@dataclass(frozen=True)
class _EngineRun:
    row: Engine
    ready: PreparedEngine | None = None


def run(request: BenchmarkRequest, work: Workload) -> Benchmark:
    model, original, options = work.model, work.original, work.options
    run_original = original.reference if isinstance(original, MlirProgram) else original and original.run_original
    goldens = run_original(work.inputs) if run_original else _goldens(work)
    bounds = [check.rtol for check in request.verification.usual_checks if check.rtol is not None]
    expected = _Expected(goldens, max(bounds, default=options.rtol or default_rtol(work.dtype)))

    runs: dict[str, _EngineRun] = {}
    if options.compile_export_mode == "compile":
        runs[OURS] = _prepare(OURS, peers.our_backend, work, expected)
    elif request.with_ours and options.compile_export_mode != "disabled":
        ours = _prepare(OURS, engines.ours, work, expected)
        row = replace(ours.row, compile_s=request.build_s, correct=request.verification.verified)
        runs[OURS] = replace(ours, row=row)
    runs |= _prepare_all(peers.for_workload(request.against, work), work, expected)
    steps = _prepare_all(_ablation(work), work, expected) if options.ablate else {}
    all_runs = runs | steps
    if not (prepared := {name: item.ready for name, item in all_runs.items() if item.ready}):
        raise RunnerError(f"No engine could run {request.name}.")

    with spans.step(f"Timing {', '.join(prepared)}"), contextlib.ExitStack() as modes:
        for ready in prepared.values():
            modes.enter_context(ready.mode())
        load, calls = machine.LoadMeter(), {name: ready.call for name, ready in prepared.items()}
        rounds = timer.time_interleaved(calls, replace(timer.TimingPlan.of(options, _BUDGET_S), always_pauses=True))
        other_load = load.other_load()
    noises = (machine.Noise.of(Timing.of(own).round_medians_ms, other_load) for own in rounds.values())
    noise = max(noises, key=lambda own: own.spread)
    if noise.warning:
        warn(f"{noise.warning}\nTrust the speed-ups more than the times, or run it on an idle machine.", NoiseWarning)

    batch_size, description = batch_size_of(work.inputs), model.description
    rows = {name: _timed(_with_tokens(item), rounds, batch_size) for name, item in all_runs.items()}
    before = {later: earlier for earlier, later in itertools.pairwise(name for name in steps if name in rounds)}
    gains = {name: Speedup.of(rounds[name], rounds[earlier]) for name, earlier in before.items()}
    return Benchmark(
        model=request.name,
        signature=str(model.signature),
        dtype=description.dtype,
        recipe=model.recipe.name,
        cache=model.cache,
        verified=request.verification.verified,
        reason=request.verification.reason,
        processor=model.settings.name,
        threads=work.threads,
        engines=tuple(rows[name] for name in runs),
        device=options.device,
        inputs=model.signature.describe(work.inputs),
        batch_size=batch_size,
        dynamic=bool(model.signature.sizes.dimensions),
        framework=peers.framework_of(work),
        parameters=_parameters(work),
        tags=request.tags,
        datetime=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        machine=machine.describe(model.settings),
        noise=noise,
        ablation=tuple(AblationStep(rows[name], gains.get(name)) for name in steps),
    )


@dataclass(frozen=True)
class _Expected:
    goldens: Sequence[Array] | None
    rtol: float

    def check(self, outputs: Sequence[Array]) -> tuple[float | None, bool | None]:
        """Returns the relative error, which is None for a wrong shape or a stray NaN, and whether it is acceptable."""
        if self.goldens is None:
            return None, None
        if len(outputs) != len(self.goldens):
            return None, False
        pairs = zip(outputs, self.goldens, strict=True)
        checks = [compare("", actual.astype(golden.dtype), golden) for actual, golden in pairs]
        correct = all(c.passed or (c.relative_error is not None and c.relative_error <= self.rtol) for c in checks)
        return Verification.of(checks, "").relative_error, correct


def _prepare(name: str, prepare: Prepare, work: Workload, expected: _Expected) -> _EngineRun:
    meter = SetupMeter()
    with spans.step(f"Preparing {name}"):
        ready = prepare(work, meter)
        with ready.mode():
            peak_mb = meter.peak_memory_mb(ready)
            device_mb = ready.device_bytes() / 1e6 if ready.device_bytes else None
            error, correct = expected.check(ready.outputs())
    row = Engine(
        name,
        relative_error=error,
        correct=correct,
        compile_s=meter.compile_s,
        load_s=meter.load_s,
        weights_mb=None if ready.weights_bytes is None else ready.weights_bytes / 1e6,
        peak_memory_mb=peak_mb,
        dtype=None if ready.dtype == work.dtype else ready.dtype,
        device="cpu" if ready.is_on_cpu and work.options.backend != "cpu" else None,
        device_memory_mb=device_mb,
    )
    return _EngineRun(row, ready)


def _prepare_all(preparers: Mapping[str, Prepare], work: Workload, expected: _Expected) -> dict[str, _EngineRun]:
    runs = {}
    for name, prepare in preparers.items():
        try:
            runs[name] = _prepare(name, prepare, work, expected)
        except Exception as error:  # noqa: BLE001  A peer may fail in any way.
            failure = " ".join(str(error).split("\n")) if isinstance(error, RunnerError) else summarize(error)
            runs[name] = _EngineRun(Engine(name, failure=failure))
    return runs


def _ablation(work: Workload) -> dict[str, Prepare]:
    from runner.perf.bench import variants

    if work.original is None or isinstance(work.original, MlirProgram):
        raise UsageError("--ablate builds the model's graph anew, and a bundle or MLIR has none.\nName the original.")
    return dict(variants.ablation(work))


def _with_tokens(run: _EngineRun) -> Engine:
    if not run.ready or not (watch := run.ready.stopwatch):
        return run.row
    return replace(run.row, first_token_ms=watch.first_token_ms, tokens_per_s=watch.tokens_per_s)


def _timed(row: Engine, rounds: Mapping[str, timer.Rounds], batch_size: int) -> Engine:
    if row.name not in rounds:
        return row
    timing, is_peer = Timing.of(rounds[row.name]), row.name != OURS and OURS in rounds
    speedup = Speedup.of(rounds[OURS], rounds[row.name]) if is_peer else None
    return replace(row, timing=timing, speedup=speedup, throughput_per_s=batch_size * 1e3 / timing.median_ms)


def _goldens(work: Workload) -> list[Array] | None:
    """Returns the artifact's stored outputs, if the timed inputs are its stored example."""
    artifact = work.model.artifact
    if work.model.signature.cut_points:  # No two engines agree on such a model's outputs.
        return None
    pairs = zip(artifact.example(), work.inputs, strict=True)
    return artifact.goldens() if all(a.shape == b.shape and a.tobytes() == b.tobytes() for a, b in pairs) else None


def _parameters(work: Workload) -> int | None:
    if work.original is None or isinstance(work.original, MlirProgram):
        return None
    exported = work.original.exported
    tensors = {id(tensor): tensor for tensor in exported.parameters()} or dict(exported.state_dict)
    return sum(tensor.numel() for tensor in tensors.values())
