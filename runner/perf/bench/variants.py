"""Builds a model with recipes other than its own, for the stock IREE peer and for the steps of an ablation.

These builds are never stored in the tank, since each has a copy of the weights and nobody will ship it.
"""

from __future__ import annotations

import functools
import shutil
import tempfile
import time
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from runner.builder.build_folder import BuildFolder
from runner.builder.unit import RewrittenUnit
from runner.builder.unit_choice import unit_of
from runner.core import recipes
from runner.core.interface.signature import Signature
from runner.core.recipes import Optimization
from runner.errors import BuildError, CompileTimeoutError
from runner.perf.bench import timer, torch_gpu
from runner.perf.bench.engines import Prepare, PreparedEngine, SetupMeter, Workload, device_meter, placed
from runner.perf.bench.results import Timing
from runner.runtime.artifact import PROGRAM, WEIGHTS
from runner.runtime.session import Session
from runner.runtime.verify.compare import compare, default_rtol
from runner.runtime.verify.results import EXAMPLE

NONE = "none"

_SHORT_TIMING = timer.TimingPlan(warmup=1, iterations=9, budget_s=10)


def stock_iree(work: Workload, meter: SetupMeter) -> PreparedEngine:
    """Prepares stock IREE with the flags that are fastest for this model. Only that build's compile time counts."""
    assert work.original
    unit, builds = unit_of(work.original, replace(work.options, dtype=work.float_dtype)), list[_TempBuild]()
    decomposed = work.model.recipe.decomposed
    *tuned, plain = (replace(recipe, decomposed=decomposed) for recipe in recipes.stock(work.options.backend))
    for recipe in tuned:
        try:
            builds.append(_compile(functools.partial(unit.rewrite, recipe), work))
        except CompileTimeoutError:
            break
        except BuildError:
            continue
    best = _fastest(builds, work) if builds else _compile(functools.partial(unit.rewrite, plain), work)
    return best.prepare(work, meter)


def ablation(work: Workload) -> Iterator[tuple[str, Prepare]]:
    """Yields a step for each optimisation that changes this model. Each step includes those before it."""
    assert work.original
    own, low_precision = (unit_of(work.original, replace(work.options, dtype=dtype)) for dtype in (None, work.dtype))
    fastest = recipes.fallback_order(work.options, work.model.description.target)[0]
    full = replace(fastest, decomposed=work.model.recipe.decomposed)
    order: tuple[Optimization, ...] = typing.get_args(Optimization)
    steps = [(name, own, replace(full, without=(*full.without, *order[n:]))) for n, name in enumerate((NONE, *order))]
    if low_precision.dtype != own.dtype:
        steps.append((low_precision.dtype, low_precision, full))
    seen = set()
    for name, unit, recipe in steps:
        rewrite = functools.cache(functools.partial(unit.rewrite, recipe))
        try:
            identity = rewrite().identity
        except BuildError:  # It fails again when it is prepared, and is then a row that says so.
            identity = name
        if identity not in seen:
            seen.add(identity)
            yield name, functools.partial(_prepare_step, rewrite)


@dataclass(frozen=True)
class _TempBuild:
    folder: Path
    signature: Signature
    seconds: float

    def prepare(self, work: Workload, meter: SetupMeter) -> PreparedEngine:
        program, weights = self.folder / PROGRAM, self.folder / WEIGHTS
        settings, meter.compile_s = work.model.settings, self.seconds
        inputs, device_bytes = placed(work.inputs, settings), device_meter(settings)
        session = meter.load(lambda: Session(program, weights, self.signature, settings))
        call, outputs = (functools.partial(session.run, own) for own in (inputs, work.inputs))
        timed = torch_gpu.synchronized(call, torch_gpu.device_of(settings))
        return PreparedEngine(timed, outputs, weights.stat().st_size, device_bytes=device_bytes)


def _prepare_step(rewrite: Callable[[], RewrittenUnit], work: Workload, meter: SetupMeter) -> PreparedEngine:
    build = _compile(rewrite, work)
    try:
        return build.prepare(work, meter)
    finally:
        shutil.rmtree(build.folder)


def _compile(rewrite: Callable[[], RewrittenUnit], work: Workload) -> _TempBuild:
    target, options = work.model.description.target, replace(work.options, additional_compile_args=())
    folder, start = BuildFolder(Path(tempfile.mkdtemp(dir=work.folder)), target, options), time.perf_counter()
    rewritten = rewrite()
    folder.compile(rewritten.lower(target), rewritten.recipe, is_stock=not rewritten.recipe.own_kernels)
    folder.pack(rewritten)
    seconds = time.perf_counter() - start
    folder.run(rewritten.signature, work.model.settings, [(EXAMPLE, work.inputs)])
    return _TempBuild(folder.path, rewritten.signature, seconds)


def _fastest(builds: Sequence[_TempBuild], work: Workload) -> _TempBuild:
    """Returns the fastest build, but prefers one that agrees with our own build to any that does not."""
    prepared = {str(number): build.prepare(work, SetupMeter()) for number, build in enumerate(builds)}
    calls = {name: ready.call for name, ready in prepared.items()}
    expected, rtol = work.model.run(work.inputs), default_rtol(work.dtype)
    rounds = timer.time_interleaved(calls, _SHORT_TIMING)

    def sort_key(name: str) -> tuple[bool, float]:
        agrees = all(compare("", *pair, rtol).passed for pair in zip(prepared[name].outputs(), expected, strict=True))
        return not agrees, Timing.of(rounds[name]).median_ms

    return builds[int(min(calls, key=sort_key))]
