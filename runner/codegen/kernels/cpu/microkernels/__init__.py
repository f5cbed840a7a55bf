"""Holds the arithmetic of the GEMM's innermost loop, with one file for each family of instructions."""

from __future__ import annotations

from collections.abc import Mapping

from runner.codegen.kernels.cpu.microkernels.contract import IntegerMicrokernel
from runner.codegen.kernels.cpu.microkernels.pmadd import Pmaddwd, PmaddwdOfBytes
from runner.codegen.kernels.cpu.microkernels.portable import Portable, PortableInt16
from runner.codegen.kernels.cpu.microkernels.sdot import Sdot
from runner.codegen.kernels.cpu.microkernels.vnni import Vpdpbusd, Vpdpwssd
from runner.core.targets.cpu import IntegerDot

INT8: Mapping[IntegerDot, type[IntegerMicrokernel]] = {
    "vnni": Vpdpbusd,
    "pmaddubsw": PmaddwdOfBytes,
    "pmaddwd": PmaddwdOfBytes,
    "sdot": Sdot,
    "none": Portable,
}
"""These are exact for any codes. `Pmaddubsw` is faster, for weights that were rounded for it."""

INT16: Mapping[IntegerDot, type[IntegerMicrokernel]] = {
    "vnni": Vpdpwssd,
    "pmaddubsw": Pmaddwd,
    "pmaddwd": Pmaddwd,
    "sdot": PortableInt16,
    "none": PortableInt16,
}
