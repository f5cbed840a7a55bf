"""Defines `Source`, the interface through which the builder sees each kind of model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from runner.core.options.table import Options
from runner.errors import import_extra
from runner.frontend.arguments import Arguments
from runner.frontend.mlir_program import MlirProgram
from tank.store import Store

if TYPE_CHECKING:
    from runner.frontend.program import Program


class Source(Protocol):
    @property
    def name(self) -> str:
        """Returns what messages and reports call the model."""

    @property
    def is_live(self) -> bool:
        """Returns whether the caller holds the model object, and so expects results of the model's own classes."""

    def identity(self, store: Store) -> dict[str, Any] | None:
        """Returns all that determines the model, or None if that cannot be known without torch or the network."""

    def capture(self, arguments: Arguments, options: Options) -> Program | MlirProgram:
        """Loads and captures the model. If the arguments are empty, it makes an example of its own."""


@dataclass(frozen=True)
class FileSource:
    """Serves as the base class of the sources that read a model from one file."""

    path: Path
    is_live = False

    @property
    def name(self) -> str:
        return str(self.path)


class TorchSource(ABC):
    """Captures any kind of model that loads as a PyTorch module or function."""

    @abstractmethod
    def load(self) -> Callable[..., Any]:
        """Returns the model, ready to be called."""

    def identity(self, store: Store) -> dict[str, Any] | None:
        return None  # Python code can import or read anything, and so must be exported every time.

    def capture(self, arguments: Arguments, options: Options) -> Program:
        import torch

        from runner.frontend.program import capture

        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(options.seed)
            model = self.load()
        if options.generates:
            import_extra("transformers", "hub", "--task generate")
            from runner.frontend.generation.capture import capture_generation

            return capture_generation(model, arguments, options)
        return capture(model, arguments, options)


@dataclass(frozen=True)
class LiveSource(TorchSource):
    """Wraps a module or a function that the caller passed as a Python object."""

    model: Callable[..., Any]
    is_live = True

    @property
    def name(self) -> str:
        return getattr(self.model, "__name__", type(self.model).__name__)

    def load(self) -> Callable[..., Any]:
        return self.model
