"""The mock driver's GPU: it runs each launch in Triton's interpreter, on the arguments that IREE passed."""

import json
import mmap
import os
import sys

os.environ["TRITON_INTERPRET"] = "1"

import ml_dtypes
import msgspec
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from runner.kernels.cuda import programs
from runner.kernels.cuda.launch import REMARK, Dynamic, Launch, Pointer


def mend_interpreter():
    """It cannot loop to a tensor under NumPy 2.4, and multiplies as no GPU does in bfloat16 and TF32."""
    patch_tensor, dot = interpreter._patch_lang_tensor, interpreter.InterpreterBuilder.create_dot

    def with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def as_tensor_cores(builder, left, right, total, precision, *rest):
        def operand(handle):
            if handle.dtype == tl.bfloat16:
                return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
            if handle.dtype == tl.float32 and precision.name == "TF32":
                return interpreter.TensorHandle((handle.data.view(np.int32) & -(2**13)).view(np.float32), tl.float32)
            return handle

        return dot(builder, operand(left), operand(right), total, precision, *rest)

    interpreter._patch_lang_tensor, interpreter.InterpreterBuilder.create_dot = with_index, as_tensor_cores


def mend_narrowing():
    """Where a significand rounds up to a power of two, it can lose the carry."""
    convert = interpreter._convert_float

    def to_nearest(array, source, target, rounding):
        if (source, target) != (tl.float32, tl.float8e4nv):
            return convert(array, source, target, rounding)
        return array.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)

    interpreter._convert_float = to_nearest


def patch_language_once():
    """It would patch all of triton.language anew for each call of a function, which is most of its time."""
    patch, patched = interpreter._patch_lang, set()

    def once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = once


def scalar(number, stored_as, kind):
    return tl.tensor(interpreter.TensorHandle(np.array([number], stored_as), kind), kind)


def run(launch, programs_in_grid, threads, parameters, shift):
    assert threads == 32 * launch.warps
    passed = iter(parameters)

    def bound(argument):
        if isinstance(argument, tuple):
            return tuple(map(bound, argument))
        if isinstance(argument, Pointer):
            address = next(passed)
            assert not launch.is_aligned or address % 16 == 0
            return scalar(shift(address), np.uint64, tl.pointer_type(tl.dtype(argument.element)))
        if isinstance(argument, Dynamic):
            size = next(passed) & 0xFFFFFFFF
            assert not argument.is_round or size % 16 == 0
            return scalar(size, np.int32, tl.int32)
        return argument

    getattr(programs, launch.program)[programs_in_grid,](*map(bound, launch.arguments().values()))


def main(file, base):
    memory = np.frombuffer(mmap.mmap(file, 0), np.uint8)

    def shift(address):
        assert 0 <= address - base < len(memory), "a kernel was given host memory"
        return address - base + memory.ctypes.data

    mend_interpreter()
    mend_narrowing()
    patch_language_once()
    programs.gdc_wait = programs.gdc_launch_dependents = programs.prefetch = lambda *_: None
    np.seterr(all="ignore")
    while remark := sys.stdin.readline():
        count, threads, *parameters = map(int, sys.stdin.readline().split())
        run(msgspec.convert(json.loads(remark.removeprefix(REMARK)), Launch), count, threads, parameters, shift)
        os.write(1, b".")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
