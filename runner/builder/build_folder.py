"""Compiles a program, packs its weights and runs it, in one folder. Builds, bisection and benchmarks all use this."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from runner.builder import isolated_run
from runner.builder.isolated_run import NamedInputs
from runner.builder.unit import RewrittenUnit
from runner.codegen import iree_compile
from runner.core.interface import tensorfile
from runner.core.interface.arrays import Array
from runner.core.interface.signature import Signature
from runner.core.options.table import Options
from runner.core.recipes import Recipe
from runner.core.targets.target import Target
from runner.runtime.artifact import MLIR, PROGRAM, WEIGHTS
from runner.runtime.devices import DeviceSettings
from tank.store import Store


def compiler_flags(target: Target, recipe: Recipe, options: Options) -> tuple[str, ...]:
    return *target.compiler_flags, *recipe.compiler_flags, *options.additional_compile_args


class BuildFolder:
    def __init__(self, path: Path, target: Target, options: Options) -> None:
        self.path, self._target, self._options = path, target, options
        self.files: dict[str, Path] = {}
        """These are the artifact's files so far, by name. One that is reused lies outside the folder."""

    @classmethod
    @contextlib.contextmanager
    def in_tank(cls, store: Store, target: Target, options: Options) -> Iterator[BuildFolder]:
        """Gives a temporary folder in the tank, from which files can be stored without being copied."""
        with store.staging() as path, store.writing():
            yield cls(path, target, options)

    def compile(self, mlir: str, recipe: Recipe, *, is_stock: bool = False) -> None:
        """Compiles the MLIR and keeps it. With `is_stock`, the program is just what `iree-compile` makes by itself."""
        self._add(MLIR).write_text(mlir, encoding="utf-8")
        flags = iree_compile.with_absolute_paths(compiler_flags(self._target, recipe, self._options))
        program, timeout_s = self._add(PROGRAM), self._options.compile_timeout
        if is_stock:
            iree_compile.compile_module(mlir, flags, program, timeout_s)
        else:
            iree_compile.compile_program(mlir, flags, program, timeout_s, recipe.steering)

    def pack(self, rewritten: RewrittenUnit) -> None:
        """Computes the packed weights and writes them, one tensor at a time."""
        tensorfile.write(self._add(WEIGHTS), rewritten.weights.specs, rewritten.weights)

    def save(self, name: str, keys: Sequence[str], arrays: Sequence[Array]) -> None:
        tensorfile.save(self._add(name), dict(zip(keys, arrays, strict=True)))

    def run(self, signature: Signature, settings: DeviceSettings, cases: Sequence[NamedInputs]) -> list[list[Array]]:
        """Runs the program in a child process, and returns its outputs for each test case."""
        return isolated_run.run(self.files[PROGRAM], self.files[WEIGHTS], signature, settings, cases, self.path)

    def _add(self, name: str) -> Path:
        return self.files.setdefault(name, self.path / name)
