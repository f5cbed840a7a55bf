"""The contract between a kind of model and the build."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from runner.core.options.table import Options
from runner.frontend.arguments import Arguments
from runner.frontend.mlir_program import MlirProgram
from tank.store import Store

if TYPE_CHECKING:
    from runner.frontend.program import Program


class Source(Protocol):
    @property
    def name(self) -> str:
        """For messages and reports."""

    @property
    def is_live(self) -> bool:
        """Whether the caller holds the model, and so expects results of the model's own classes."""

    def identity(self, store: Store) -> dict[str, Any] | None:
        """All that decides the model, if that can be known for certain without torch or the network."""

    def capture(self, arguments: Arguments, options: Options) -> Program | MlirProgram:
        """Loads the model. Where the arguments are empty, it finds an example of its own."""


class TorchSource(ABC):
    """A source of a PyTorch model."""

    @abstractmethod
    def load(self) -> Callable[..., Any]:
        """The model, ready to be called."""

    def capture(self, arguments: Arguments, options: Options) -> Program:
        import torch

        from runner.frontend.program import capture

        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(options.seed)
            model = self.load()
        return capture(model, arguments, options)
