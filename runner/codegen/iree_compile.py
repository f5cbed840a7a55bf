"""`iree-compile`, in a child process with a time limit."""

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
    """A model's program. The compiler stops on the way for `steering`'s changes, and for a cuda program's commands."""
    start: list[str] = []

    def up_to(stage: str, *printing: str) -> str:
        compile_module(mlir, [*flags, *start, f"--compile-to={stage}", *printing], output, timeout_s)
        start[:] = [f"--compile-from={stage}"]
        return output.read_text("utf-8")

    if changes:
        mlir = tile_overrides.apply(up_to(tile_overrides.STAGE, "--mlir-print-local-scope"), changes)
    if cuda.DEVICE_FLAG in flags:
        from runner.codegen.cuda_commands import with_commands

        mlir = with_commands(up_to("hal"))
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


def target_for(options: Options) -> Target:
    if options.backend == "cpu":
        return resolve_target(options.target, options.additional_compile_args, for_int8=options.dtype == "int8")
    target = (
        backends.gpu_target(options.target or "") or backends.find_gpu(options.backend, options.device_index).target
    )
    if options.additional_compile_args and (problem := _problem(_on_nothing(target, options.additional_compile_args))):
        raise _rejected(problem)
    return target


def resolve_target(name: str | None, user_flags: Sequence[str], *, for_int8: bool = False) -> cpu.CpuTarget:
    """The processor to build for. Where a CPU name or the user's flags may change it, the compiler is asked."""
    target = cpu.LEVELS.get(name) if name else cpu.host_level(for_int8=for_int8)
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
        target = next((found for found in candidates if isinstance(found, cpu.CpuTarget)), None)
    if target is None:
        raise UsageError(
            f"There is no target {name!r}.\nUse {', '.join(cpu.LEVELS)}, an LLVM CPU name, sm_80, sm_90, "
            f"or for Vulkan {', '.join(vulkan.NAMES)}."
        )
    if user_flags:
        found = _probe(target, user_flags)
        if isinstance(found, str):
            raise _rejected(found)
        return found
    return target


def with_absolute_paths(flags: Sequence[str]) -> list[str]:
    """The compiler runs in a folder of its own, so the files that the user's flags name must be absolute."""
    result = []
    for flag in flags:
        name, _, value = flag.partition("=")
        is_path = value not in ("", "-") and (is_dump(name) or os.path.isfile(value))
        result.append(f"{name}={os.path.abspath(value)}" if is_path else flag)
    return result


def is_dump(flag_name: str) -> bool:
    """Whether the flag's value is a place that the compiler writes to."""
    return re.search(r"dump.*-(to|file|filename)$|-tree-dir$|-output-(path|file)$", flag_name) is not None


def _rejected(problem: str) -> UsageError:
    return UsageError(
        f"The compiler rejects --additional_compile_args: {problem}\nCheck them against iree-compile --help."
    )


def _on_nothing(target: Target, user_flags: Sequence[str]) -> process.ProcessResult:
    with tempfile.TemporaryDirectory() as folder:
        flags = [*target.compiler_flags, *with_absolute_paths(user_flags), "--compile-to=preprocessing"]
        return _run("module {}", flags, Path(folder), _PROBE_TIMEOUT_S)


def _probe(target: cpu.CpuTarget, user_flags: Sequence[str]) -> cpu.CpuTarget | str:
    """Compiles nothing, and reads off the target that the flags come to. Gives the problem if there is one."""
    outcome = _on_nothing(target, user_flags)
    found = re.search(r'"embedded-elf-(\w+)", \{cpu = "([^"]*)", cpu_features = "([^"]*)"', outcome.stdout)
    if (problem := _problem(outcome)) or not found or "not a recognized processor" in outcome.stderr:
        return problem or "they do not select a CPU that tankrun can load code for"
    features = tuple(feature[1:] for feature in found[3].split(",") if feature.startswith("+"))
    return cpu.CpuTarget({"arm_64": "aarch64"}.get(found[1], found[1]), found[2], features)


def _run(mlir: str, flags: Sequence[str], folder: Path, timeout_s: float) -> process.ProcessResult:
    # The link command reaches a shell unquoted, so no path in it may have a space: all are made relative.
    # The text goes in on standard input, because an input's path would be embedded in the result.
    linker = folder / "iree-lld"
    if not linker.is_symlink():
        linker.symlink_to(toolchain.compiler_tool("iree-lld"))
    command = [
        str(toolchain.compiler_tool("iree-compile")),
        "-",
        "--iree-llvmcpu-embedded-linker-path=./iree-lld",
        *flags,
    ]
    return process.run(command, mlir.encode(), timeout_s, folder, {"TMPDIR": "."})


def _problem(outcome: process.ProcessResult) -> str | None:
    """An unknown pass in a preprocessing pipeline is reported, and then the compiler exits with 0."""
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
