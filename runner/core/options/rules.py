"""Handles settings that are each valid, but imply or contradict one another, or do not apply to the device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from runner.core.options import parsers
from runner.core.options.table import FLAGS, QUANTIZED, Options
from runner.core.targets import backends, cpu
from runner.errors import UsageError, warn

VULKAN_SWITCHES = ("vulkan_debug_utils", "vulkan_validation_layers")

# Each of these flags applies only to the back ends listed. IREE's Vulkan driver works only with its own allocator.
_BUILD_FLAGS = {"enable_tf32": ("cuda",)}
_BUILD_FLAGS |= dict.fromkeys(("use_winograd", "wg_level", "disable_avx512", "disable_avx_fma3"), ("cpu",))
_RUNTIME_FLAGS = {"numa_node_id": ("cpu",), "device_id": ("cuda", "vulkan"), "device_allocator": ("cpu", "cuda")}
_RUNTIME_FLAGS |= dict.fromkeys(VULKAN_SWITCHES, ("vulkan",))
_NOT_FOR_GENERATION = ["activation_ranges", "skip_padding", "tuning_level", "ablate"]
_NOT_FOR_GENERATION += ["dispatch_benchmarks", "enable_tensor_debug", "profile_config"]
_BACKEND_OF_DTYPE = {"int16": "cpu", "int8": "cpu", "int4": "cpu", "float8": "cuda"}


def settled(options: Options) -> Options:
    """Returns the options with the device that other flags imply, and without the flags that do not apply to it."""
    options = _with_device(options)
    _refuse_contradictions(options)
    backend = _BACKEND_OF_DTYPE.get(options.dtype or "", options.backend)
    if backend != options.backend and options.block_bits != 8:
        raise UsageError(
            f"There are no {options.dtype} kernels for {options.backend}.\nUse --dtype float16, or --device {backend}."
        )
    for name in ("activation_ranges", "quant_file"):
        if getattr(options, name) and options.dtype != "int8" and not (options.generates and options.dtype == "int4"):
            raise UsageError(f"--{name} applies only to int8.\nAdd --dtype int8, or leave it out.")
    if options.generates:
        _refuse_with_generation(options)
    elif options.max_length:
        raise UsageError("--max-length applies only to generation.\nAdd --task generate, or leave it out.")
    options = replace(options, **_unused(options, _BUILD_FLAGS))
    return _with_processor(options) if options.backend == "cpu" else options


def _refuse_with_generation(options: Options) -> None:
    given = [f"--{name}" for name in _NOT_FOR_GENERATION if getattr(options, name)]
    given += [f"--dtype {options.dtype}"] * (options.dtype in ("int16", "float8"))
    given += ["--enable_tf32 in int8"] * bool(options.enable_tf32 and options.block_bits and options.backend == "cuda")
    given += ["--compile_export_mode"] * (options.compile_export_mode != FLAGS["compile_export_mode"].default)
    if given:
        raise UsageError(f"{given[0]} does not apply to --task generate.\nLeave it out.")


def warn_of_runtime_flags(options: Options) -> None:
    """Warns of runtime flags that do not apply. It runs at load time, because a bundle brings its own device."""
    _unused(options, _RUNTIME_FLAGS)


def _unused(options: Options, backends_of: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Warns of each given flag that the back end does not take, and returns the defaults of those flags."""
    defaults = {name: FLAGS[name].default for name, where in backends_of.items() if options.backend not in where}
    unused = {name: default for name, default in defaults.items() if _asks_for_something(options, name)}
    for name in unused:
        warn(f"--{name} has no effect on {options.backend}: it applies only to {' and '.join(backends_of[name])}.")
    return unused


def _asks_for_something(options: Options, name: str) -> bool:
    """Returns whether a flag differs from its default. A list counts if the user gave it and it is not empty."""
    value = getattr(options, name)
    return bool(value and name in options.given if isinstance(value, tuple) else value != FLAGS[name].default)


def _with_device(options: Options) -> Options:
    claims = {}
    if "device" in options.given:
        claims[f"--device {options.device}"] = options.backend
    for name, backend in (("use_cuda", "cuda"), ("use_x86", "cpu"), ("use_arm", "cpu")):
        if getattr(options, name):
            claims[f"--{name}"] = backend
    if options.target:
        gpu = backends.gpu_target(options.target)
        claims[f"--target {options.target}"] = gpu.backend if gpu else "cpu"
    if len({*claims.values()}) > 1:
        one, other = list({backend: flag for flag, backend in claims.items()}.values())[:2]
        raise UsageError(f"{one} and {other} contradict each other.\nGive only one of them.")
    if claims and "device" not in options.given and (implied := claims.popitem()[1]) != options.backend:
        return replace(options, device=implied, given=options.given | {"device"})
    return options


def _with_processor(options: Options) -> Options:
    """Turns ppl.nn's flags for the architecture and instruction set, such as --use-arm, into a target."""
    limits: dict[str, Callable[[cpu.CpuTarget], bool]] = {
        "use_x86": lambda level: level.architecture == "x86_64",
        "use_arm": lambda level: level.architecture == "aarch64",
        "disable_avx512": lambda level: "avx512f" not in level.features,
        "disable_avx_fma3": lambda level: "avx" not in level.features,
    }
    if not (given := [name for name in limits if getattr(options, name)]):
        return options
    allowed = {name: level for name, level in cpu.LEVELS.items() if all(limits[flag](level) for flag in given)}
    if options.target and options.target not in allowed:
        raise UsageError(
            f"With --{' and --'.join(given)}, --target must be one of {', '.join(allowed)}.\nGive only --target."
        )
    if options.target or cpu.host_level() in allowed.values():
        return options
    # For a machine of another kind, AVX-512 is too much to assume.
    fitting = [name for name, level in allowed.items() if not level.why_not_here()]
    return replace(options, target=(fitting or [name for name in allowed if name != "x86-64-v4"])[0])


def _refuse_contradictions(options: Options) -> None:
    forces_winograd = options.use_winograd or options.wg_level > 1
    forces_channels_last = options.enable_conv_transform or forces_winograd
    is_quantized, is_sync = options.dtype in QUANTIZED, options.device == "cpu-sync"
    is_eager = options.compile_export_mode == "disabled"
    named_index = parsers.index_of(options.device)
    contradictions = {
        **options.contradictions,
        ("--use-x86", "--use-arm"): options.use_x86 and options.use_arm,
        ("--use_winograd", "--wg-level 0"): options.use_winograd and options.wg_level == 0,
        ("--disable_channels_last", "forcing channels-last or Winograd"): options.disable_channels_last
        and forces_channels_last,
        ("--dtype int8", "--disable_channels_last"): options.dtype == "int8" and options.disable_channels_last,
        ("--dtype int8", "forcing Winograd"): options.dtype == "int8" and forces_winograd,
        ("--disable_bf16", "--dtype bfloat16"): options.disable_bf16 and options.dtype == "bfloat16",
        ("--disable_quant", f"--dtype {options.dtype}"): options.disable_quant and is_quantized,
        ("--compile_export_mode disabled", f"--dtype {options.dtype}"): is_eager and is_quantized,
        ("--max-error", "--no-verify"): options.max_error and not options.verify,
        ("--max-error", "--compile_export_mode"): options.max_error and options.compile_export_mode != "export_aoti",
        ("--numa-node-id", "--device cpu-sync"): options.numa_node_id >= 0 and is_sync,
        ("--numa-node-id", "--mmap"): options.numa_node_id >= 0 and options.mmap,
        ("--quick-select", "--tuning-level 1"): options.quick_select and options.tuning_level,
        ("--disable_inductor_tuning_flags", "searching or a tuning file"): options.disable_inductor_tuning_flags
        and any((options.tuning_level, options.model_config_path, options.import_algo_file, options.export_algo_file)),
        ("--model", "--module"): options.model and options.module,
        ("--inputs", "--input-shape"): options.inputs and options.input_shape,
        ("--no-verify", "--rtol or --atol"): not options.verify and (options.rtol, options.atol) != (None, None),
        ("--device cpu-sync", "--threads above 1"): is_sync and (options.task_topology_max_group_count or 1) > 1,
        (f"--device {options.device}", "--device-id"): named_index not in (None, options.device_index),
    }
    for (one, other), is_given in contradictions.items():
        if is_given:
            raise UsageError(f"{one} and {other} contradict each other.\nGive only one of them.")
