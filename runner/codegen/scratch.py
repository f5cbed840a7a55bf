"""Makes a CPU program keep its scratch memory from one call to the next.

IREE allocates that memory in every call. Its pool serves at most 64 MiB, and anything larger comes fresh from the
operating system, which must then fault in and clear every page. That can take longer than the model does. So a
larger result of a fixed size comes from the device's caching allocator, which reuses those that the caller has dropped.
"""

from __future__ import annotations

from typing import Any

from iree.compiler import ir

_ALLOCATE, _FREE = "hal.device.queue.alloca", "hal.device.queue.dealloca"
_LARGEST_IN_POOL = 64 * 2**20
# A dynamic model's scratch gets a quarter more than it needs, so that it seldom grows. Unused pages cost no memory.
_RESERVE = """
util.global private mutable @scratch.{n} : !hal.buffer
util.global private mutable @scratch.{n}.size = -1 : index
util.func private @scratch.{n}.reserve(%device: !hal.device, %type: i32, %usage: i32, %size: index) -> !hal.buffer {{
  %held = util.global.load @scratch.{n}.size : index
  %fits = arith.cmpi sle, %size, %held : index
  cf.cond_br %fits, ^done, ^grow
^grow:
  %none = util.null : !hal.buffer
  %empty = arith.constant -1 : index
  util.global.store %none, @scratch.{n} : !hal.buffer
  util.global.store %empty, @scratch.{n}.size : index
  %four = arith.constant 4 : index
  %spare = arith.divui %size, %four : index
  %larger = arith.addi %size, %spare : index
  %any = arith.constant -1 : i64
  %pool = arith.constant 0 : i64
  %forever = arith.constant -1 : i32
  %now = util.null : !hal.fence
  %ready = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
  %new = hal.device.queue.alloca<%device : !hal.device> affinity(%any) wait(%now) signal(%ready) pool(%pool)
    type(%type) usage(%usage) flags("None") : !hal.buffer{{%larger}}
  %status = hal.fence.await until([%ready]) timeout_millis(%forever) flags("None") : i32
  util.status.check_ok %status, "failed to allocate scratch memory"
  util.global.store %new, @scratch.{n} : !hal.buffer
  util.global.store %larger, @scratch.{n}.size : index
  cf.br ^done
^done:
  %buffer = util.global.load @scratch.{n} : !hal.buffer
  util.return %buffer : !hal.buffer
}}
"""


def kept(hal: str) -> str:
    """Rewrites a module in IREE's HAL dialect, so that each buffer which a call frees again is a global instead.

    A VM context runs one call at a time, and each call waits for its work. So all functions share the same globals.
    """
    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)
        module, most = ir.Module.parse(hal), 0
        for function in [op.operation for op in module.body.operations if "iree.abi.stub" in op.attributes]:
            pairs = [(op.operands[4].owner, op) for op in _ops_of(function) if op.name == _FREE]
            pairs = [(start.operation, stop) for start, stop in pairs if _is_replaceable(start, stop)]
            for n, (start, stop) in enumerate(pairs):
                _replace(start, stop, n)
            most = max(most, len(pairs))
            for op in [op for op in _ops_of(function) if _is_large_result(op)]:
                _allocate_at_once(op)
        for op in ir.Module.parse("".join(_RESERVE.format(n=n) for n in range(most))).body.operations:
            module.body.append(op.operation.clone(ip=False))
        return str(module.operation.get_asm())


def _ops_of(function: Any) -> list[Any]:
    return [op.operation for block in function.regions[0].blocks for op in block.operations]


def _made_by(value: Any, name: str) -> bool:
    return not isinstance(value.owner, ir.Block) and value.owner.operation.name == name


def _is_replaceable(start: Any, stop: Any) -> bool:
    """Tells whether a buffer was allocated by the function itself, and both ops signal fences that it has made."""
    if isinstance(start, ir.Block) or start.operation.name != _ALLOCATE:
        return False
    return all(_made_by(op.operands[3], "hal.fence.create") for op in (start, stop))


def _is_large_result(op: Any) -> bool:
    if op.name != _ALLOCATE or any(use.owner.name == _FREE for use in op.result.uses):
        return False
    signal, size = op.operands[3], op.operands[7]
    is_fixed = _made_by(signal, "hal.fence.create") and _made_by(size, "arith.constant")
    return is_fixed and bool(size.owner.attributes["value"].value > _LARGEST_IN_POOL)


def _replace(start: Any, stop: Any, number: int) -> None:
    device, _, _, _, _, kind, usage, size = start.operands
    callee = {"callee": ir.FlatSymbolRefAttr.get(f"scratch.{number}.reserve")}
    call = ir.Operation.create(
        "util.call", [start.result.type], [device, kind, usage, size], callee, ip=ir.InsertionPoint(start)
    )
    start.result.replace_all_uses_with(call.result)
    _dequeue(start)
    _dequeue(stop)


def _allocate_at_once(op: Any) -> None:
    device, affinity, _, _, _, kind, usage, size = op.operands
    with ir.InsertionPoint(op):
        allocator = ir.Operation.create("hal.device.allocator", [ir.Type.parse("!hal.allocator")], [device]).result
        buffer = ir.Operation.create(
            "hal.allocator.allocate", [op.result.type], [allocator, affinity, kind, usage, size]
        )
    op.result.replace_all_uses_with(buffer.result)
    _dequeue(op)


def _dequeue(op: Any) -> None:
    """Erases an op from the device's queue. What waited for it then waits for what it waited for."""
    wait, signal = op.operands[2], op.operands[3]
    op.erase()
    signal.replace_all_uses_with(wait)
    signal.owner.erase()
