"""The model built with recipes other than its own: stock IREE, and the steps of an ablation.

They are built aside and never stored, since each has a copy of the weights and nobody will ship it.
"""

from __future__ import annotations

import functools
import tempfile
import typing
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from runner import recipes
from runner.build import compiler, trial
from runner.build.subject import Plan, subject_of
from runner.errors import BuildError, CompileTimeoutError
from runner.interface import tensorfile
from runner.interface.arrays import aligned
from runner.measure.engines import Meter, Opener, Ready, Workload
from runner.recipes import Optimization, Recipe
from runner.runtime.artifact import PROGRAM, WEIGHTS
from runner.runtime.session import Session
from runner.verify.records import EXAMPLE

NONE = "none"


def stock_iree(work: Workload, meter: Meter) -> Ready:
    assert work.original
    subject = subject_of(work.original, work.options)
    *tuned, plain = (replace(recipe, decomposed=work.model.recipe.decomposed) for recipe in recipes.stock())
    for recipe in tuned:
        try:
            return _build(functools.partial(subject.plan, recipe), recipe, work, meter)
        except CompileTimeoutError:
            raise
        except BuildError:
            continue
    return _build(functools.partial(subject.plan, plain), plain, work, meter)


def ablation(work: Workload) -> Iterator[tuple[str, Opener]]:
    """Leaves out each optimisation that changes nothing in this model."""
    assert work.original
    own, lowered = (subject_of(work.original, replace(work.options, dtype=dtype)) for dtype in (None, work.dtype))
    whole = replace(recipes.ladder(work.options)[0], decomposed=work.model.recipe.decomposed)
    order: tuple[Optimization, ...] = typing.get_args(Optimization)
    steps = [(name, own, replace(whole, without=order[n:])) for n, name in enumerate((NONE, *order))]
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
            yield name, functools.partial(_build, plan, recipe)


def _build(plan_of: typing.Callable[[], Plan], recipe: Recipe, work: Workload, meter: Meter) -> Ready:
    loaded, options = work.model._loaded, work.options
    target = loaded.artifact.description.target
    flags = compiler.with_absolute_paths([*target.compiler_flags, *recipe.compiler_flags])
    inputs = [aligned(array.copy()) for array in work.inputs]
    with tempfile.TemporaryDirectory(dir=work.folder) as name:
        program, weights = Path(name, PROGRAM), Path(name, WEIGHTS)
        with meter.compiling():
            plan = plan_of()
            compiler.compile_module(plan.mlir(target.vector_unit), flags, program, options.compile_timeout)
            tensorfile.write(weights, plan.weight_specs, plan.weights())
        trial.run(program, weights, plan.signature, loaded.settings, [(EXAMPLE, inputs)], Path(name))
        with meter.loading():
            call = functools.partial(Session(program, weights, plan.signature, loaded.settings).run, inputs)
        return Ready(call, call, weights.stat().st_size)
