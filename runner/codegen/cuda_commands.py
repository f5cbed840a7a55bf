"""Extracts a cuda program's list of commands from IREE's HAL dialect, where its memory and its order are planned."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from flatbuffers.number_types import Uint32Flags
from flatbuffers.table import Table
from iree.compiler import ir

from runner.runtime.artifact import ENTRY_POINT, WEIGHTS_SCOPE
from runner.runtime.cuda import commands as c

# These ops have nothing to do when commands run in order on one stream, and the signature checks the inputs.
# fmt: off
_IGNORED_OPS = frozenset((
    "hal.buffer.assert", "hal.buffer_usage", "hal.buffer_view.assert", "hal.command_buffer.execution_barrier",
    "hal.command_buffer.finalize", "hal.device.allocator", "hal.device.queue.barrier", "hal.device.queue.dealloca",
    "hal.element_type", "hal.encoding_type", "hal.executable.lookup.function", "hal.fence.await", "hal.fence.create",
    "hal.fence.join", "hal.memory_type", "util.null",
))
# fmt: on
_COMPARISONS = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
_INDEX_BITS = 64
# The slots of the fields in IREE's ExecutableDef, ModuleDef and ExportDef. A table's nth field has slot 4 + 2 * n.
_EXPORTS, _MODULES = 4, 6
_PTX_IMAGE = 4
_MODULE, _KERNEL_NAME, _BLOCK_DIMS, _SHARED_BYTES = 4, 6, 8, 10


class _NotStraightLineError(Exception):
    """Raised when the program branches, keeps state, reads device memory, or has an op that is not known here."""


def with_commands(hal: str) -> str:
    """Returns the module with its commands as an attribute of its entry point, if they form a straight-line list."""
    with ir.Context() as context:
        context.enable_multithreading(False)
        module = ir.Module.parse(hal)
        symbols = {op.attributes["sym_name"].value: op for op in module.body.operations if "sym_name" in op.attributes}
        try:
            commands = _CommandReader(module, symbols).read(symbols[ENTRY_POINT])
        except (_NotStraightLineError, KeyError):
            return hal
        attributes = symbols[ENTRY_POINT].attributes
        reflection = {item.name: item.attr for item in attributes["iree.reflection"]}
        reflection[c.ATTRIBUTE] = ir.StringAttr.get(commands.encode())
        attributes["iree.reflection"] = ir.DictAttr.get(reflection)
        return str(module.operation.get_asm())


class _CommandReader:
    """Translates a function's HAL ops into commands. Using a value that it could not translate raises KeyError."""

    def __init__(self, module: Any, symbols: dict[str, Any]) -> None:
        self._symbols, self._out = symbols, c.Commands()
        self._numbers: dict[Any, c.Number] = {}
        self._buffers: dict[Any, int] = {}
        self._views: dict[Any, c.ResultTensor] = {}
        self._recorded: dict[Any, list[c.Command]] = {}
        self._kernels: dict[tuple[str, str], int] = {}
        self._weights = dict(_weights(module))

    def read(self, function: Any) -> c.Commands:
        if len(blocks := function.regions[0].blocks) > 1:
            raise _NotStraightLineError
        self._arguments = list(blocks[0].arguments)
        for op in blocks[0].operations:
            self._read(op.operation)
        return self._out

    def _read(self, op: Any) -> None:
        operands = list(op.operands)
        match op.name:
            case "arith.constant" if isinstance(op.attributes["value"], ir.IntegerAttr | ir.BoolAttr):
                self._numbers[op.result] = self._number(c.signed(int(op.attributes["value"].value), _bits(op.result)))
            case "hal.buffer_view.dim":
                axis = op.attributes["index"].value
                self._numbers[op.result] = self._number(c.InputDimension(self._input(operands[0]), axis))
            case "hal.buffer_view.buffer":
                self._buffers[op.result] = self._buffer(c.DeviceBuffer("input", self._input(operands[0])))
            case "util.global.load":
                if name := self._weights.get(op.attributes["global"].value):
                    self._buffers[op.result] = self._buffer(c.DeviceBuffer("weight", name))
            case "hal.device.queue.alloca":
                self._buffers[op.result] = self._buffer(c.DeviceBuffer("scratch", self._numbers[operands[-1]]))
            case "hal.command_buffer.create":
                self._recorded[op.result] = []
            case "hal.command_buffer.dispatch":
                self._recorded[operands[0]].append(self._dispatch(op))
            case "hal.command_buffer.copy_buffer":
                self._recorded[operands[0]].append(self._copy(operands[1:]))
            case "hal.command_buffer.fill_buffer":
                self._recorded[operands[0]].append(self._fill(operands[1:]))
            case "hal.device.queue.copy":
                self._out.commands.append(self._copy(operands[4:]))
            case "hal.device.queue.fill":
                self._out.commands.append(self._fill(operands[4:]))
            case "hal.device.queue.execute":
                self._out.commands += self._recorded[operands[4]]
            case "hal.buffer_view.create":
                size, *shape = self._all([operands[2], *operands[5:]])
                self._views[op.result] = c.ResultTensor(self._place(*operands[:2]), size, tuple(shape))
            case "cf.assert":
                self._out.conditions[self._numbers[operands[0]]] = op.attributes["msg"].value
            case "util.return":
                self._out.results = [self._result(value) for value in operands]
            case "util.status.check_ok" if _defining_op(operands[0]).name == "hal.fence.await":
                pass
            case name if name not in _IGNORED_OPS:
                self._numbers[op.result] = self._arithmetic(op, operands)

    def _arithmetic(self, op: Any, operands: Sequence[Any]) -> c.Number:
        name = op.name.partition(".")[2]
        name = _COMPARISONS[op.attributes["predicate"].value] if name == "cmpi" else name
        if name not in c.OPERATIONS:
            raise _NotStraightLineError
        return self._number(c.Operation(name, self._all(operands), _bits(operands[-1]), _bits(op.result)))

    def _dispatch(self, op: Any) -> c.KernelLaunch:
        _, _, (function,), x, y, z, constants, buffers, offsets, _ = _operand_groups(op)
        executable, _, name = _defining_op(function).attributes["entry_point"].value
        if (executable, name) not in self._kernels:
            self._read_executable(executable)
        places = tuple(map(self._place, buffers, offsets))
        return c.KernelLaunch(places, self._kernels[executable, name], self._all([*x, *y, *z]), self._all(constants))

    def _copy(self, operands: Sequence[Any]) -> c.Copy:
        return c.Copy((self._place(*operands[:2]), self._place(*operands[2:4])), self._numbers[operands[4]])

    def _fill(self, operands: Sequence[Any]) -> c.Fill:
        size, pattern = self._all(operands[2:4])
        return c.Fill((self._place(*operands[:2]),), size, pattern, _bits(operands[3]))

    def _result(self, value: Any) -> c.ResultTensor:
        """Returns a result's location. An input or a weight is first copied, since the caller may write to a result."""
        out, zero = self._out, self._number(0)
        result = self._views[value] if value in self._views else self._whole_input(self._input(value))
        if (buffer := out.buffers[result.place.buffer]).kind in ("scratch", "results"):
            out.buffers[result.place.buffer] = c.DeviceBuffer("results", buffer.which)
            return result
        place = c.BufferOffset(self._buffer(c.DeviceBuffer("results", result.size)), zero)
        out.commands.append(c.Copy((result.place, place), result.size))
        return c.ResultTensor(place, result.size, result.shape)

    def _whole_input(self, position: int) -> c.ResultTensor:
        """Describes an input as a result. Its type comes from IREE's check of it, which an unread input lacks."""
        users = (use.owner.operation for use in self._arguments[position].uses)
        if not (check := next((op for op in users if op.name == "hal.buffer_view.assert"), None)):
            raise _NotStraightLineError
        _, element, _, *shape = check.operands
        size = self._number(max(1, _element_bits(_defining_op(element).attributes["type"].value) // 8))
        for length in self._all(shape):
            size = self._number(c.Operation("muli", (size, length), _INDEX_BITS, _INDEX_BITS))
        place = c.BufferOffset(self._buffer(c.DeviceBuffer("input", position)), self._number(0))
        return c.ResultTensor(place, size, self._all(shape))

    def _read_executable(self, symbol: str) -> None:
        """Reads kernels and PTX from a FlatBuffer of IREE's cuda_executable_def.fbs, which follows a 64-byte header."""
        (binary,) = (op for op in self._symbols[symbol].regions[0].blocks[0].operations if "data" in op.attributes)
        data, out = bytes(memoryview(binary.attributes["data"]))[64:], self._out
        root = Table(data, Table(data, 0).Indirect(0))
        for export in _tables(root, _EXPORTS):
            name, module = _string(export, _KERNEL_NAME), len(out.modules) + export.GetSlot(_MODULE, 0, Uint32Flags)
            x, y, z = export.GetArrayAsNumpy(Uint32Flags, export.Pos + export.Offset(_BLOCK_DIMS), 3).tolist()
            self._kernels[symbol, name] = len(out.kernels)
            out.kernels.append(c.CudaKernel(module, name, (x, y, z), export.GetSlot(_SHARED_BYTES, 0, Uint32Flags)))
        out.modules += [_string(module, _PTX_IMAGE) for module in _tables(root, _MODULES)]

    def _input(self, value: Any) -> int:
        if value not in self._arguments:
            raise _NotStraightLineError
        return self._arguments.index(value)

    def _number(self, step: int | c.InputDimension | c.Operation) -> c.Number:
        self._out.arithmetic.append(step)
        return len(self._out.arithmetic) - 1

    def _buffer(self, buffer: c.DeviceBuffer) -> int:
        self._out.buffers.append(buffer)
        return len(self._out.buffers) - 1

    def _place(self, buffer: Any, offset: Any) -> c.BufferOffset:
        return c.BufferOffset(self._buffers[buffer], self._numbers[offset])

    def _all(self, values: Sequence[Any]) -> tuple[c.Number, ...]:
        return tuple(self._numbers[value] for value in values)


def _weights(module: Any) -> Iterator[tuple[str, str]]:
    """Yields each global that holds a whole weight, with the weight's name. Commands cannot use other globals."""
    for initializer in (op for op in module.body.operations if op.operation.name == "util.initializer"):
        for op in (op.operation for block in initializer.regions[0].blocks for op in block.operations):
            if op.name == "util.global.store" and _defining_op(stored := op.operands[0]).name == "io_parameters.load":
                load, n = _defining_op(stored), stored.result_number
                scope, keys, offsets = _operand_groups(load)[4:7]
                if (_literal(*scope), _literal(offsets[n])) == (WEIGHTS_SCOPE, 0):
                    yield op.attributes["global"].value, _literal(keys[n])


def _tables(table: Table, slot: int) -> list[Table]:
    start, length = table.Vector(table.Offset(slot)), table.VectorLen(table.Offset(slot))
    return [Table(table.Bytes, table.Indirect(start + 4 * n)) for n in range(length)]


def _string(table: Table, slot: int) -> str:
    return str(table.String(table.Pos + table.Offset(slot)), "utf-8")


def _operand_groups(op: Any) -> list[list[Any]]:
    operands = iter(op.operands)
    return [[next(operands) for _ in range(count)] for count in op.attributes["operandSegmentSizes"]]


def _defining_op(value: Any) -> Any:
    return (value.owner if isinstance(value, ir.OpResult) else value.owner.owner).operation


def _literal(value: Any) -> Any:
    return _defining_op(value).attributes["value"].value


def _bits(value: Any) -> int:
    return _element_bits(value.type)


def _element_bits(kind: Any) -> int:
    if isinstance(kind, ir.ComplexType):
        return 2 * _element_bits(kind.element_type)
    return _INDEX_BITS if isinstance(kind, ir.IndexType) else int(kind.width)
