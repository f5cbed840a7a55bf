"""--dispatch_benchmarks: each dispatch dumped on its own and timed with IREE's stock tools.

It works from the MLIR that an artifact keeps, so a cache hit and a bundle serve as well as a fresh build.
"""

from __future__ import annotations

import json
import logging
import re
import shlex
import statistics
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from runner import toolchain
from runner.build import child, compiler
from runner.errors import BuildError, UsageError, warn
from runner.options import Options
from runner.runtime import devices
from runner.runtime.artifact import SOURCE
from runner.runtime.loaded import Loaded
from tank.errors import writing_to
from tank.files import write_atomically

_log = logging.getLogger("tankrun")

RANKING = "ordered-dispatches.txt"
_INVENTORY = ".tankrun-files"
_TIMEOUT_S = 600
_MILLISECONDS = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3}


def dump(loaded: Loaded, options: Options) -> None:
    if reason := loaded.artifact.description.target.why_not_here():
        raise UsageError(f"The dispatches cannot be timed here: {reason}.\nLeave out --dispatch_benchmarks.")
    _log.info("Timing the dispatches")
    files: dict[str, bytes] = {}
    times: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        executables = _extract(loaded, folder, options.compile_timeout)
        selected = _selection(options.dispatch_benchmarks, len(executables))
        for index, executable in enumerate(executables):
            name = f"dispatch_{index}_{executable}"
            files[f"{name}/{name}.mlir"] = (folder / "sources" / f"module_{executable}.mlir").read_bytes()
            try:
                if not (found := list((folder / "benchmarks").glob(f"module_{executable}_embedded_*.mlir"))):
                    raise BuildError("IREE makes no benchmark for it")
                files[f"{name}/{name}_benchmark.mlir"] = found[0].read_bytes()
                if index in selected:
                    times[name] = _time(name, found[0], loaded, options.compile_timeout, files)
            except (BuildError, subprocess.TimeoutExpired) as error:
                warn(f"{name} was not timed: {error}.")
    ranking = sorted(times.items(), key=lambda item: -item[1])
    files[RANKING] = "".join(f"{name}: {milliseconds:.6f}ms\n" for name, milliseconds in ranking).encode()
    _replace_own_files(Path(options.dispatch_benchmarks_dir), files)


def _extract(loaded: Loaded, folder: Path, timeout_s: float) -> list[str]:
    """Dumps every executable into the folder, and names them in the order that the model first runs them."""
    flags = [
        *compiler.with_absolute_paths(loaded.artifact.description.compiler_flags),
        "--iree-hal-dump-executable-sources-to=sources",
        "--iree-hal-dump-executable-benchmarks-to=benchmarks",
        "--compile-to=executable-configurations",
    ]
    compiler.compile_module(loaded.artifact.path(SOURCE).read_text("utf-8"), flags, folder / "model.mlir", timeout_s)
    return list(
        dict.fromkeys(re.findall(r"stream\.cmd\.dispatch @(\w+)::", (folder / "model.mlir").read_text("utf-8")))
    )


def _selection(which: str | None, count: int) -> set[int]:
    selected = set(range(count) if which == "all" else map(int, (which or "").split(",")))
    if selected and max(selected) >= count:
        raise UsageError(
            f"--dispatch_benchmarks selects {max(selected)}, and the model's dispatches are 0 to {count - 1}."
        )
    return selected


def _time(name: str, benchmark: Path, loaded: Loaded, timeout_s: float, files: dict[str, bytes]) -> float:
    """Adds the dispatch's program, script and figures to `files`, and gives its time in milliseconds."""
    program, settings = benchmark.with_name(f"{name}_benchmark.vmfb"), loaded.settings
    compiler.compile_module(benchmark.read_text("utf-8"), (), program, timeout_s)
    arguments = [
        f"--module={program.name}",
        f"--device={settings.driver}",
        *devices.runtime_flags(settings),
        "--benchmark_min_time=0.1s",
    ]
    command = [str(toolchain.runtime_tool("iree-benchmark-module")), *arguments, "--benchmark_format=json"]
    outcome = child.run(command, b"", _TIMEOUT_S, program.parent)
    if outcome.status:
        raise BuildError(f"its benchmark ended with {outcome.crash or outcome.stderr.strip().splitlines()[-1:]}")
    runs = json.loads(outcome.stdout)["benchmarks"]
    milliseconds: float = statistics.mean(run["real_time"] * _MILLISECONDS[run["time_unit"]] for run in runs)
    script = f'#!/bin/sh\ncd "$(dirname "$0")" && exec iree-benchmark-module {shlex.join(arguments)} "$@"\n'
    files[f"{name}/{program.name}"] = program.read_bytes()
    files[f"{name}/{name}_benchmark.sh"] = script.encode()
    files[f"{name}/{name}_data.txt"] = f"{name}\n{1e3 / milliseconds:.3f}\n{milliseconds:.6f}\n".encode()
    return milliseconds


def _replace_own_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """An inventory in the folder tells the files of an earlier dump from the user's."""
    inventory = folder / _INVENTORY
    with writing_to(folder, "choose another --dispatch_benchmarks_dir"):
        listed = inventory.read_text("utf-8").splitlines() if inventory.exists() else []
        earlier = {name for name in listed if re.fullmatch(rf"dispatch_\w+/dispatch_\w+\.\w+|{RANKING}", name)}
        if foreign := [name for name in files if name not in earlier and (folder / name).exists()]:
            raise UsageError(
                f"{folder / foreign[0]} is not a file that tankrun wrote.\n"
                "Move it, or choose another --dispatch_benchmarks_dir."
            )
        write_atomically(inventory, "\n".join(sorted({*earlier, *files})).encode())
        for name, content in files.items():
            write_atomically(folder / name, content)
            if name.endswith(".sh"):
                (folder / name).chmod(0o755)
        for stale in (folder / name for name in earlier - files.keys()):
            stale.unlink(missing_ok=True)
            if stale.parent.is_dir() and not any(stale.parent.iterdir()):
                stale.parent.rmdir()
        write_atomically(inventory, "\n".join(files).encode())
