"""Captures the output of torch.export, either as an ExportedProgram or as a .pt2 file."""

from __future__ import annotations

import contextlib
import os
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.core import toolchain
from runner.core.options.table import Options
from runner.errors import UsageError, summarize
from runner.frontend.arguments import Arguments
from runner.frontend.source import FileSource
from tank.store import Store

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from runner.frontend.program import Program

_TENSORS_ONLY = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"


@dataclass(frozen=True)
class ExportedSource:
    exported: ExportedProgram
    name = "ExportedProgram"
    is_live = True

    def identity(self, store: Store) -> None:
        """Returns None, because the weights may have been changed in place."""

    def capture(self, arguments: Arguments, options: Options) -> Program:
        """Captures the program with the export's own example and dynamic sizes, unless the caller gives others."""
        from runner.frontend.program import capture

        if arguments.is_empty and not (options.inputs or options.input_shape) and self.exported.example_inputs:
            args, kwargs = self.exported.example_inputs
            arguments = replace(arguments, args=args, kwargs=kwargs)
        if arguments.dynamic_shapes is None and self.exported.range_constraints and not options.input_shape:
            arguments = replace(arguments, dynamic_shapes=self._dynamic_shapes())
        return capture(self.exported.module(), arguments, options)

    def _dynamic_shapes(self) -> Any:
        from torch.export import Dim
        from torch.export.graph_signature import InputKind
        from torch.utils import _pytree

        from runner.frontend.examples import positional_names

        def dim(size: Any) -> Any:
            if isinstance(size, int):
                return None
            bounds = self.exported.range_constraints.get(size.node.expr)
            high = int(bounds.upper) if bounds and bounds.upper.is_Integer else None
            return Dim.AUTO(min=int(bounds.lower) if bounds and bounds.lower > 2 else None, max=high)

        nodes = zip(self.exported.graph.nodes, self.exported.graph_signature.input_specs, strict=False)
        inputs = [node.meta.get("val") for node, spec in nodes if spec.kind == InputKind.USER_INPUT]
        leaves = [dict(enumerate(map(dim, item.shape))) if hasattr(item, "shape") else None for item in inputs]
        args, kwargs = _pytree.tree_unflatten(leaves, self.exported.call_spec.in_spec)
        return dict(zip(positional_names(self.exported.module()), args, strict=False)) | kwargs


class Pt2Source(FileSource):
    def identity(self, store: Store) -> dict[str, Any] | None:
        with contextlib.suppress(OSError):
            return {"pt2": store.hash(self.path).sha256, "torch": toolchain.version("torch")}
        return None

    def capture(self, arguments: Arguments, options: Options) -> Program:
        import torch

        from runner.frontend.tracing import quiet

        try:
            with zipfile.ZipFile(self.path) as archive:
                if any("_obj_" in Path(name).name or "/aotinductor/" in name for name in archive.namelist()):
                    raise ValueError("it holds pickled objects or compiled code")
            with quiet(), _unpickling_only_tensors(), self.path.open("rb") as file:
                exported = torch.export.load(file)
        except Exception as error:
            raise UsageError(
                f"Cannot read {self.path} as an exported program: {summarize(error)}\n"
                "Save it with torch.export.save, with only tensors and plain containers as its inputs and outputs."
            ) from error
        return ExportedSource(exported).capture(arguments, options)


@contextlib.contextmanager
def _unpickling_only_tensors() -> Iterator[None]:
    before, os.environ[_TENSORS_ONLY] = os.environ.get(_TENSORS_ONLY), "1"
    try:
        yield
    finally:
        del os.environ[_TENSORS_ONLY]
        os.environ.update({} if before is None else {_TENSORS_ONLY: before})
