"""Vulkan devices, as IREE's runtime lists them."""

from __future__ import annotations

import functools
import re
import subprocess
from dataclasses import dataclass

from runner import child, toolchain
from runner.targets.gpu import Gpu, NoDeviceError, pick
from runner.targets.target import Target

BASELINE = "vp_android_baseline_2022"

# By PCI vendor: the targets that IREE has for its devices. The first is chosen, and serves them all. For NVIDIA, the
# later ones add only cooperative matrices, whose float16 pipelines fail on an H100.
_FAMILIES = {
    0x10DE: ("pascal", "volta", "turing", "ampere", "ada"),
    0x1002: ("rdna1", "rdna2", "rdna3", "rdna4"),
    0x13B5: ("valhall",),
    0x5143: ("adreno",),
    0x10005: ("llvmpipe",),
}
NAMES = (*(name for family in _FAMILIES.values() for name in family), BASELINE)

_TIMEOUT_S = 60


@dataclass(frozen=True)
class VulkanTarget(Target):
    chip: str
    architecture: str = "vulkan"

    @property
    def backend(self) -> str:
        return "vulkan"

    @property
    def name(self) -> str:
        return self.chip

    @property
    def rank(self) -> int:
        return int(self.chip != BASELINE)

    @property
    def compiler_flags(self) -> tuple[str, ...]:
        return "--iree-hal-target-device=vulkan", f"--iree-vulkan-target={self.chip}"

    def why_not_here(self, index: int | None = None) -> str | None:
        """IREE's code assumes its family's subgroup size, and would be silently wrong on another."""
        try:
            gpu = pick(gpus(), index)
        except NoDeviceError as error:
            return error.reason
        is_kin = self.chip == BASELINE or any({self.chip, gpu.target.name} <= {*own} for own in _FAMILIES.values())
        return None if is_kin else f"it is built for {self.name}, and the device is {gpu}"


def named(name: str) -> VulkanTarget | None:
    return VulkanTarget(name) if name in NAMES else None


@functools.cache
def gpus() -> tuple[Gpu, ...]:
    """From a child process, which a broken driver may take down."""
    command = [str(toolchain.runtime_tool("iree-run-module")), "--dump_devices=vulkan"]
    try:
        report = child.run(command, b"", _TIMEOUT_S).stdout
    except subprocess.TimeoutExpired:
        report = ""
    if not (found := read_report(report)):
        raise NoDeviceError(
            "There is no Vulkan device.\n"
            "Install your GPU's driver or mesa-vulkan-drivers, or use --target to build for another machine."
        )
    return found


def read_report(report: str) -> tuple[Gpu, ...]:
    entries = re.findall(r"^name: (.*)\npath: (.*)\napi: .*\ntype: (.*)\nvendor_id: (\w+)$", report, re.MULTILINE)
    return tuple(
        Gpu(index, name, VulkanTarget(_FAMILIES.get(int(vendor, 16), (BASELINE,))[0]), path, is_emulated=kind == "cpu")
        for index, (name, path, kind, vendor) in enumerate(entries)
    )
