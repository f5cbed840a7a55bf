"""Runs a launch of one of tankrun's kernels in Triton's interpreter."""

import json
import os

os.environ["TRITON_INTERPRET"] = "1"

import ml_dtypes
import msgspec
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from runner.codegen.kernels.cuda import programs
from runner.codegen.kernels.cuda.launch import LAUNCH_COMMENT, Dynamic, Launch, Pointer


def mend_loops():
    """Patches the interpreter, which cannot use a tensor as a loop's bound under NumPy 2.4."""
    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = with_index


def mend_narrowing():
    """Patches the interpreter's cast to float8, which can lose the carry when a significand rounds up."""
    convert = interpreter._convert_float

    def to_nearest(array, source, target, rounding):
        if (source, target) != (tl.float32, tl.float8e4nv):
            return convert(array, source, target, rounding)
        return array.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)

    interpreter._convert_float = to_nearest


def patch_language_once():
    """Stops the interpreter from patching all of triton.language for every call, which is most of its time."""
    patch, patched = interpreter._patch_lang, set()

    def once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = once


def scalar(number, stored_as, kind):
    return tl.tensor(interpreter.TensorHandle(np.array([number], stored_as), kind), kind)


def run(call, heap):
    launch = msgspec.convert(json.loads(call.module.partition(LAUNCH_COMMENT)[2]), Launch)
    assert call.block == [32 * launch.warps, 1, 1]
    passed = iter(call.parameters)

    def bound(argument):
        if isinstance(argument, tuple):
            return tuple(map(bound, argument))
        if isinstance(argument, Pointer):
            heap.allocation_at(address := next(passed))
            assert not launch.is_aligned or address % 16 == 0
            here = address - heap.base + heap.memory.ctypes.data
            return scalar(here, np.uint64, tl.pointer_type(tl.dtype(argument.element)))
        if isinstance(argument, Dynamic):
            size = next(passed) & 0xFFFFFFFF
            assert not argument.is_multiple_of_16 or size % 16 == 0
            return scalar(size, np.int32, tl.int32)
        return argument

    programs.BY_NAME[launch.program][tuple(call.grid)](*map(bound, launch.arguments().values()))


mend_loops()
mend_narrowing()
patch_language_once()
programs.common.gdc_wait = programs.common.gdc_launch_dependents = programs.gemm.prefetch = lambda *_: None
