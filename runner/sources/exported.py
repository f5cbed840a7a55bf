"""What torch.export made: an ExportedProgram, or a .pt2 file of one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner import toolchain
from runner.options import Options
from runner.sources.source import Arguments
from tank.store import Store

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from runner.sources.program import Program


@dataclass(frozen=True)
class ExportedSource:
    exported: ExportedProgram
    name = "ExportedProgram"
    is_live = True

    def identity(self, store: Store) -> None:
        """Its weights may have been changed in place."""

    def capture(self, arguments: Arguments, options: Options) -> Program:
        from runner.sources.program import capture

        if arguments.is_empty and not (options.inputs or options.input_shape) and self.exported.example_inputs:
            args, kwargs = self.exported.example_inputs
            arguments = replace(arguments, args=args, kwargs=kwargs)
        return capture(self.exported.module(), arguments, options)


@dataclass(frozen=True)
class Pt2Source:
    path: Path
    is_live = False

    @property
    def name(self) -> str:
        return str(self.path)

    def identity(self, store: Store) -> dict[str, Any] | None:
        return {"pt2": store.hash(self.path).sha256, "torch": toolchain.version("torch")}

    def capture(self, arguments: Arguments, options: Options) -> Program:
        import torch

        return ExportedSource(torch.export.load(self.path)).capture(arguments, options)
