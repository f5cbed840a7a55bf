"""Settings that are each valid, but contradict one another or cannot apply."""

from __future__ import annotations

import re

from runner.errors import UsageError, warn
from runner.options import Options

_IGNORED = {
    "enable_tf32": "it applies only to cuda",
    "vulkan_debug_utils": "it applies only to vulkan",
    "vulkan_validation_layers": "it applies only to vulkan",
    "model_config_path": "this version has no tuner, and builds with its default schedules",
}


def check(options: Options) -> None:
    _refuse_contradictions(options)
    _refuse_unsupported(options)
    for name, reason in _IGNORED.items():
        if getattr(options, name):
            warn(f"--{name} has no effect: {reason}.")


def why_no_device(device: str) -> str | None:
    is_cpu = device.startswith("cpu")
    return None if is_cpu else f"This version of tankrun compiles for the CPU only, not for {device}."


def _refuse_contradictions(options: Options) -> None:
    contradictions = {
        **options.contradictions,
        ("--model", "--module"): options.model and options.module,
        ("--inputs", "--input-shape"): options.inputs and options.input_shape,
        ("--no-verify", "--rtol or --atol"): not options.verify and (options.rtol, options.atol) != (None, None),
        ("--device cpu-sync", "--threads above 1"): (
            options.device == "cpu-sync" and (options.task_topology_max_group_count or 1) > 1
        ),
    }
    for (one, other), is_given in contradictions.items():
        if is_given:
            raise UsageError(f"{one} and {other} contradict each other.\nGive only one of them.")


def _refuse_unsupported(options: Options) -> None:
    if reason := why_no_device(options.device):
        raise UsageError(f"{reason}\nUse --device cpu.")
    if re.match(r"sm_\d+", options.target or ""):
        raise UsageError(f"--target {options.target} is a GPU, and this version compiles for the CPU only.")
    if options.dtype == "int8":
        raise UsageError("This version of tankrun has no int8 kernels.\nUse --dtype float32, float16 or bfloat16.")
