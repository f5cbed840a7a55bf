"""From fused ops to executables, by the generators of the target's back end."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from torch.fx import Graph

from runner.codegen.kernels import cpu, vulkan
from runner.codegen.kernels.cuda import executables as cuda
from runner.codegen.kernels.cuda import launches
from runner.codegen.kernels.executable import Executable, KernelKey
from runner.core.schedules import Knobs
from runner.core.targets.cpu import CpuTarget
from runner.core.targets.cuda import CudaTarget
from runner.core.targets.target import Target
from runner.graph.ops.fused import FusedOp


def keys_in(graph: Graph, target: Target, gemm_dtype: str) -> dict[str, KernelKey]:
    """By the name of each node that calls a kernel."""
    return {
        node.name: KernelKey.of(node, target, gemm_dtype) for node in graph.nodes if isinstance(node.target, FusedOp)
    }


def names_of(uses: Iterable[KernelKey]) -> dict[KernelKey, str]:
    return {use: f"{use.op.__name__}_{number}" for number, use in enumerate(dict.fromkeys(uses))}


def generate(names: Mapping[KernelKey, str], target: Target) -> dict[KernelKey, Executable]:
    if isinstance(target, CudaTarget):
        return cuda.generate(names, target)
    return {use: _emit(use, name, target, Knobs(use.choice)) for use, name in names.items()}


def knobs_of(use: KernelKey, target: Target) -> Knobs:
    outline(use, target, knobs := Knobs())
    return knobs


def outline(use: KernelKey, target: Target, knobs: Knobs) -> str:
    """Text that settles the kernel, and takes no compiler to make."""
    if isinstance(target, CudaTarget):
        return repr(launches.of(use, target, knobs))
    return _emit(use, "outline", target, knobs).text


def _emit(use: KernelKey, name: str, target: Target, knobs: Knobs) -> Executable:
    if isinstance(target, CpuTarget):
        return cpu.generate(use.op, name, target.vector_unit, knobs)
    return vulkan.generate(use, name, knobs)
