"""Describes CPU targets: what this processor can run, and what a kernel may assume of its target."""

from __future__ import annotations

import functools
import platform
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from runner.core import toolchain
from runner.core.targets import cpu_features
from runner.core.targets.target import Target

DEVICE_FLAG = "--iree-hal-target-device=local"
HOST_ARCHITECTURE = {"amd64": "x86_64", "arm64": "aarch64"}.get(platform.machine().lower(), platform.machine().lower())

IntegerDot = Literal["vnni", "pmaddubsw", "pmaddwd", "sdot", "none"]


@dataclass(frozen=True)
class VectorUnit:
    lanes: int
    """One register holds this many float32 values."""
    tile: tuple[int, int]
    """A GEMM's accumulators are this many rows (mr) by this many vectors. The other registers hold its operands."""
    integer_dot: IntegerDot = "none"
    """This is the best instruction for dot products of integers. With none, they are multiplied in 32 bits."""
    has_bfloat16_dot: bool = False
    """If true, one instruction multiplies pairs of bfloat16 values and adds them to float32 sums."""
    has_amx: bool = False
    """If true, one instruction multiplies whole tiles of int8 codes or of bfloat16 values."""


@dataclass(frozen=True)
class CpuTarget(Target):
    """Names an LLVM processor, and the features that code compiled for it may use."""

    architecture: str
    cpu: str
    features: tuple[str, ...] = ()
    backend = "cpu"

    @property
    def rank(self) -> int:
        return len(self.features)

    @property
    def name(self) -> str:
        return self.architecture if self.cpu == "generic" else self.cpu

    @property
    def vector_unit(self) -> VectorUnit:
        has = self.features.__contains__
        if self.architecture == "aarch64":
            return VectorUnit(4, (5, 4), "sdot" if has("dotprod") else "none")
        if has("avx512f"):
            dot: IntegerDot = "vnni" if has("avx512vnni") else "pmaddubsw" if has("avx512bw") else "none"
            return VectorUnit(16, (12, 2), dot, has("avx512bf16"), has("amx-int8") and has("amx-bf16"))
        if has("avx"):
            dot = "vnni" if has("avxvnni") else "pmaddubsw" if has("avx2") else "none"
            return VectorUnit(8, (6, 2) if has("fma") else (5, 2), dot)
        return VectorUnit(4, (5, 2), "pmaddubsw" if has("ssse3") else "pmaddwd")

    @property
    def compiler_flags(self) -> tuple[str, ...]:
        return (
            DEVICE_FLAG,
            "--iree-hal-local-target-device-backends=llvm-cpu",
            f"--iree-llvmcpu-target-triple={self.architecture}-unknown-unknown-eabi-elf",
            f"--iree-llvmcpu-target-cpu={self.cpu}",
        )

    def why_not_here(self, index: int | None = None) -> str | None:
        """Returns why this machine cannot run the target's code, if it cannot. A vmfb checks none of this itself."""
        if self.architecture != HOST_ARCHITECTURE:
            return f"it is built for {self.architecture}, and this machine is {HOST_ARCHITECTURE}"
        missing = [feature for feature in self.features if cpu_features.is_missing(feature, host_features())]
        return f"it is built for {self.name}, and this processor lacks {', '.join(missing)}" if missing else None


_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2")
_V3 = (*_V2, "avx", "avx2", "f16c", "fma")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

LEVELS: Mapping[str, CpuTarget] = {
    "x86-64-v4": CpuTarget("x86_64", "x86-64-v4", _V4),
    "x86-64-v3": CpuTarget("x86_64", "x86-64-v3", _V3),
    "x86-64-v2": CpuTarget("x86_64", "x86-64-v2", _V2),
    "x86-64": CpuTarget("x86_64", "x86-64"),
    "aarch64": CpuTarget("aarch64", "generic"),
}
"""A host gets the first of these targets that it can run. Many machines share a level, and so an artifact."""

WITH_DOT_PRODUCTS = (
    CpuTarget("x86_64", "sapphirerapids", (*_V4, "avx512vnni", "avx512bf16", "avx512fp16", *cpu_features.AMX)),
    CpuTarget("x86_64", "cooperlake", (*_V4, "avx512vnni", "avx512bf16")),
    CpuTarget("x86_64", "cascadelake", (*_V4, "avx512vnni")),
    CpuTarget("x86_64", "alderlake", (*_V3, "avxvnni")),
    CpuTarget("aarch64", "cortex-a76", ("dotprod", "fullfp16")),
)
"""A build that multiplies integers or bfloat16 values tries these targets before the levels."""


@functools.cache
def host_features() -> Mapping[str, bool]:
    """Returns whether this processor has each feature that IREE can detect, under LLVM's names."""
    report = subprocess.run([toolchain.runtime_tool("iree-cpuinfo")], capture_output=True, text=True, check=True)
    return {name: present == "1" for name, present in map(str.split, report.stdout.splitlines())}


def host_level(gemm_dtype: str | None = None) -> CpuTarget | None:
    """Returns the best target that this processor runs, for a build whose layers are in the given dtype."""
    levels = (*WITH_DOT_PRODUCTS * (gemm_dtype in ("bfloat16", "int16", "int8", "int4")), *LEVELS.values())
    return next((target for target in levels if not target.why_not_here()), None)


@functools.cache
def host_name() -> str:
    """Returns this processor's name, as a verification records it."""
    model, level = cpu_features.cpuinfo("model name") or platform.machine(), host_level()
    return f"{model} ({level.name})" if level else model
