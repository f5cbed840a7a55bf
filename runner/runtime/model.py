"""The compiled model that users hold."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Literal

from runner.interface.arrays import is_torch, to_numpy, to_torch
from runner.interface.signature import Signature
from runner.interface.tree import Constructors
from runner.recipes import Recipe
from runner.runtime.loaded import Loaded
from runner.verify.records import Verification
from tank import bundle

CacheOutcome = Literal["hit", "remote", "miss"]


class CompiledModel:
    """Takes the original's arguments and gives its results. It may be called from several threads.

    Torch tensors in give torch tensors out, and NumPy arrays in give NumPy arrays out.
    """

    def __init__(self, loaded: Loaded, cache: CacheOutcome, constructors: Constructors | None = None) -> None:
        self.signature: Signature = loaded.artifact.description.signature
        self.recipe: Recipe = loaded.artifact.description.recipe
        self.verification: Verification = loaded.verification
        self.cache: CacheOutcome = cache
        self._loaded = loaded
        self._constructors = constructors

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = self.signature.tensors(args, kwargs)
        outputs: list[Any] = self._loaded.run([to_numpy(tensor) for tensor in tensors])
        if any(map(is_torch, tensors)) if tensors else self._constructors is not None:
            outputs = [to_torch(output) for output in outputs]
        return self.signature.result.build(iter(outputs), self._constructors or {})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a self-contained folder, which `runner.load` and stock IREE tools can run."""
        bundle.write(self._loaded.artifact.entry, Path(path).expanduser())

    def __repr__(self) -> str:
        return f"<CompiledModel {self.signature}, recipe {self.recipe.name}>"
