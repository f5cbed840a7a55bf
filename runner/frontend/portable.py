"""Loads a portable program: target-independent MLIR with its weights, an example, and the original's outputs.

Ours begins with a comment that holds its signature, and is lifted back to a graph. SHARK's goes to IREE unchanged.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from runner.core.interface import tensorfile, userfiles
from runner.core.interface.arrays import Array, Run, to_numpy
from runner.core.interface.signature import Signature, TensorSpec
from runner.core.options.table import Options
from runner.errors import ModelError, UsageError
from runner.frontend.arguments import Arguments
from runner.frontend.batches import batched
from runner.frontend.mlir_program import MlirProgram
from runner.runtime.verify.compare import compare
from runner.runtime.verify.reference import UnknownAnswerError
from tank import names
from tank.store import Store

if TYPE_CHECKING:
    from runner.frontend.program import Program

_HEADER_PREFIX = "// tankrun portable program: "
# This relative error allows for another processor's rounding, even in 16 bits, but not for a different function.
_LIFTED_RTOL = 0.03


def header(signature: Signature) -> str:
    return f"{_HEADER_PREFIX}{msgspec.json.encode(signature).decode()}\n"


def is_portable(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(_HEADER_PREFIX)) == _HEADER_PREFIX.encode()
    return False


@dataclass(frozen=True)
class PortableSource:
    name: str
    files: Mapping[str, Path]
    digest: str | None = None
    """A program from the tank has its entry's digest. A loose file has none, and takes its inputs like any MLIR."""
    is_live = False

    @classmethod
    def beside(cls, program: Path) -> PortableSource:
        others = {name: program.with_name(name) for name in (names.WEIGHTS, names.INPUTS, names.GOLDENS)}
        return cls(str(program), {names.PROGRAM: program, **{n: p for n, p in others.items() if p.is_file()}})

    def identity(self, store: Store) -> dict[str, Any]:
        return {"portable": self.digest or {name: store.hash(path).sha256 for name, path in self.files.items()}}

    def capture(self, arguments: Arguments, options: Options) -> Program | MlirProgram:
        files = self.files
        inputs, goldens = (userfiles.read(files[n])[0] if n in files else [] for n in (names.INPUTS, names.GOLDENS))
        if is_portable(files[names.PROGRAM]):
            return self._lift(inputs, goldens, arguments, options)
        from runner.frontend.mlir import MlirSource

        is_own = arguments.is_empty and not (options.inputs or options.input_shape)
        program = MlirSource(files[names.PROGRAM]).capture(Arguments(tuple(inputs)) if is_own else arguments, options)
        if not is_own or options.batch_size:
            return program
        outputs = program.signature.outputs
        is_split = len(outputs) == 1 and len({golden.shape for golden in goldens}) == 1
        if is_split and [golden.ndim for golden in goldens] != [len(outputs[0].shape)]:
            goldens = [np.stack(goldens)]  # SHARK saved a lone output split along its first axis.
        return replace(program, reference=_stored_reference(program.example, _conformed(goldens, outputs), _unknown))

    def _lift(self, inputs: list[Array], goldens: list[Array], arguments: Arguments, options: Options) -> Program:
        from runner.frontend import ports
        from runner.frontend.lifted import Lifted
        from runner.frontend.program import capture

        try:
            first_line, _, text = self.files[names.PROGRAM].read_text("utf-8").partition("\n")
            stored = msgspec.json.decode(first_line.removeprefix(_HEADER_PREFIX), type=Signature)
            if names.WEIGHTS not in self.files:
                raise ValueError(f"there is no {names.WEIGHTS} beside it")
            model = Lifted(text, tensorfile.load(self.files[names.WEIGHTS]), stored)
        except ValueError as error:
            raise UsageError(f"Cannot read {self.name} as a portable program: {error}.\nFetch it again.") from error
        wanted = stored if self.digest else ports.signature_of(stored.inputs, stored.outputs, stored.fills)

        if arguments.dynamic_shapes is not None or (options.dynamic and not stored.sizes.dimensions):
            raise UsageError(
                f"The sizes were settled when {self.name} was built.\nUse an entry from tankrun tank build --dynamic."
            )

        if options.skip_padding:
            raise UsageError(f"The outputs were settled when {self.name} was built.\nLeave out --skip-padding.")

        inputs, goldens = _conformed(inputs, stored.inputs), _conformed(goldens, stored.outputs)
        if not arguments.is_empty:
            example = list(map(to_numpy, wanted.tensors(arguments.args, arguments.kwargs)))
            example = _conformed(example, stored.inputs)  # NumPy's files hold bfloat16 as float32.
        elif options.inputs:
            example = userfiles.read_for(stored, Path(options.inputs))
        elif options.input_shape or not inputs:
            declared = [
                ports.Port(s.name, s.dtype, s.shape, s.indexes.stop if s.indexes else None) for s in stored.inputs
            ]
            example = list(ports.example_for(declared, arguments, options).arrays.values())
        else:
            example = inputs
        example = batched(example, options.batch_size)
        stored.dimensions_of([array.shape for array in example])

        def run(arrays: Sequence[Array]) -> list[Array]:
            return replace(program, reference=None).run_original(arrays)

        flat = Arguments(tuple(example), dynamic_shapes=_dynamic_shapes(stored))
        program = capture(model, flat, options, _stored_reference(inputs, goldens, run))
        # On another example the lifted graph is its own reference, so first verify it against the stored outputs.
        if goldens and not all(map(np.array_equal, example, inputs)):
            pairs = zip(run(inputs), goldens, strict=True)
            if not all(compare("", ours, golden, _LIFTED_RTOL).passed for ours, golden in pairs):
                raise ModelError(f"The program of {self.name} does not give its stored outputs.\nFetch it again.")
        traced = program.signature
        takes, gives = _with_shapes(stored.inputs, traced.inputs), _with_shapes(stored.outputs, traced.outputs)
        return replace(program, signature=replace(wanted, inputs=takes, outputs=gives, sizes=traced.sizes, guards=()))


def _with_shapes(specs: Sequence[TensorSpec], traced: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    return tuple(replace(spec, shape=other.shape) for spec, other in zip(specs, traced, strict=True))


def _dynamic_shapes(signature: Signature) -> Any:
    from torch.export import Dim

    dims = {item.name: Dim(item.name, min=item.low, max=item.high) for item in signature.sizes.dimensions}
    return [[dims.get(size, Dim.AUTO) if isinstance(size, str) else None for size in s.shape] for s in signature.inputs]


def _conformed(arrays: Sequence[Array], specs: Sequence[TensorSpec]) -> list[Array]:
    if arrays and len(arrays) != len(specs):
        raise UsageError(f"{len(arrays)} arrays are stored for the program's {', '.join(spec.name for spec in specs)}.")
    return [userfiles.conform(array, spec.dtype, spec.name) for array, spec in zip(arrays, specs, strict=False)]


def _stored_reference(example: Sequence[Array], goldens: list[Array], otherwise: Run) -> Run:
    """Returns a reference that gives the original's stored outputs for the example, and else calls `otherwise`."""

    def reference(inputs: Sequence[Array]) -> list[Array]:
        is_example = goldens and len(inputs) == len(example) and all(map(np.array_equal, inputs, example))
        return goldens if is_example else otherwise(inputs)

    return reference


def _unknown(inputs: Sequence[Array]) -> list[Array]:
    raise UnknownAnswerError("The entry knows the answer only for its own example.")
