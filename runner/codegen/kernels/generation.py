"""Turns fused ops into executables, with the generators of the target's back end."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from torch.fx import Node

from runner.codegen.kernels import cpu, vulkan
from runner.codegen.kernels.cuda import executables as cuda
from runner.codegen.kernels.cuda import launches
from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.executable import Executable, KernelKey
from runner.codegen.kernels.vulkan.shader import Shader
from runner.core.schedules import Knobs
from runner.core.targets.cpu import CpuTarget
from runner.core.targets.cuda import CudaTarget
from runner.core.targets.target import Target
from runner.graph.ops.fused import FusedOp


def keys_in(nodes: Iterable[Node], target: Target, gemm_dtype: str) -> dict[str, KernelKey]:
    """Returns the key of each node that calls a kernel, by the node's name."""
    return {node.name: KernelKey.of(node, target, gemm_dtype) for node in nodes if isinstance(node.target, FusedOp)}


def names_of(keys: Iterable[KernelKey]) -> dict[KernelKey, str]:
    return {key: f"{key.op.__name__}_{number}" for number, key in enumerate(dict.fromkeys(keys))}


def generate(names: Mapping[KernelKey, str], target: Target) -> dict[KernelKey, Executable]:
    if isinstance(target, CudaTarget):
        return cuda.generate(names, target)
    return {key: _emit(key, name, target, Knobs(key.config)) for key, name in names.items()}


def knobs_of(key: KernelKey, target: Target) -> Knobs:
    outline(key, target, knobs := Knobs())
    return knobs


def outline(key: KernelKey, target: Target, knobs: Knobs) -> str:
    """Returns text that determines the kernel, without running a compiler."""
    if isinstance(target, CudaTarget):
        return repr(launches.of(key, target, knobs))
    return _emit(key, "outline", target, knobs).text


def _emit(key: KernelKey, name: str, target: Target, knobs: Knobs) -> Executable:
    """Returns a `stream.executable` that computes the op. It has one export, with the same name as itself."""
    if isinstance(target, CpuTarget):
        kernel = Kernel(target.vector_unit.lanes, knobs, key.dtypes)
        cpu.GENERATORS[type(key.op)](kernel, key.op, target.vector_unit)
    else:
        kernel = Shader(knobs, is_aligned=key.is_aligned)
        vulkan.GENERATORS[type(key.op)](kernel, key.op)
    return kernel.executable(name)
