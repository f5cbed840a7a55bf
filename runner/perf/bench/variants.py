"""The model built with recipes other than its own: stock IREE, and the steps of an ablation.

They are built aside and never stored, since each has a copy of the weights and nobody will ship it.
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

from runner.builder import isolated_run
from runner.builder.unit import RewrittenUnit
from runner.builder.unit_choice import unit_of
from runner.codegen import iree_compile
from runner.core import recipes
from runner.core.interface import tensorfile
from runner.core.interface.signature import Signature
from runner.core.recipes import Optimization, Recipe
from runner.errors import BuildError, CompileTimeoutError
from runner.perf.bench import timer, torch_gpu
from runner.perf.bench.engines import Meter, Opener, Ready, Workload, device_meter, placed
from runner.perf.bench.results import Timing
from runner.runtime.artifact import PROGRAM, WEIGHTS
from runner.runtime.session import Session
from runner.runtime.verify.compare import compare, default_rtol
from runner.runtime.verify.results import EXAMPLE

NONE = "none"

_HEAT = timer.TimingPlan(warmup=1, iterations=9, budget_s=10)


def stock_iree(work: Workload, meter: Meter) -> Ready:
    """At the flags that serve this model best. Its compile time is that of those flags alone."""
    assert work.original
    subject, builds = unit_of(work.original, replace(work.options, dtype=work.float_dtype)), list[_Build]()
    *tuned, plain = (
        replace(recipe, decomposed=work.model.recipe.decomposed) for recipe in recipes.stock(work.options.backend)
    )
    for recipe in tuned:
        try:
            builds.append(_compile(functools.partial(subject.plan, recipe), recipe, work))
        except CompileTimeoutError:
            break
        except BuildError:
            continue
    best = _fastest(builds, work) if builds else _compile(functools.partial(subject.plan, plain), plain, work)
    return best.open(work, meter)


def ablation(work: Workload) -> Iterator[tuple[str, Opener]]:
    """Leaves out each optimisation that changes nothing in this model."""
    assert work.original
    own, lowered = (unit_of(work.original, replace(work.options, dtype=dtype)) for dtype in (None, work.dtype))
    whole = replace(recipes.fallback_order(work.options)[0], decomposed=work.model.recipe.decomposed)
    order: tuple[Optimization, ...] = typing.get_args(Optimization)
    steps = [(name, own, replace(whole, without=(*whole.without, *order[n:]))) for n, name in enumerate((NONE, *order))]
    if lowered.dtype != own.dtype:
        steps.append((lowered.dtype, lowered, whole))
    seen = set()
    for name, subject, recipe in steps:
        plan = functools.cache(functools.partial(subject.plan, recipe))
        try:
            identity = plan().identity
        except BuildError:  # It fails again when it is opened, and is then a row that says so.
            identity = name
        if identity not in seen:
            seen.add(identity)
            yield name, functools.partial(_open_step, plan, recipe)


@dataclass(frozen=True)
class _Build:
    folder: Path
    signature: Signature
    seconds: float

    def open(self, work: Workload, meter: Meter) -> Ready:
        program, weights = self.folder / PROGRAM, self.folder / WEIGHTS
        settings, meter.compile_s = work.model._loaded.settings, self.seconds
        inputs, device_bytes = placed(work.inputs, settings), device_meter(settings)
        session = meter.load(lambda: Session(program, weights, self.signature, settings))
        call, outputs = (functools.partial(session.run, own) for own in (inputs, work.inputs))
        return Ready(
            torch_gpu.to_its_end(call, torch_gpu.device_of(settings)),
            outputs,
            weights.stat().st_size,
            device_bytes=device_bytes,
        )


def _open_step(plan_of: Callable[[], RewrittenUnit], recipe: Recipe, work: Workload, meter: Meter) -> Ready:
    build = _compile(plan_of, recipe, work)
    try:
        return build.open(work, meter)
    finally:
        shutil.rmtree(build.folder)


def _compile(plan_of: Callable[[], RewrittenUnit], recipe: Recipe, work: Workload) -> _Build:
    loaded, folder = work.model._loaded, Path(tempfile.mkdtemp(dir=work.folder))
    target = loaded.artifact.description.target
    flags = iree_compile.with_absolute_paths([*target.compiler_flags, *recipe.compiler_flags])
    program, weights, start = folder / PROGRAM, folder / WEIGHTS, time.perf_counter()
    plan = plan_of()
    compile_for = (
        iree_compile.compile_program if recipe.own_kernels else iree_compile.compile_module
    )  # A peer stays stock.
    compile_for(plan.mlir(target), flags, program, work.options.compile_timeout)
    tensorfile.write(weights, plan.weight_specs, plan.weights())
    seconds = time.perf_counter() - start
    isolated_run.run(program, weights, plan.signature, loaded.settings, [(EXAMPLE, work.inputs)], folder)
    return _Build(folder, plan.signature, seconds)


def _fastest(builds: Sequence[_Build], work: Workload) -> _Build:
    """One that agrees with our own build wins over any that does not."""
    readies = {str(number): build.open(work, Meter()) for number, build in enumerate(builds)}
    calls = {name: ready.call for name, ready in readies.items()}
    expected, rtol = work.model._loaded.run(work.inputs), default_rtol(work.dtype)
    rounds = timer.time_interleaved(calls, _HEAT)

    def standing(name: str) -> tuple[bool, float]:
        agrees = all(compare("", *pair, rtol).passed for pair in zip(readies[name].outputs(), expected, strict=True))
        return not agrees, Timing.of(rounds[name]).median_ms

    return builds[int(min(calls, key=standing))]
