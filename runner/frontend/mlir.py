"""Reads an MLIR module, as text or bytecode, in any dialect that IREE takes as input."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from runner.core.interface import userfiles
from runner.core.interface.arrays import Array
from runner.core.interface.dtypes import DTYPES
from runner.core.interface.signature import TensorSpec
from runner.core.interface.sizes import Dimension, Size, Sizes
from runner.core.options.table import Options
from runner.errors import ModelError, UsageError
from runner.frontend.arguments import Arguments
from runner.frontend.mlir_program import MlirProgram
from runner.frontend.source import FileSource
from tank.store import Store

if TYPE_CHECKING:
    from runner.frontend.ports import Example, Port

_ENTRY_POINT = "main"
_SCOPE = "model"
_WEIGHTS = "weights.safetensors"

_BUILTIN_TENSOR = re.compile(r"tensor<(?P<sizes>(?:(?:\d+|\?)x)*)(?P<element>\w+|complex<f32>)>")
_TORCH_TENSOR = re.compile(r"!torch\.vtensor<\[(?P<sizes>[\d?,]*)\],(?P<element>\w+|complex<f32>)>")
_PARAMETER = re.compile(r'(#(?:flow|stream)\.parameter\.named<)(?:"[^"]*"::)?"([^"]*)"> : (tensor<[^ ,}\n]*>)')
_ELEMENTS = {"i1": "bool", "bf16": "bfloat16", "complex<f32>": "complex64"}
_KINDS = {"f": "float", "i": "int", "si": "int", "ui": "uint"}


class MlirSource(FileSource):
    def identity(self, store: Store) -> dict[str, Any]:
        weights = self.path.with_name(_WEIGHTS)
        return {"mlir": store.hash(self.path).sha256, "weights": weights.is_file() and store.hash(weights).sha256}

    def capture(self, arguments: Arguments, options: Options) -> MlirProgram:
        from runner.frontend.ports import Port, example_for, signature_of

        text, takes, gives = self._read()
        ports = [Port(f"arg{n}", dtype, shape) for n, (shape, dtype) in enumerate(takes)]
        if arguments.is_empty and not (options.inputs or options.input_shape):
            _require_guessable(ports)
        example = example_for(ports, arguments, options)
        inputs, sizes = _inputs(ports, example)
        names = ["output"] if len(gives) == 1 else [f"output{n}" for n in range(len(gives))]
        outputs = [TensorSpec(name, *kind) for name, kind in zip(names, gives, strict=True)]
        signature = replace(signature_of(inputs, outputs, {}), sizes=sizes)
        # Whatever scope the module names, its parameters come from the one file.
        text = _PARAMETER.sub(rf'\1"{_SCOPE}"::"\2"> : \3', text)
        return MlirProgram(text, signature, [*example.arrays.values()], None, self._weights(text))

    def _read(self) -> tuple[str, list[tuple[tuple[Size, ...], str]], list[tuple[tuple[Size, ...], str]]]:
        """Returns the module's text with its entry point renamed `main`, and that function's input and output types."""
        from iree.compiler import ir

        try:
            content = self.path.read_bytes()
        except OSError as error:
            raise UsageError(f"Cannot read {self.path}: {error.strerror}.") from error
        with ir.Context() as context:
            context.enable_multithreading(False)  # Its pool would outlive the build in the user's process.
            try:
                module = ir.Module.parse(content)
            except ir.MLIRError as error:
                cause = re.sub(r'^error: ("-":|unknown: )?', "", str(error).partition("\n")[2].partition("\n")[0])
                raise UsageError(
                    f"{self.path} is not MLIR that this IREE reads: {cause[:300]}\n"
                    "Check that the file is whole. MLIR's syntax changes, so export an old one again."
                ) from error
            function = self._entry_point(module)
            kind = ir.TypeAttr(function.attributes["function_type"]).value
            takes, gives = ([_tensor_type(str(item)) for item in side] for side in (kind.inputs, kind.results))
            if not gives:
                raise ModelError(f"The function in {self.path} returns nothing.\nReturn its results as tensors.")
            if function.attributes["sym_name"].value != _ENTRY_POINT:
                for other in _functions(module):
                    if other.attributes["sym_name"].value == _ENTRY_POINT:
                        _rename(other, f"{_ENTRY_POINT}.private", module)
                _rename(function, _ENTRY_POINT, module)
            return module.operation.get_asm(), takes, gives

    def _entry_point(self, module: Any) -> Any:
        public = {
            function.attributes["sym_name"].value: function
            for function in _functions(module)
            if "sym_visibility" not in function.attributes or function.attributes["sym_visibility"].value == "public"
        }
        if len(public) == 1:
            return next(iter(public.values()))
        if _ENTRY_POINT not in public:
            found = f"the public functions {', '.join(public)}" if public else "no public function"
            raise UsageError(f"{self.path} has {found}.\nLeave just one public, or name the one to run `main`.")
        return public[_ENTRY_POINT]

    def _weights(self, text: str) -> dict[str, Array]:
        """Loads the module's parameters and checks their shapes and dtypes, which IREE does not."""
        wanted = {name: _tensor_type(kind) for _, name, kind in _PARAMETER.findall(text)}
        if not wanted:
            return {}
        if not (path := self.path.with_name(_WEIGHTS)).is_file():
            raise UsageError(f"{self.path} names parameters, and there is no {path}.\nSave them there, by those names.")
        _, stored = userfiles.read(path)
        for name, (shape, dtype) in wanted.items():
            if name not in stored:
                raise UsageError(f"{path} lacks the parameter `{name}`.\nUse the weights that go with the module.")
            # MLIR's integers need not say whether they have a sign.
            if (stored[name].shape, stored[name].dtype.name.removeprefix("u")) != (shape, dtype.removeprefix("u")):
                raise UsageError(
                    f"{path} has {TensorSpec.of(name, stored[name])}, where the module wants {dtype}{list(shape)}.\n"
                    "Use the weights that go with the module."
                )
        return {name: stored[name] for name in wanted}


def _functions(module: Any) -> Iterator[Any]:
    return (op for op in module.body.operations if op.operation.name in ("func.func", "util.func"))


def _rename(function: Any, name: str, module: Any) -> None:
    from iree.compiler import ir

    for user in module.body.operations:
        ir.SymbolTable.replace_all_symbol_uses(function.attributes["sym_name"].value, name, user)
    ir.SymbolTable.set_symbol_name(function, name)


def _tensor_type(text: str) -> tuple[tuple[Size, ...], str]:
    if match := _BUILTIN_TENSOR.fullmatch(text) or _TORCH_TENSOR.fullmatch(text):
        kind = match["element"].rstrip("0123456789")
        dtype = _ELEMENTS.get(match["element"]) or _KINDS.get(kind, "") + match["element"].removeprefix(kind)
        if dtype in DTYPES:
            return tuple(size if size == "?" else int(size) for size in re.findall(r"\d+|\?", match["sizes"])), dtype
    raise ModelError(
        f"The module takes or gives {text}, which cannot pass into or out of a compiled model.\n"
        "Use tensors of known rank and of an ordinary dtype."
    )


def _require_guessable(ports: Sequence[Port]) -> None:
    """Raises if any size but the batch is unknown. With no reference to run, a wrong guess would go unnoticed."""
    for port in ports:
        if "?" in (port.shape or ())[1:]:
            raise UsageError(f"The module does not tell the shape of `{port.name}`.\nGive --input-shape or --inputs.")


def _inputs(ports: Sequence[Port], example: Example) -> tuple[list[TensorSpec], Sizes]:
    """Names the `?` sizes. MLIR does not say which must agree, so those that are equal in the example must stay so."""
    names: dict[int, str] = {}
    specs = []
    for port, array in zip(ports, example.arrays.values(), strict=True):
        shape = [
            names.setdefault(actual, f"size{len(names)}") if size == "?" else size
            for size, actual in zip(port.shape or (), array.shape, strict=True)
        ]
        specs.append(TensorSpec(port.name, tuple(shape), port.dtype))
    return specs, Sizes(tuple(Dimension(name, low=min(size, 1)) for size, name in names.items()))
