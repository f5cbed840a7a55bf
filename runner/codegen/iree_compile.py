"""Runs `iree-compile` in a child process with a time limit, and resolves the target to compile for."""

from __future__ import annotations

import errno
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from runner.codegen import spirv, tile_overrides
from runner.core import process, toolchain
from runner.core.options.table import Options
from runner.core.targets import backends, cpu, cuda, vulkan
from runner.core.targets.target import Target
from runner.errors import BuildError, CompileTimeoutError, UsageError

_PROBE_TIMEOUT_S = 60


def compile_program(
    mlir: str, flags: Sequence[str], output: Path, timeout_s: float, changes: Sequence[tuple[str, str]] = ()
) -> None:
    """Compiles a model, stopping midway to apply the tile overrides in `changes` and to edit its host code."""
    start: list[str] = []

    def up_to(stage: str, *own_flags: str) -> str:
        compile_module(mlir, [*flags, *start, f"--compile-to={stage}", *own_flags], output, timeout_s)
        start[:] = [f"--compile-from={stage}"]
        return output.read_text("utf-8")

    if changes:
        mlir = tile_overrides.apply(up_to(tile_overrides.STAGE, "--mlir-print-local-scope"), changes)
    if cuda.DEVICE_FLAG in flags:
        from runner.codegen.cuda_commands import with_commands

        mlir = with_commands(up_to("hal"))
    elif cpu.DEVICE_FLAG in flags:
        from runner.codegen import scratch

        # Checking the IR after every pass takes a third of the time. It is checked once, when the last stage reads it.
        mlir = scratch.kept(up_to("hal", "--verify=false"))
    compile_module(mlir, [*flags, *start], output, timeout_s)


def compile_module(mlir: str, flags: Sequence[str], output: Path, timeout_s: float) -> None:
    try:
        outcome = _run(mlir, [*flags, "-o", output.name], output.parent, timeout_s)
    except subprocess.TimeoutExpired:
        raise CompileTimeoutError(f"the compiler was ended after its time limit of {timeout_s:g} s") from None
    if outcome.crash == "SIGXFSZ" or os.strerror(errno.ENOSPC) in outcome.stderr:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if problem := _problem(outcome):
        raise BuildError(problem)
    spirv.correct_versions(output)


def target_for(options: Options, gemm_dtype: str | None = None) -> Target:
    if options.backend == "cpu":
        return resolve_target(options.target, options.additional_compile_args, gemm_dtype)
    named = backends.gpu_target(options.target or "")
    target = named or backends.find_gpu(options.backend, options.device_index).target
    user_flags = options.additional_compile_args
    if user_flags and (problem := _problem(_compile_empty(target, user_flags))):
        raise _rejected(problem)
    return target


def resolve_target(name: str | None, user_flags: Sequence[str], gemm_dtype: str | None = None) -> cpu.CpuTarget:
    """Returns the CPU to build for. The compiler is asked about an LLVM CPU name, and about the user's flags."""
    target = cpu.LEVELS.get(name) if name else cpu.host_level(gemm_dtype)
    if name is None and target is None:
        raise UsageError(
            f"tankrun has no kernels for this machine's {cpu.HOST_ARCHITECTURE}.\nUse --target to build for another."
        )
    if name == "host":
        raise UsageError(
            "--target host would mean something else on every machine.\nLeave it out, or name the processor."
        )
    if target is None:
        candidates = (_probe(cpu.CpuTarget(architecture, name or ""), ()) for architecture in ("x86_64", "aarch64"))
        target = next((probed for probed in candidates if isinstance(probed, cpu.CpuTarget)), None)
    if target is None:
        raise UsageError(
            f"There is no target {name!r}.\nUse {', '.join(cpu.LEVELS)}, an LLVM CPU name, sm_80, sm_90, "
            f"or for Vulkan {', '.join(vulkan.NAMES)}."
        )
    if user_flags:
        probed = _probe(target, user_flags)
        if isinstance(probed, str):
            raise _rejected(probed)
        return probed
    return target


def with_absolute_paths(flags: Sequence[str]) -> list[str]:
    """Makes the paths in the user's flags absolute, because the compiler runs in a folder of its own."""
    result = []
    for flag in flags:
        name, _, value = flag.partition("=")
        is_path = value not in ("", "-") and (is_dump(name) or os.path.isfile(value))
        result.append(f"{name}={os.path.abspath(value)}" if is_path else flag)
    return result


def is_dump(flag_name: str) -> bool:
    """Returns whether the flag's value is a path that the compiler writes to."""
    return re.search(r"dump.*-(to|file|filename)$|-tree-dir$|-output-(path|file)$", flag_name) is not None


def _rejected(problem: str) -> UsageError:
    return UsageError(
        f"The compiler rejects --additional_compile_args: {problem}\nCheck them against iree-compile --help."
    )


def _compile_empty(target: Target, user_flags: Sequence[str]) -> process.ProcessResult:
    with tempfile.TemporaryDirectory() as folder:
        flags = [*target.compiler_flags, *with_absolute_paths(user_flags), "--compile-to=preprocessing"]
        return _run("module {}", flags, Path(folder), _PROBE_TIMEOUT_S)


def _probe(target: cpu.CpuTarget, user_flags: Sequence[str]) -> cpu.CpuTarget | str:
    """Compiles an empty module, and returns the target that the flags select, or else a description of the problem."""
    outcome = _compile_empty(target, user_flags)
    match = re.search(r'"embedded-elf-(\w+)", \{cpu = "([^"]*)", cpu_features = "([^"]*)"', outcome.stdout)
    if (problem := _problem(outcome)) or not match or "not a recognized processor" in outcome.stderr:
        return problem or "they do not select a CPU that tankrun can load code for"
    features = tuple(feature[1:] for feature in match[3].split(",") if feature.startswith("+"))
    return cpu.CpuTarget({"arm_64": "aarch64"}.get(match[1], match[1]), match[2], features)


def _run(mlir: str, flags: Sequence[str], folder: Path, timeout_s: float) -> process.ProcessResult:
    # The link command reaches a shell unquoted, so no path in it may have a space: all are made relative.
    # The text goes in on standard input, because an input's path would be embedded in the result.
    linker = folder / "iree-lld"
    if not linker.is_symlink():
        linker.symlink_to(toolchain.compiler_tool("iree-lld"))
    compiler = str(toolchain.compiler_tool("iree-compile"))
    command = [compiler, "-", "--iree-llvmcpu-embedded-linker-path=./iree-lld", *flags]
    return process.run(command, mlir.encode(), timeout_s, folder, {"TMPDIR": "."})


def _problem(outcome: process.ProcessResult) -> str | None:
    """Returns the compiler's first error, if any. Its status is not enough: it exits with 0 on an unknown pass."""
    lines = outcome.stderr.strip().splitlines()
    errors = [line for line in lines if re.search(r"(^|: )error: |does not refer to a registered pass", line)]
    if outcome.status == 0 and not errors:
        return None
    if outcome.crash and not errors:
        return f"the compiler crashed with {outcome.crash}"
    first = next(iter(errors or lines), f"the compiler exited with status {outcome.status}")
    # The rest of such a line is the op's whole text, which a reproducer shows better.
    if illegal := re.search(r"failed to legalize operation '(?:torch\.operator'.*name = \")?([\w.]+)", first):
        return f"failed to legalize operation '{illegal[1]}'"
    return re.sub(r"^(<stdin>:\d+:\d+: |<unknown>:0: |iree-compile: )?(error: )?|\s+Try: '.*", "", first)[:400]
