"""Describes the machine that a benchmark ran on, and how noisy it was."""

from __future__ import annotations

import contextlib
import os
import platform
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runner.core import toolchain
from runner.core.targets import cpu
from runner.runtime import cores
from runner.runtime.devices import DeviceSettings

_PACKAGES = ("tankrun", "iree-base-runtime", "torch", "triton", "transformers", "numpy", "onnxruntime", "openvino")
_MOST_SPREAD = 0.25
_MOST_LOAD = 0.1
# Linux counts CPU time in hundredths of a second, which says little about a shorter run.
_SHORTEST_S = 0.5


@dataclass(frozen=True)
class Machine:
    """Describes the machine that a measurement was made on.

    `cores` counts those that the process may use, and `versions` has those of Python and the packages that affect
    speed. `gpu` names the GPU that was measured, and is None for a run on the CPU.
    """

    processor: str
    cores: int
    memory_gb: int
    system: str
    versions: dict[str, str]
    gpu: str | None = None


def describe(settings: DeviceSettings) -> Machine:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    versions = {name: version for name in _PACKAGES if (version := toolchain.version(name))}
    system = f"{platform.system()} {platform.release()}"
    gpu = None if settings.index is None else settings.name
    python = {"python": platform.python_version()}
    return Machine(cpu.host_name(), cores.usable_cores(), round(memory / 1e9), system, versions | python, gpu)


@dataclass(frozen=True)
class Noise:
    """Says how much the machine disturbed a benchmark.

    `spread` is the range from the 10th to the 90th percentile of the rounds' medians, divided by their median.
    `other_load` is the fraction of our cores' time that other processes and the hypervisor took, if that is known.
    `warning` is set if either is too high.
    """

    spread: float
    other_load: float | None
    warning: str | None

    @classmethod
    def of(cls, round_medians: Sequence[float], other_load: float | None) -> Noise:
        low, median, high = np.percentile(round_medians, [10, 50, 90]).tolist()
        spread, causes = (high - low) / median, []
        if spread > _MOST_SPREAD:
            causes.append(f"its rounds differ by {spread:.0%}")
        if other_load and other_load > _MOST_LOAD:
            causes.append(f"other work took {other_load:.0%} of the cores")
        return cls(spread, other_load, f"The run was noisy: {' and '.join(causes)}." if causes else None)


class LoadMeter:
    """Measures the fraction of our cores' time that other work takes, from the moment that it is created."""

    def __init__(self, statistics: Path = Path("/proc/stat")) -> None:
        self._statistics, self._cpus = statistics, {f"cpu{number}" for number in cores.allowed_cpus()}
        self._start, self._others = time.monotonic(), self._others_s()

    def other_load(self) -> float | None:
        elapsed, others = time.monotonic() - self._start, self._others_s()
        if others is None or self._others is None or elapsed < _SHORTEST_S:
            return None
        return max(0.0, (others - self._others) / elapsed / len(self._cpus))

    def _others_s(self) -> float | None:
        with contextlib.suppress(OSError, ValueError):
            rows = (line.split() for line in self._statistics.read_text().splitlines())
            # These columns hold user, nice, system and stolen time.
            ticks = sum(int(row[n]) for row in rows if row[0] in self._cpus for n in (1, 2, 3, 8))
            return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()
        return None
