"""Chooses the kind of compilation unit that suits a captured program and the requested precision."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from runner.builder.blocks import BlockGenerationUnit, BlockUnit
from runner.builder.generation import GenerationUnit
from runner.builder.quantized import Float8Unit, Int8Unit, Int16Unit
from runner.builder.unit import CompilationUnit, GraphUnit, MlirUnit
from runner.core.interface.dtypes import name_of
from runner.core.options.table import QUANTIZED, Options
from runner.errors import UsageError
from runner.frontend.mlir_program import MlirProgram
from runner.frontend.program import Program
from runner.graph import host

_QUANTIZED_UNITS: Mapping[str | None, Callable[[Program, Options], GraphUnit]] = {
    "int16": Int16Unit,
    "int8": Int8Unit,
    "float8": Float8Unit,
}


def unit_of(program: Program | MlirProgram, options: Options) -> CompilationUnit:
    if options.generates:
        return _generation_unit(program, options)
    if isinstance(program, Program) and options.dtype in QUANTIZED and host.is_staged(program.exported.graph):
        raise UsageError(
            f"A model whose sizes or control flow depend on its data cannot be built in {options.dtype}.\n"
            "Use float16, or quantize its ONNX file with ONNX Runtime's tools."
        )
    if isinstance(program, Program) and options.block_bits:
        return BlockUnit(program, options)
    if isinstance(program, Program) and options.dtype in _QUANTIZED_UNITS:
        return _QUANTIZED_UNITS[options.dtype](program, options)
    if isinstance(program, Program):
        dtype = options.dtype or name_of(program.dtype)
        return GraphUnit(program, dtype, is_tf32=options.enable_tf32, unrolls=options.backend != "cpu")
    unit = MlirUnit(program)
    if options.dtype not in (None, unit.dtype):
        raise UsageError("The precision of an MLIR module cannot be changed.\nLeave out --dtype.")
    if options.skip_padding:
        raise UsageError("The outputs of an MLIR module cannot be changed.\nLeave out --skip-padding.")
    return unit


def _generation_unit(program: Any, options: Options) -> CompilationUnit:
    if not hasattr(program, "checkpoint"):
        raise UsageError("--task generate needs a PyTorch model of transformers.\nName its hub id or its folder.")
    if options.block_bits:
        return BlockGenerationUnit(program, options)
    return GenerationUnit(program, options.dtype or name_of(program.own_dtype), options)
