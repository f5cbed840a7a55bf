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

from runner.builder.build_folder import BuildFolder
from runner.builder.unit import RewrittenUnit
from runner.builder.unit_choice import unit_of
from runner.core import recipes
from runner.core.interface.signature import Signature
from runner.core.recipes import Optimization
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
            builds.append(_compile(functools.partial(subject.rewrite, recipe), work))
        except CompileTimeoutError:
            break
        except BuildError:
            continue
    best = _fastest(builds, work) if builds else _compile(functools.partial(subject.rewrite, plain), work)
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
        plan = functools.cache(functools.partial(subject.rewrite, recipe))
        try:
            identity = plan().identity
        except BuildError:  # It fails again when it is opened, and is then a row that says so.
            identity = name
        if identity not in seen:
            seen.add(identity)
            yield name, functools.partial(_open_step, plan)


@dataclass(frozen=True)
class _Build:
    folder: Path
    signature: Signature
    seconds: float

    def open(self, work: Workload, meter: Meter) -> Ready:
        program, weights = self.folder / PROGRAM, self.folder / WEIGHTS
        settings, meter.compile_s = work.model.settings, self.seconds
        inputs, device_bytes = placed(work.inputs, settings), device_meter(settings)
        session = meter.load(lambda: Session(program, weights, self.signature, settings))
        call, outputs = (functools.partial(session.run, own) for own in (inputs, work.inputs))
        return Ready(
            torch_gpu.to_its_end(call, torch_gpu.device_of(settings)),
            outputs,
            weights.stat().st_size,
            device_bytes=device_bytes,
        )


def _open_step(plan_of: Callable[[], RewrittenUnit], work: Workload, meter: Meter) -> Ready:
    build = _compile(plan_of, work)
    try:
        return build.open(work, meter)
    finally:
        shutil.rmtree(build.folder)


def _compile(rewrite: Callable[[], RewrittenUnit], work: Workload) -> _Build:
    target, options = work.model.description.target, replace(work.options, additional_compile_args=())
    folder, start = BuildFolder(Path(tempfile.mkdtemp(dir=work.folder)), target, options), time.perf_counter()
    rewritten = rewrite()
    folder.compile(rewritten.lower(target), rewritten.recipe, is_stock=not rewritten.recipe.own_kernels)
    folder.pack(rewritten)
    seconds = time.perf_counter() - start
    folder.run(rewritten.signature, work.model.settings, [(EXAMPLE, work.inputs)])
    return _Build(folder.path, rewritten.signature, seconds)


def _fastest(builds: Sequence[_Build], work: Workload) -> _Build:
    """One that agrees with our own build wins over any that does not."""
    readies = {str(number): build.open(work, Meter()) for number, build in enumerate(builds)}
    calls = {name: ready.call for name, ready in readies.items()}
    expected, rtol = work.model.run(work.inputs), default_rtol(work.dtype)
    rounds = timer.time_interleaved(calls, _HEAT)

    def standing(name: str) -> tuple[bool, float]:
        agrees = all(compare("", *pair, rtol).passed for pair in zip(readies[name].outputs(), expected, strict=True))
        return not agrees, Timing.of(rounds[name]).median_ms

    return builds[int(min(calls, key=standing))]
