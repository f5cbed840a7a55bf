"""The mock driver's GPU: it runs each launch in Triton's interpreter, on the arguments that IREE passed."""

import json
import mmap
import os
import sys

os.environ["TRITON_INTERPRET"] = "1"

import msgspec
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from runner.kernels.cuda import programs, ptx
from runner.kernels.cuda.launch import REMARK, Dynamic, Launch


def pointer(element, address):
    handle = interpreter.TensorHandle(np.array([address], np.uint64), tl.pointer_type(tl.dtype(element)))
    return tl.tensor(handle, handle.dtype)


def run(launch, programs_in_grid, threads, parameters, shift):
    assert threads == 32 * launch.warps
    passed = iter(parameters)

    def buffer(element):
        address = next(passed)
        assert not launch.is_aligned or address % 16 == 0
        return pointer(element, shift(address))

    def size(argument):
        if not isinstance(argument, Dynamic):
            return tl.constexpr(argument)
        value = next(passed) & 0xFFFFFFFF
        assert not argument.is_round or value % 16 == 0
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.int32), tl.int32), tl.int32)

    getattr(programs, launch.program)[programs_in_grid,](**ptx.arguments(launch, buffer, size))


def main(file, base):
    memory = np.frombuffer(mmap.mmap(file, 0), np.uint8)

    def shift(address):
        assert 0 <= address - base < len(memory), "a kernel was given host memory"
        return address - base + memory.ctypes.data

    np.seterr(all="ignore")
    while remark := sys.stdin.readline():
        count, threads, *parameters = map(int, sys.stdin.readline().split())
        run(msgspec.convert(json.loads(remark.removeprefix(REMARK)), Launch), count, threads, parameters, shift)
        os.write(1, b".")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
