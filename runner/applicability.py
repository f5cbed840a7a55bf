"""Settings that are each valid, but imply or contradict one another, or cannot apply."""

from __future__ import annotations

from dataclasses import replace

from runner import values
from runner.errors import UsageError, warn
from runner.options import FLAGS, Options
from runner.targets import backends

_ONLY_ON = {"enable_tf32": "cuda", "use_winograd": "cpu"}


def settled(options: Options) -> Options:
    """With the device that the other flags imply, and without those that cannot apply to it."""
    options = _with_device(options)
    _refuse_contradictions(options)
    if options.dtype == "int8":
        raise UsageError("This version of tankrun has no int8 kernels.\nUse --dtype float32, float16 or bfloat16.")
    if options.model_config_path:
        warn("--model_config_path has no effect: this version has no tuner, and builds with its default schedules.")
    for name, where in _ONLY_ON.items():
        if options.backend != where and getattr(options, name):
            warn(f"--{name} has no effect: it applies only to {where}.")
            options = replace(options, **{name: FLAGS[name].default})
    return options


def _with_device(options: Options) -> Options:
    claims = {}
    if "device" in options.given:
        claims[f"--device {options.device}"] = options.backend
    if options.use_cuda:
        claims["--use-cuda"] = "cuda"
    if options.target:
        gpu = backends.gpu_target(options.target)
        claims[f"--target {options.target}"] = gpu.backend if gpu else "cpu"
    if len({*claims.values()}) > 1:
        one, other = list({backend: flag for flag, backend in claims.items()}.values())[:2]
        raise UsageError(f"{one} and {other} contradict each other.\nGive only one of them.")
    if claims and "device" not in options.given and (implied := claims.popitem()[1]) != options.backend:
        return replace(options, device=implied, given=options.given | {"device"})
    return options


def _refuse_contradictions(options: Options) -> None:
    contradictions = {
        **options.contradictions,
        ("--model", "--module"): options.model and options.module,
        ("--inputs", "--input-shape"): options.inputs and options.input_shape,
        ("--no-verify", "--rtol or --atol"): not options.verify and (options.rtol, options.atol) != (None, None),
        ("--device cpu-sync", "--threads above 1"): (
            options.device == "cpu-sync" and (options.task_topology_max_group_count or 1) > 1
        ),
        (f"--device {options.device}", "--device-id"): values.index_of(options.device)
        not in (None, options.device_index),
    }
    for (one, other), is_given in contradictions.items():
        if is_given:
            raise UsageError(f"{one} and {other} contradict each other.\nGive only one of them.")
