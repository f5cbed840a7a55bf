"""Times a compiled model beside its peers."""

from __future__ import annotations

import contextlib
import datetime
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from runner.core import spans
from runner.core.interface.arrays import Array
from runner.core.interface.signature import TensorSpec
from runner.errors import NoiseWarning, RunnerError, UsageError, summarize, warn
from runner.frontend.batches import batch_size_of
from runner.frontend.mlir_program import MlirProgram
from runner.perf.bench import engines, machine, peers, timer
from runner.perf.bench.engines import Meter, Opener, Ready, Workload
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
class _Entrant:
    row: Engine
    ready: Ready | None = None


def run(request: BenchmarkRequest, work: Workload) -> Benchmark:
    model, original, options = work.model, work.original, work.options
    run_original = original.reference if isinstance(original, MlirProgram) else original and original.run_original
    expected = run_original(work.inputs) if run_original else _goldens(work)
    bounds = [check.rtol for check in request.verification.usual_checks if check.rtol is not None]
    standard = _Standard(expected, max(bounds, default=options.rtol or default_rtol(work.dtype)))

    entrants: dict[str, _Entrant] = {}
    if options.compile_export_mode == "compile":
        entrants[OURS] = _enter(OURS, peers.our_backend, work, standard)
    elif request.with_ours and options.compile_export_mode != "disabled":
        ours = _enter(OURS, engines.ours, work, standard)
        row = replace(ours.row, compile_s=request.build_s, correct=request.verification.verified)
        entrants[OURS] = replace(ours, row=row)
    entrants |= _enter_all(peers.for_workload(request.against, work), work, standard)
    steps = _enter_all(_ablation(work), work, standard) if options.ablate else {}
    everyone = entrants | steps
    if not (readies := {name: entrant.ready for name, entrant in everyone.items() if entrant.ready}):
        raise RunnerError(f"No engine could run {request.name}.")

    with spans.step(f"Timing {', '.join(readies)}"), contextlib.ExitStack() as modes:
        for ready in readies.values():
            modes.enter_context(ready.mode())
        load, calls = machine.LoadMeter(), {name: ready.call for name, ready in readies.items()}
        rounds = timer.time_interleaved(calls, replace(timer.TimingPlan.of(options, _BUDGET_S), is_spread=True))
        other_load = load.other_load()
    noises = (machine.Noise.of(Timing.of(own).round_medians_ms, other_load) for own in rounds.values())
    noise = max(noises, key=lambda own: own.spread)
    if noise.warning:
        warn(f"{noise.warning}\nTrust the speed-ups more than the times, or run it on an idle machine.", NoiseWarning)

    batch_size, description = batch_size_of(work.inputs), model.description
    rows = {name: _timed(entrant.row, rounds, batch_size) for name, entrant in everyone.items()}
    before = {later: earlier for earlier, later in itertools.pairwise(name for name in steps if name in rounds)}
    gains = {name: Speedup.of(rounds[name], rounds[earlier]) for name, earlier in before.items()}
    pairs = zip(model.signature.inputs, work.inputs, strict=True)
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
        engines=tuple(rows[name] for name in entrants),
        device=options.device,
        inputs=tuple(str(TensorSpec.of(spec.name, array)) for spec, array in pairs),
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
class _Standard:
    expected: Sequence[Array] | None
    rtol: float

    def judge(self, outputs: Sequence[Array]) -> tuple[float | None, bool | None]:
        """The relative error, and whether it is small enough. A wrong shape or a stray NaN has no such error."""
        if self.expected is None:
            return None, None
        if len(outputs) != len(self.expected):
            return None, False
        pairs = zip(outputs, self.expected, strict=True)
        checks = [compare("", actual.astype(golden.dtype), golden) for actual, golden in pairs]
        correct = all(c.passed or (c.relative_error is not None and c.relative_error <= self.rtol) for c in checks)
        return Verification.of(checks, "").relative_error, correct


def _enter(name: str, open_engine: Opener, work: Workload, standard: _Standard) -> _Entrant:
    meter = Meter()
    with spans.step(f"Preparing {name}"):
        ready = open_engine(work, meter)
        with ready.mode():
            peak_mb = meter.peak_memory_mb(ready)
            device_mb = ready.device_bytes() / 1e6 if ready.device_bytes else None
            error, correct = standard.judge(ready.outputs())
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
    return _Entrant(row, ready)


def _enter_all(openers: Mapping[str, Opener], work: Workload, standard: _Standard) -> dict[str, _Entrant]:
    entrants = {}
    for name, open_engine in openers.items():
        try:
            entrants[name] = _enter(name, open_engine, work, standard)
        except Exception as error:  # noqa: BLE001  A peer may fail in any way.
            failure = " ".join(str(error).split("\n")) if isinstance(error, RunnerError) else summarize(error)
            entrants[name] = _Entrant(Engine(name, failure=failure))
    return entrants


def _ablation(work: Workload) -> dict[str, Opener]:
    from runner.perf.bench import variants

    if work.original is None or isinstance(work.original, MlirProgram):
        raise UsageError("--ablate builds the model's graph anew, and a bundle or MLIR has none.\nName the original.")
    return dict(variants.ablation(work))


def _timed(row: Engine, rounds: Mapping[str, timer.Rounds], batch_size: int) -> Engine:
    if row.name not in rounds:
        return row
    timing, is_peer = Timing.of(rounds[row.name]), row.name != OURS and OURS in rounds
    speedup = Speedup.of(rounds[OURS], rounds[row.name]) if is_peer else None
    return replace(row, timing=timing, speedup=speedup, throughput_per_s=batch_size * 1e3 / timing.median_ms)


def _goldens(work: Workload) -> list[Array] | None:
    artifact = work.model.artifact
    pairs = zip(artifact.example(), work.inputs, strict=True)
    return artifact.goldens() if all(a.shape == b.shape and a.tobytes() == b.tobytes() for a, b in pairs) else None


def _parameters(work: Workload) -> int | None:
    if work.original is None or isinstance(work.original, MlirProgram):
        return None
    exported = work.original.exported
    tensors = {id(tensor): tensor for tensor in exported.parameters()} or dict(exported.state_dict)
    return sum(tensor.numel() for tensor in tensors.values())
