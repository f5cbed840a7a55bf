"""The public functions."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.build import upgrade
from runner.build.job import Job
from runner.build.named import job_for
from runner.diagnosis import bundles
from runner.errors import UsageError, warn
from runner.interface import userfiles
from runner.interface.arrays import Array, to_numpy
from runner.options import FLAGS, Options
from runner.parser import options_from_keywords
from runner.runtime.artifact import Artifact
from runner.runtime.loaded import Loaded
from runner.runtime.model import CompiledModel
from runner.sources import naming
from runner.sources.source import Arguments
from runner.verify.records import Diagnosis
from tank import bundle

if TYPE_CHECKING:
    from runner.measure.records import Benchmark


def compile(
    model: Any = None,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **options: Any,
) -> CompiledModel:
    """Compiles a model for an example call, proves it against the original, and keeps it in the tank.

    `model` is an nn.Module, a function, an ExportedProgram, a catalogue's name, a hub id, or the path of a
    model's file or folder or of a bundle. Without `args` and `kwargs`, the inputs are inferred or taken from
    the options, which are the command line's flags with underscores. `dynamic_shapes` is torch.export's, where
    a name may stand for a Dim.
    """
    return obtain(model, _arguments(args, kwargs, dynamic_shapes), options_from_keywords(options)).model


def load(path: str | os.PathLike[str], **options: Any) -> CompiledModel:
    """Opens a bundle after checking its hashes. Imports neither torch nor the compiler."""
    settings = options_from_keywords(options)
    model = _open(Path(path), settings)
    if settings.enable_tensor_debug:
        _dump_tensors(model._loaded.artifact, None, model._loaded.artifact.example(), settings)
    return model


def benchmark(
    model: Any = None,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    against: Sequence[str] = ("eager",),
    dynamic_shapes: Any = None,
    **options: Any,
) -> Benchmark:
    """Compiles a model as `compile` does, and times it beside the peers: `eager` and `onnxruntime`."""
    return measure(model, _arguments(args, kwargs, dynamic_shapes), against, options_from_keywords(options))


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
    return diagnose(model, _arguments(args, kwargs, dynamic_shapes), options_from_keywords(options))


@dataclass(frozen=True)
class Found:
    """A compiled model, with the request that it answers."""

    name: str
    model: CompiledModel
    job: Job | None
    """Holds the original, unless the model came already compiled."""
    arguments: Arguments
    options: Options

    def own_inputs(self) -> list[Array] | None:
        """The caller's inputs for a model that was already compiled with others. A job's are its example."""
        signature = self.model.signature
        if self.job:
            return None
        if not self.arguments.is_empty:
            return list(map(to_numpy, signature.tensors(self.arguments.args, self.arguments.kwargs)))
        return userfiles.read_for(signature, Path(self.options.inputs)) if self.options.inputs else None


def obtain(model: Any, arguments: Arguments, options: Options) -> Found:
    found = _find(model, arguments, options)
    if options.dispatch_benchmarks:
        from runner.measure import dispatches

        dispatches.dump(found.model._loaded, options)
    if options.enable_tensor_debug:
        artifact, program = found.model._loaded.artifact, found.job and found.job.program
        _dump_tensors(artifact, program, found.own_inputs() or artifact.example(), options)
    return found


def _dump_tensors(artifact: Artifact, program: Any, inputs: Sequence[Array], options: Options) -> None:
    from runner.diagnosis import tensors

    tensors.dump_artifact(artifact, program, inputs, options)


def _find(model: Any, arguments: Arguments, options: Options) -> Found:
    if isinstance(model, CompiledModel):
        return Found("compiled model", model, None, arguments, options)
    if naming.is_bundle(model):
        for name in sorted(options.given):
            if FLAGS[name].keyed or name in ("input_shape", "random_weights", "class_name", "pretrained"):
                warn(f"--{name} has no effect on a bundle, which is already built.")
        return Found(os.fspath(model), _open(Path(model), options), None, arguments, options)
    job = job_for(model, arguments, options)
    return Found(job.name, job.compile(), job, arguments, options)


def measure(model: Any, arguments: Arguments, against: Sequence[str], options: Options) -> Benchmark:
    from runner.measure import bench, peers

    names = peers.chosen(against, options)
    found = obtain(model, arguments, options)
    inputs = found.own_inputs() or found.model._loaded.artifact.example()
    return bench.run(found.name, found.model, found.job.original if found.job else None, inputs, names, options)


def diagnose(model: Any, arguments: Arguments, options: Options) -> Diagnosis:
    if not options.verify:
        raise UsageError("A check is a verification.\nLeave out --no-verify.")
    if not isinstance(model, CompiledModel) and not naming.is_bundle(model):
        from runner.diagnosis import inquiry

        return inquiry.check(job_for(model, arguments, options).original, options)
    if options.inputs or not arguments.is_empty:
        raise UsageError("A compiled model knows the answer only for its own example.\nCheck the original instead.")
    artifact = model._loaded.artifact if isinstance(model, CompiledModel) else _read(Path(model), options)
    if options.enable_tensor_debug:
        _dump_tensors(artifact, None, artifact.example(), options)
    return bundles.check(artifact, options)


def _read(path: Path, options: Options) -> Artifact:
    return upgrade.for_installed_iree(Artifact.of(bundle.read(path.expanduser())), options)


def _open(path: Path, options: Options) -> CompiledModel:
    return CompiledModel(Loaded(_read(path, options), options), "hit")


def _arguments(args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any) -> Arguments:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise UsageError(
            f"kwargs must be a dict, not {type(kwargs).__name__}.\nPass several arguments as one tuple: (x, y)."
        )
    if isinstance(args, Mapping):
        raise UsageError(
            "args must be a tuple, not a dict.\nPass keywords as kwargs, or one dict argument as (the_dict,)."
        )
    positional = tuple(args) if isinstance(args, tuple | list) else () if args is None else (args,)
    return Arguments(positional, dict(kwargs or {}), dynamic_shapes=dynamic_shapes)
