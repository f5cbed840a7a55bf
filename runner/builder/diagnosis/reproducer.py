"""Writes a folder that shows a fault with stock IREE tools, and so can go into a bug report as it is."""

from __future__ import annotations

import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runner.builder.diagnosis import folders
from runner.core.interface.arrays import Array
from runner.core.interface.dtypes import is_float
from runner.core.interface.signature import Signature
from runner.core.options.table import Options
from runner.runtime import devices
from runner.runtime.artifact import ENTRY_POINT, MLIR, PROGRAM, WEIGHTS, WEIGHTS_SCOPE
from runner.runtime.verify.results import Check, Fault
from tank.errors import writing_to
from tank.store import Store

SCRIPT, NOTE = "reproduce.sh", "fault.txt"

_FLOATS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}
# iree-run-module reads other .npy files as signed or unsigned, and then finds them unlike its signless results.
_READ_AS_NPY = ("float16", "float32", "float64", "complex64", "bool")


@dataclass(frozen=True)
class Evidence:
    files: Mapping[str, Path]
    """These are the MLIR and the weights. There are none if the fault came before lowering."""
    compiler_flags: Sequence[str]
    settings: devices.DeviceSettings
    inputs: Sequence[Array]
    expected: Sequence[tuple[Check, Array]]
    """Each output has its comparison and its expected value here."""
    guards: int = 0
    """The program returns this many results of its own range checks, after the model's outputs."""
    is_one_call: bool = True
    """If this is false, the outputs come from calls of several functions, which IREE's own tools cannot repeat."""

    @classmethod
    def of(
        cls,
        files: Mapping[str, Path],
        flags: Sequence[str],
        settings: devices.DeviceSettings,
        inputs: Sequence[Array],
        expected: Sequence[tuple[Check, Array]],
        signature: Signature,
    ) -> Evidence:
        returned = [pair for pair in expected if pair[0].output not in signature.in_place]
        return cls(
            files,
            flags,
            settings,
            inputs,
            returned,
            len(signature.guards),
            not (signature.functions or signature.stages),
        )


def write(fault: Fault, evidence: Evidence, options: Options) -> Path:
    name = re.sub(r"\W", "_", fault.culprit.op.removeprefix("aten.").partition(".")[0]) if fault.culprit else "model"
    return save(str(fault), name, evidence, options)


def save(note: str, name: str, evidence: Evidence, options: Options) -> Path:
    parent = Path(options.reproducer_dir or Store(options.local_tank_cache).root / "reproducers")
    with writing_to(parent, "choose another --reproducer-dir"), folders.draft(parent) as folder:
        (folder / NOTE).write_text(f"{note}\n", "utf-8", "backslashreplace")
        inputs = [f"--input={_save(folder, f'input{n}', array)}" for n, array in enumerate(evidence.inputs)]
        expected = [_save(folder, f"expected{n}", array) for n, (_, array) in enumerate(evidence.expected)]
        for file, path in evidence.files.items():
            shutil.copyfile(path, folder / file)
        if evidence.files:
            (folder / SCRIPT).write_text(_script(evidence, inputs, expected), "utf-8", "surrogateescape")
            (folder / SCRIPT).chmod(0o755)
        return folders.publish(folder, name)


def _script(evidence: Evidence, inputs: Sequence[str], expected: Sequence[str]) -> str:
    build = ["iree-compile", MLIR, *evidence.compiler_flags, f"-o={PROGRAM}"]
    run = [
        "iree-run-module",
        f"--module={PROGRAM}",
        f"--parameters={WEIGHTS_SCOPE}={WEIGHTS}",
        f"--function={ENTRY_POINT}",
        f"--device={evidence.settings.uri}",
        *devices.runtime_flags(evidence.settings),
        *inputs,
        *_comparison(evidence, expected),
    ]
    commands = (" \\\n  ".join(map(shlex.quote, command)) for command in (build, run)[: 1 + evidence.is_one_call])
    header = ["#!/bin/sh", "# Fails while the fault is there.", "set -e", 'cd "$(dirname "$0")"']
    return "\n".join([*header, *commands, ""])


def _comparison(evidence: Evidence, expected: Sequence[str]) -> list[str]:
    """Returns the flags that check the first wrong output. iree-run-module has only one tolerance for each dtype."""
    if not expected:
        return []
    position = next((n for n, (check, _) in enumerate(evidence.expected) if not check.passed), 0)
    check, golden = evidence.expected[position]
    results = range(len(expected) + evidence.guards)
    flags = [f"--expected_output={expected[n] if n == position else '(ignored)'}" for n in results]
    if is_float(golden.dtype.name) and check.atol:
        # Where only the norm was out of bounds, the bound on one element must be tighter to show it.
        bound = min(check.atol, check.worst_error / 2) if check.problem and check.worst_error else check.atol
        flags += [f"--expected_{_FLOATS.get(golden.dtype.name, 'f32')}_threshold={bound:.3g}", "--expected_rtol=0"]
    return flags


def _save(folder: Path, name: str, array: Array) -> str:
    """Saves an array, and returns the argument by which iree-run-module reads it."""
    if array.dtype.name in _READ_AS_NPY:
        np.save(folder / f"{name}.npy", array.copy(order="C"))
        return f"@{name}.npy"
    (folder / f"{name}.bin").write_bytes(array.tobytes())
    element = _FLOATS.get(array.dtype.name, f"i{8 * array.itemsize}")
    return f"{'x'.join([*map(str, array.shape), element])}=@{name}.bin"
