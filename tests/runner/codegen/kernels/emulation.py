"""Runs the kernels of any CPU target on this host, with each instruction that they name written out in plain MLIR.

The meanings are those of Intel's and Arm's manuals. All else about a kernel, its addresses included, stays as it is.
"""

import contextlib
import re
from dataclasses import replace
from unittest import mock

from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.integers import IntVector
from runner.codegen.kernels.values import Vector
from runner.core.targets.cpu import CpuTarget, VectorUnit

# Each has its operands' element, whether the first is unsigned, and how many products make one result.
DOTS = {
    "dpbusd": ("i8", True, 4),
    "sdot": ("i8", False, 4),
    "dpwssd": ("i16", False, 2),
    r"pmadd\.wd|pmaddw\.d": ("i16", False, 2),
    r"pmadd\.ub|pmaddubs": ("i8", True, 2),
    "dpbf16": ("bf16", False, 2),
}


@contextlib.contextmanager
def emulating(unit: VectorUnit):
    with (
        mock.patch.object(CpuTarget, "vector_unit", unit),
        mock.patch.multiple(
            Kernel,
            intrinsic=_intrinsic,
            in_place=lambda k, instruction, acc, *operands: _intrinsic(k, instruction, acc, acc, *operands),
            assembly=_amx,
            pinned=lambda k, register: register,
            narrow=_narrow,
        ),
    ):
        yield


def running(target):
    """Returns a context in which builds have the target's kernels, with its real instructions if this host has them."""
    is_native = not target.why_not_here()
    return (
        mock.patch("runner.core.targets.cpu.host_level", return_value=target)
        if is_native
        else emulating(target.vector_unit)
    )


def _narrow(k, vector, element):
    return (
        vector.name
        if element == "f32"
        else k.op(f"arith.truncf {vector} : {vector.type} to vector<{k.lanes}x{element}>")
    )


def _intrinsic(k, name, like, *operands):
    if "psign" in name:
        x, signs = operands
        zero, mask = IntVector.filled(k, 0, 8), x.type.replace("i8", "i1")
        for test, other in (("slt", k.op(f"arith.subi {zero}, {x} : {x.type}")), ("eq", zero)):
            holds = k.op(f"arith.cmpi {test}, {signs}, {zero} : {like.type}")
            x = k.op(f"arith.select {holds}, {other}, {x} : {mask}, {like.type}")
        return replace(like, name=x)
    element, is_unsigned, group = next(own for pattern, own in DOTS.items() if re.search(pattern, name))
    count, (wide, kind) = k.lanes * (4 if element == "i8" else 2), ("f32", "f") if element == "bf16" else ("i32", "i")
    terms, sums = f"vector<{count}x{wide}>", f"vector<{count // group}x{wide}>"

    def widened(register, op):
        elements = k.op(f"llvm.bitcast {register} : {register.type} to vector<{count}x{element}>")
        return k.op(f"arith.{'extf' if kind == 'f' else op} {elements} : vector<{count}x{element}> to {terms}")

    *acc, a, b = operands
    products = k.op(
        f"arith.mul{kind} {widened(a, 'extui' if is_unsigned else 'extsi')}, {widened(b, 'extsi')} : {terms}"
    )
    total, *rest = [
        k.op(f"vector.shuffle {products}, {products} {[*range(n, count, group)]} : {terms}, {terms}")
        for n in range(group)
    ]
    for term in (*rest, *acc):
        total = k.op(f"arith.add{kind} {total}, {term} : {sums}")
    if sums != like.type:
        for op, bound in (("maxsi", -(2**15)), ("minsi", 2**15 - 1)):
            total = k.op(f"arith.{op} {total}, {k.constant(f'dense<{bound}>', sums)} : {sums}")
        total = k.op(f"arith.trunci {total} : {sums} to {like.type}")
    return replace(like, name=total)


def _amx(k, text, *numbers, clobbers=()):
    """Keeps the eight tiles in scratch memory. Each has 16 rows of 64 bytes."""
    if "ldtilecfg" in text:
        k.tiles = k.scratch(8 * 256)
        return
    name, tiles = text.split()[0], [256 * int(number) for number in re.findall(r"%tmm(\d)", text)]
    with k.loop(0, 16) as row:
        if name == "tilezero":
            k.tiles.store(tiles[0] + row * 16, k.vector(0.0))
        elif name in ("tileloadd", "tilestored"):
            address = k.op(f"arith.index_cast {k.index(numbers[0] + row * numbers[1])} : index to i64")
            pointer, at = k.op(f"llvm.inttoptr {address} : i64 to !llvm.ptr"), tiles[0] + row * 16
            where = f"{pointer} <{{alignment = 1 : i64}}>"
            if name == "tileloadd":
                k.tiles.store(at, Vector(k, k.op(f"llvm.load volatile {where} : !llvm.ptr -> {k.vector_type}")))
            else:
                k.line(f"llvm.store volatile {k.tiles.load(at)}, {where} : {k.vector_type}, !llvm.ptr")
        else:
            b, a, c = tiles
            acc = [k.bitcast(k.tiles.load(c + row * 16), (Vector if "bf16" in name else IntVector)(k, ""))]
            with k.loop(0, 16, carry=acc) as step:
                acc[0] = _intrinsic(
                    k, name, acc[0], acc[0], k.tiles.broadcast(a + row * 16 + step), k.tiles.load(b + step * 16)
                )
            k.tiles.store(c + row * 16, k.bitcast(acc[0], Vector(k, "")))
    k.line('llvm.inline_asm has_side_effects "", "~{memory}" : () -> ()')
