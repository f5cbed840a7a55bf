"""Tells whether this processor has a feature that LLVM names. Code that uses an absent one dies of SIGILL.

IREE detects only the features that its own kernels choose between, so Linux is asked about the others.
"""

from __future__ import annotations

import ctypes
import functools
import re
import sys
from collections.abc import Mapping
from pathlib import Path

AMX = ("amx-tile", "amx-int8", "amx-bf16")
ASK_FOR_AMX = (158, 0x1023, 18)
"""Linux lets a process use AMX after this system call: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)."""

# These hold system, security and cache instructions, which LLVM emits only for intrinsics that no program of ours
# calls. Virtual machines hide many of them, so a processor need not have them to run code that is built for its name.
_NEVER_EMITTED = re.compile(
    # x86-64
    r"aes|amx-.*|cldemote|clflushopt|clwb|clzero|cmpccxadd|crc32|enqcmd|fsgsbase|fxsr|hreset|invpcid|kl|lwp|movdir.*"
    r"|movrs|mwaitx|pconfig|pku|prefetchi|ptwrite|rdpid|rdpru|rdrnd|rdseed|serialize|sgx|sha|sha512|shstk|sm3|sm4"
    r"|tsxldtrk|uintr|usermsr|vaes|waitpkg|wbnoinvd|widekl|xsave.*"
    # aarch64. LLVM lists the extensions of an architecture version such as v8.2a one by one as well.
    r"|am|brbe|ccdp|ccidx|ccpp|chk|clrbhb|crc|ete|fgt|fpac|ls64|mec|mpam|mte|pauth|perfmon|predres|rand|ras"
    r"|reserve-x18|rme|sb|sel2|sha2|spe|spe-eef|specres.*|ssbs|sve-aes|sve-sm4|tracev8\.4|trbe|vh|wfxt|v[\d.]+a"
)

# This maps LLVM's name for a feature to that in /proc/cpuinfo, where they differ by more than punctuation.
# fmt: off
_LINUX_NAMES = {
    "bmi": "bmi1", "lzcnt": "abm", "pclmul": "pclmulqdq", "prfchw": "3dnowprefetch", "sahf": "lahf_lm", "x87": "fpu",
    "altnzcv": "flagm2", "complxnum": "fcma", "fp8": "f8cvt", "fp8dot2": "f8dp2", "fp8dot4": "f8dp4", "fp8fma": "f8fma",
    "fptoint": "frint", "jsconv": "jscvt", "neon": "asimd", "rcpc": "lrcpc", "rcpc-immo": "ilrcpc", "rcpc3": "lrcpc3",
    "rdm": "asimdrdm",
}
# fmt: on


def is_missing(feature: str, detected: Mapping[str, bool]) -> bool:
    """Returns whether the processor lacks a feature. It does if neither IREE (`detected`) nor Linux reports it."""
    if feature in AMX:
        return not (detected.get(feature) and _may_use_amx())
    if feature in detected:
        return not detected[feature]
    return not _NEVER_EMITTED.fullmatch(feature) and _bare(_LINUX_NAMES.get(feature, feature)) not in _linux_flags()


def cpuinfo(field: str) -> str | None:
    """Returns one field of /proc/cpuinfo for the first core."""
    if not (path := Path("/proc/cpuinfo")).exists():
        return None
    with path.open() as lines:
        return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), None)


@functools.cache
def _may_use_amx() -> bool:
    """Asks for AMX. An old kernel or a sandbox refuses, although the processor has it."""
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*map(ctypes.c_long, ASK_FOR_AMX))


@functools.cache
def _linux_flags() -> frozenset[str]:
    return frozenset(map(_bare, (cpuinfo("flags") or cpuinfo("Features") or "").split()))


def _bare(name: str) -> str:
    return re.sub(r"[-_.]", "", name)
