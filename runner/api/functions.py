"""The public functions."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.api import tasks
from runner.errors import warn
from runner.frontend import resolve
from runner.frontend.arguments import Arguments
from runner.parser import options_from_keywords
from runner.perf.bench import trace
from runner.runtime.model import CompiledModel
from runner.runtime.verify.results import Diagnosis

if TYPE_CHECKING:
    from runner.perf.bench.results import Benchmark
    from runner.perf.dispatches.results import Profile


def compile(
    model: Any = None,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **options: Any,
) -> CompiledModel | Any:
    """Compiles a model for an example call, proves it against the original, and keeps it in the tank.

    `model` is an nn.Module, a function, an ExportedProgram, a catalogue's name, a hub id, or the path of a
    model's file or folder or of a bundle. Without `args` and `kwargs`, the inputs are inferred or taken from
    the options, which are the command line's flags with underscores. `dynamic_shapes` is torch.export's, where
    a name may stand for a Dim.

    A diffusers pipeline gives a pipeline of its own class, which compiles each component as it is first called.
    An example call has that done at once.
    """
    settings, arguments = options_from_keywords(options), Arguments.of(args, kwargs, dynamic_shapes)
    with trace.recording(settings.trace_file, until_exit=True):
        if not resolve.is_pipeline(model):
            return tasks.obtain(model, arguments, settings).model
        from runner.api.diffusion import stages

        return stages.compiled_for(model, arguments, settings)


def load(path: str | os.PathLike[str], **options: Any) -> CompiledModel:
    """Opens a bundle after checking its hashes. Imports neither torch nor the compiler."""
    settings = options_from_keywords(options)
    with trace.recording(settings.trace_file, until_exit=True):
        return tasks.obtain(tasks.open_bundle(Path(path), settings), Arguments(), settings).model


def benchmark(
    model: Any = None,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    against: Sequence[str] = ("eager",),
    dynamic_shapes: Any = None,
    **options: Any,
) -> Benchmark:
    """Compiles a model as `compile` does, and times it beside its peers.

    Those are `eager`, `inductor`, `onnxruntime`, `openvino`, and `iree`, which is IREE without our kernels.
    """
    settings, arguments = options_from_keywords(options), Arguments.of(args, kwargs, dynamic_shapes)
    with trace.recording(settings.trace_file):
        section = tasks.measure(model, arguments, against, settings)
        tasks.write_report([section], settings)
    assert section.benchmark
    return section.benchmark


def profile(
    model: Any = None,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Profile:
    """Compiles a model as `compile` does, and ranks its dispatches by their time in a call with these inputs."""
    settings, arguments = options_from_keywords(options), Arguments.of(args, kwargs, dynamic_shapes)
    with trace.recording(settings.trace_file):
        section = tasks.profile(model, arguments, settings)
        tasks.write_report([section], settings)
    assert section.profile
    return section.profile


def tune(
    model: Any = None,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: float = 300,
    dynamic_shapes: Any = None,
    **options: Any,
) -> CompiledModel:
    """Compiles a model as `compile` does, with the fastest schedules that a search of `budget` seconds finds.

    They are kept in the tank, and later builds use them for any model that has the same ops.
    """
    settings, arguments = options_from_keywords(options), Arguments.of(args, kwargs, dynamic_shapes)
    with trace.recording(settings.trace_file):
        tuned, result = tasks.tune(model, arguments, settings, tasks.budget_of(budget))
    if result.why_no_trial:
        warn(result.why_no_trial)
    return tuned


def check(
    model: Any = None,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Diagnosis:
    """Compiles a model afresh with the fastest recipe, and compares each output with the original's.

    A failure is a result and not an exception: its `fault` has the first op to go wrong, and a reproducer.
    """
    settings = options_from_keywords(options)
    with trace.recording(settings.trace_file):
        return tasks.diagnose(model, Arguments.of(args, kwargs, dynamic_shapes), settings)
