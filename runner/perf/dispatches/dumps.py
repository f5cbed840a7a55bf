"""Implements --dispatch_benchmarks, which dumps each dispatch on its own and times it with IREE's stock tools."""

from __future__ import annotations

import json
import re
import shlex
import statistics
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from runner.codegen import iree_compile
from runner.core import process, spans, toolchain
from runner.core.interface.arrays import Array
from runner.core.options.table import Options
from runner.errors import BuildError, UsageError, warn
from runner.perf.dispatches import inventory, replay
from runner.runtime import cores
from runner.runtime.devices import DeviceSettings
from runner.runtime.loaded import LoadedModel
from tank.errors import writing_to
from tank.files import write_atomically

RANKING = "ordered-dispatches.txt"
SKIPPED = "skipped-dispatches.txt"
_INDEX = ".tankrun-files"
_OWN_FILE = rf"dispatch_\w+/dispatch_\w+\.\w+|{RANKING}|{SKIPPED}"
_TIMEOUT_S = 600
_MERGED = "IREE merges or removes it at these sizes"
_UNSIZED = "IREE makes no benchmark for it, since its sizes depend on the data"


def write(loaded: LoadedModel, inputs: Sequence[Array], options: Options) -> None:
    """Dumps every dispatch and times the selected ones. A dynamic model is dumped at the sizes of these inputs."""
    if reason := loaded.why_not_here:
        raise UsageError(f"The dispatches cannot be timed here: {reason}.\nLeave out --dispatch_benchmarks.")
    files, times, skipped = dict[str, bytes](), dict[str, float](), dict[str, str]()
    with spans.step("Timing the dispatches"), tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        program = inventory.take(loaded.artifact, [array.shape for array in inputs], options.compile_timeout)
        selected = _selection(options.dispatch_benchmarks, len(program.kernels))
        _extract(program.mlir, loaded.artifact.description.compiler_flags, folder, options.compile_timeout)
        for index, executable in enumerate(kernel.executable for kernel in program.kernels):
            name = re.sub(r"\W", "_", f"dispatch_{index}_{executable}", flags=re.ASCII)
            try:
                files[f"{name}/{name}.mlir"] = _dumped(folder / "sources", f"module_{executable}.mlir", _MERGED)
                pattern = f"module_{executable}_*_benchmark.mlir"
                benchmark = files[f"{name}/{name}_benchmark.mlir"] = _dumped(folder / "benchmarks", pattern, _UNSIZED)
                if index in selected:
                    times[name] = _time(name, benchmark, folder, loaded.settings, options.compile_timeout, files)
            except BuildError as error:
                skipped[name] = error.headline
    ranking = sorted(times.items(), key=lambda item: -item[1])
    files[RANKING] = "".join(f"{name}: {milliseconds:.6f}ms\n" for name, milliseconds in ranking).encode()
    destination = Path(options.dispatch_benchmarks_dir).expanduser()
    if skipped:
        files[SKIPPED] = "".join(f"{name}: {reason}\n" for name, reason in skipped.items()).encode()
    _replace_own_files(destination, files)
    if skipped:
        warn(f"{len(skipped)} of {len(program.kernels)} dispatches were skipped. {destination / SKIPPED} says why.")


def _extract(mlir: str, flags: Sequence[str], folder: Path, timeout_s: float) -> None:
    dumping = [
        "--compile-from=flow",
        "--iree-hal-dump-executable-sources-to=sources",
        "--iree-hal-dump-executable-benchmarks-to=benchmarks",
        "--compile-to=executable-configurations",
    ]
    flags = [*iree_compile.with_absolute_paths(flags), *dumping]
    iree_compile.compile_module(mlir, flags, folder / "model.mlir", timeout_s)


def _dumped(folder: Path, pattern: str, why_not: str) -> bytes:
    if not (file := next(folder.glob(pattern), None)):
        raise BuildError(why_not)
    return file.read_bytes()


def _selection(which: str | None, count: int) -> set[int]:
    selected = set(range(count) if which == "all" else map(int, (which or "").split(",")))
    if selected and (last := max(selected)) >= count:
        raise UsageError(f"--dispatch_benchmarks selects {last}, and the model's dispatches are 0 to {count - 1}.")
    return selected


def _time(
    name: str, benchmark: bytes, folder: Path, settings: DeviceSettings, timeout_s: float, files: dict[str, bytes]
) -> float:
    """Returns the dispatch's time in milliseconds, and adds its program, script and results to `files`."""
    program = folder / f"{name}_benchmark.vmfb"
    iree_compile.compile_module(benchmark.decode(), (), program, timeout_s)
    arguments = [f"--module={program.name}", *replay.device_flags(settings), "--benchmark_min_time=0.1s"]
    tool = toolchain.runtime_tool("iree-benchmark-module")
    command: list[str | Path] = [tool, *arguments, "--benchmark_format=json", "--time_unit=ms"]
    try:
        with cores.unbound():
            outcome = process.run(command, b"", _TIMEOUT_S, folder)
    except subprocess.TimeoutExpired:
        raise BuildError(f"its benchmark was still running after {_TIMEOUT_S} s") from None
    if outcome.status:
        raise BuildError(f"its benchmark failed on unfilled buffers: {replay.cause_of(outcome)}")
    milliseconds: float = statistics.mean(run["real_time"] for run in json.loads(outcome.stdout)["benchmarks"])
    script = [
        "#!/bin/sh",
        f"tool=$(command -v {tool.name}) || tool={shlex.quote(str(tool))}",
        f'cd -- "$(dirname -- "$0")" && exec "$tool" {shlex.join(arguments)} "$@"',
    ]
    files[f"{name}/{program.name}"] = program.read_bytes()
    files[f"{name}/{name}_benchmark.sh"] = "".join(f"{line}\n" for line in script).encode()
    files[f"{name}/{name}_data.txt"] = f"{name}\n{1e3 / milliseconds:.3f}\n{milliseconds:.6f}\n".encode()
    return milliseconds


def _replace_own_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Replaces an earlier dump with these files. An index in the folder tells that dump's files from the user's."""
    index = folder / _INDEX
    with writing_to(folder, "choose another --dispatch_benchmarks_dir"):
        listed = index.read_text("utf-8").splitlines() if index.exists() else []
        earlier = {name for name in listed if re.fullmatch(_OWN_FILE, name)}
        if foreign := [name for name in files if name not in earlier and (folder / name).exists()]:
            raise UsageError(
                f"{folder / foreign[0]} is not a file that tankrun wrote.\n"
                "Move it, or choose another --dispatch_benchmarks_dir."
            )
        write_atomically(index, "\n".join(sorted({*earlier, *files})).encode())
        for name, content in files.items():
            write_atomically(folder / name, content)
            if name.endswith(".sh"):
                (folder / name).chmod(0o755)
        for stale in (folder / name for name in earlier - files.keys()):
            stale.unlink(missing_ok=True)
            if stale.parent.is_dir() and not any(stale.parent.iterdir()):
                stale.parent.rmdir()
        write_atomically(index, "\n".join(files).encode())
