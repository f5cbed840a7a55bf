"""Fills every kernel's result and scratch with NaN before it runs.

Unwritten memory otherwise holds whatever was there, which may be the right answer of an earlier call.
"""

import math

import torch
from iree.compiler import ir
from iree.compiler.dialects import flow

from runner.codegen import lowering
from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.vulkan.shader import Shader
from runner.graph.nodes import value


def poison(monkeypatch):
    dispatch, scratch, shared = lowering._Importer._dispatch, Kernel.scratch, Shader.shared

    def into_nan(importer, node, executable):
        """The result is bound last, so a last operand that is tied to it takes the same binding."""
        plain = dispatch(importer, node, executable).owner.opview
        fillers = {torch.float32: "0x7FC00000 : f32", torch.bfloat16: "0x7FC0 : bf16", torch.int32: "-1 : i32"}
        number = ir.Attribute.parse(fillers.get(value(node).dtype, "-1 : i8"))
        scalar = ir.Operation.create("arith.constant", [number.type], attributes={"value": number}).result
        sizes = [*plain.result_dims]
        filled = flow.TensorSplatOp(plain.result.type, scalar, sizes).result
        arguments, tie = [*plain.arguments, filled], ir.IntegerAttr.get(ir.IndexType.get(), len(plain.arguments))
        return flow.DispatchOp(
            [filled.type], plain.workload, plain.entry_points, arguments, [*plain.argument_dims, *sizes], sizes,
            tied_operands=ir.ArrayAttr.get([tie]),
        ).result  # fmt: skip

    def scratch_of_nan(k, size):
        buffer = scratch(k, size)
        with k.loop(0, size, k.lanes) as start:
            buffer.store(start, k.vector(math.nan))
        return buffer

    def shared_of_nan(k, vectors):
        memory = shared(k, vectors)
        k.barrier()
        with k.loop(0, vectors) as n:
            memory[n] = k.vector(math.nan)
        k.barrier()
        return memory

    monkeypatch.setattr(lowering._Importer, "_dispatch", into_nan)
    monkeypatch.setattr(Kernel, "scratch", scratch_of_nan)
    monkeypatch.setattr(Shader, "shared", shared_of_nan)
