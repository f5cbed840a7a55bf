"""Holds the arithmetic of the GEMM's innermost loop, with one file for each family of instructions."""

from __future__ import annotations

from collections.abc import Mapping

from runner.codegen.kernels.cpu.microkernels.contract import Int8Microkernel
from runner.codegen.kernels.cpu.microkernels.pmaddwd import Pmaddwd
from runner.codegen.kernels.cpu.microkernels.portable import Portable
from runner.codegen.kernels.cpu.microkernels.vnni import Vnni

INT8: Mapping[str, type[Int8Microkernel]] = {"vnni": Vnni, "pmaddwd": Pmaddwd, "none": Portable}
"""The keys are the values of `VectorUnit.int8_dot`."""
