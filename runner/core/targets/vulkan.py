"""Finds Vulkan devices through IREE's runtime, and defines their targets."""

from __future__ import annotations

import functools
import re
import subprocess
from dataclasses import dataclass, replace

from runner.core import process, toolchain
from runner.core.targets.gpu import Gpu, NoDeviceError, pick
from runner.core.targets.target import Target

BASELINE = "vp_android_baseline_2022"
"""This target runs on any device, because its code has no subgroup operations."""


@dataclass(frozen=True)
class _Family:
    chips: tuple[str, ...]
    """IREE has these targets for the vendor's devices. We choose the first, which runs on them all."""
    default_subgroup_size: int
    """Most of the vendor's devices report this size."""
    assumed_subgroup_size: int
    """IREE compiles for this size unless it is told otherwise."""


_FAMILIES = {
    0x10DE: _Family(("pascal", "volta", "turing", "ampere", "ada"), 32, 32),
    0x1002: _Family(("rdna1", "rdna2", "rdna3", "rdna4"), 64, 32),
    0x13B5: _Family(("valhall",), 16, 16),
    0x5143: _Family(("adreno",), 64, 64),
    0x10005: _Family(("llvmpipe",), 8, 8),
}
"""The keys are PCI vendor ids."""
_FAMILY_OF = {chip: family for family in _FAMILIES.values() for chip in family.chips}
NAMES = (*_FAMILY_OF, BASELINE)
TARGET_FLAGS = ("--iree-hal-target-device=", "--iree-vulkan-target=", "--iree-vulkan-target-features=")
"""Each of a target's compiler flags begins with one of these."""

_TIMEOUT_S = 60


@dataclass(frozen=True)
class VulkanTarget(Target):
    chip: str
    architecture: str = "vulkan"
    subgroup_size: int | None = None
    """The size is None for the baseline, and in older artifacts, which were compiled for the size IREE assumes."""
    backend = "vulkan"

    @property
    def name(self) -> str:
        is_default = self.chip == BASELINE or self.lanes == _FAMILY_OF[self.chip].default_subgroup_size
        return self.chip if is_default else f"{self.chip}-w{self.lanes}"

    @property
    def lanes(self) -> int | None:
        """Returns the subgroup size that the code is compiled for."""
        return None if self.chip == BASELINE else self.subgroup_size or _FAMILY_OF[self.chip].assumed_subgroup_size

    @property
    def rank(self) -> int:
        return int(self.chip != BASELINE)

    @property
    def compiler_flags(self) -> tuple[str, ...]:
        """Returns the flags for iree-compile. No flag sets a subgroup size, so it takes a whole device description."""
        by_name = "--iree-hal-target-device=vulkan", f"--iree-vulkan-target={self.chip}"
        if self.chip == BASELINE:
            # Its shaders would be SPIR-V 1.3, which lacks a decoration that they have. See `codegen.spirv`.
            return *by_name, "--iree-vulkan-target-features=spirv:v1.4,cap:Shader"
        stock = _description(by_name)
        device = re.sub(r"(?<=subgroup_size_choices = )\[.*?\]", f"[{self.lanes}]", stock)
        # IREE's shaders with cooperative matrices do not declare Vulkan's memory model. `spirv-val` rejects them, and
        # they fail on an H100, so no target has cooperative matrices.
        device = re.sub(r"mma = \[.*?\], ", "", device)
        return by_name if device == stock else (f"--iree-hal-target-device={device}",)

    def why_not_here(self, index: int | None = None) -> str | None:
        """Returns why the device cannot run this target. IREE's reductions assume a subgroup size without asking.

        They give wrong answers on a device with another size, and `iree-run-module` does not check.
        """
        try:
            gpu = pick(gpus(), index)
        except NoDeviceError as error:
            return error.reason
        fits = self.chip == BASELINE or self._subgroup_size_of(gpu) == self.lanes
        return None if fits else f"it is built for {self.name}, and the device is {gpu}"

    def resized(self, index: int | None) -> VulkanTarget | None:
        """Returns this target with the local device's subgroup size, if that size is all that sets the two apart."""
        try:
            size = self._subgroup_size_of(pick(gpus(), index))
        except NoDeviceError:
            return None
        return None if size in (None, self.lanes) else replace(self, subgroup_size=size)

    def _subgroup_size_of(self, gpu: Gpu) -> int | None:
        """Returns the device's subgroup size, or None if the device is not of this target's family."""
        assert isinstance(gpu.target, VulkanTarget)
        return gpu.target.lanes if _FAMILY_OF.get(gpu.target.chip) is _FAMILY_OF.get(self.chip) else None


def named(name: str) -> VulkanTarget | None:
    """Parses a target's name. A suffix, as in `rdna3-w32`, gives a subgroup size other than the family's default."""
    if name == BASELINE:
        return VulkanTarget(name)
    found = re.fullmatch(rf"({'|'.join(_FAMILY_OF)})(?:-w(4|8|16|32|64|128))?", name)
    return found and VulkanTarget(found[1], subgroup_size=int(found[2] or _FAMILY_OF[found[1]].default_subgroup_size))


@functools.cache
def gpus() -> tuple[Gpu, ...]:
    """Lists the Vulkan devices in a child process, because a broken driver may crash whoever loads it."""
    command = [str(toolchain.runtime_tool("iree-run-module")), "--dump_devices=vulkan"]
    try:
        report = process.run(command, b"", _TIMEOUT_S).stdout
    except subprocess.TimeoutExpired:
        report = ""
    if not (found := read_report(report)):
        raise NoDeviceError(
            "There is no Vulkan device.\n"
            "Install your GPU's driver or mesa-vulkan-drivers, or use --target to build for another machine."
        )
    return found


def read_report(report: str) -> tuple[Gpu, ...]:
    found = []
    for index, entry in enumerate(re.split(r"^(?=name: )", report, flags=re.MULTILINE)[1:]):
        fields = dict(re.findall(r"^(\w+): (.*)$", entry, re.MULTILINE))
        target = VulkanTarget(BASELINE)
        if family := _FAMILIES.get(int(fields["vendor_id"], 16)):
            size = re.match(r"size=(\d+)", fields.get("subgroup", ""))
            target = VulkanTarget(family.chips[0], subgroup_size=int(size[1]) if size else family.default_subgroup_size)
        found.append(Gpu(index, fields["name"], target, fields["path"], is_emulated=fields["type"] == "cpu"))
    return tuple(found)


@functools.cache
def _description(flags: tuple[str, ...]) -> str:
    """Compiles an empty module with these flags, and returns the attribute in which IREE describes the device."""
    command = [str(toolchain.compiler_tool("iree-compile")), "-", *flags, "--compile-to=preprocessing"]
    module = subprocess.check_output([*command, "--mlir-print-local-scope"], input="module {}", text=True)
    return module[module.index("#hal.device.target<") : module.rindex(" : !hal.device")]
