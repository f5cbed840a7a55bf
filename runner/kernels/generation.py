"""From fused ops to executables, by the generators of the target's back end."""

from __future__ import annotations

from collections.abc import Sequence

from runner.kernels import cpu, vulkan
from runner.kernels.cuda import executables as cuda
from runner.kernels.executable import Executable, Use
from runner.targets.cpu import CpuTarget
from runner.targets.cuda import CudaTarget
from runner.targets.target import Target


def generate(uses: Sequence[Use], target: Target) -> dict[Use, Executable]:
    names = {use: f"{use.op.__name__}_{number}" for number, use in enumerate(uses)}
    if isinstance(target, CudaTarget):
        return cuda.generate(names, target)
    if isinstance(target, CpuTarget):
        return {use: cpu.generate(use.op, name, target.vector_unit) for use, name in names.items()}
    return {use: vulkan.generate(use, name) for use, name in names.items()}
