"""Acts as the mock driver's GPU. This process shares the driver's memory, and runs each launch that it is sent."""

import bisect
import functools
import mmap
import os
import re
import sys
from dataclasses import dataclass

import numpy as np

from runner.codegen.kernels.cuda.launch import LAUNCH_COMMENT
from tests.gpu.mock import emulator
from tests.gpu.mock.threads import Fault

_HEADER = 256


@dataclass(frozen=True)
class DriverLaunch:
    module: str
    name: str
    grid: list[int]
    block: list[int]
    shared_bytes: int
    parameters: list[int]


class Heap:
    """Maps the driver's memory, which it has at `base`. A block's header has its size (0 if freed) and capacity."""

    def __init__(self, file, base):
        self._map, self.base, self._starts = mmap.mmap(file, 0), base, [_HEADER]
        self.memory = np.frombuffer(self._map, np.uint8)

    def allocation_at(self, address):
        while capacity := self._header(self._starts[-1])[1]:
            self._starts.append(self._starts[-1] + capacity)
        start = self._starts[bisect.bisect(self._starts, address - self.base) - 1]
        if not 0 <= address - self.base - start < (size := self._header(start)[0]):
            raise Fault(f"{address:#x} is in none of the device's allocations")
        return self.base + start, self.base + start + size

    def text_at(self, address):
        return self._map[address - self.base : self._map.find(b"\0", address - self.base)].decode()

    def _header(self, start):
        return self.memory[start - _HEADER // 2 :][:16].view(np.int64).tolist()


def main(file, base):
    heap = Heap(file, base)
    text_at = functools.cache(heap.text_at)
    np.seterr(all="ignore")
    for line in sys.stdin:
        interprets, function, *numbers = map(int, line.split())
        module, entry = (text_at(int(address)) for address in heap.memory[function - base :][:16].view(np.uint64))
        launch = DriverLaunch(
            module, re.match(r"\.entry (\w+)", entry)[1], numbers[:3], numbers[3:6], numbers[6], numbers[7:]
        )
        if interprets and LAUNCH_COMMENT in module:
            from tests.gpu.mock import interpreter

            interpreter.run(launch, heap)
        else:
            emulator.run(launch, heap)
        os.write(1, b".")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
