"""Defines the compiled model that `runner.compile` and `runner.load` return."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runner.core.interface.arrays import is_torch, to_numpy, to_torch
from runner.core.interface.signature import Signature
from runner.core.recipes import Recipe
from runner.errors import UsageError
from runner.runtime import transfers
from runner.runtime.loaded import CacheOutcome, LoadedModel
from runner.runtime.state import State
from runner.runtime.verify.results import Verification
from tank import bundle


class CompiledModel:
    """A compiled model takes the original's arguments and returns its results. Several threads may call it at once.

    Torch tensors in give torch tensors out, and NumPy arrays in give NumPy arrays out. On cuda, tensors that are on the
    model's device are used in place, and the results stay there. Any other results are on the CPU. An input that the
    original changes in place is changed here too. A shape or dtype that it was not compiled for raises `UsageError`.

    If the original changes its buffers, this model changes its own copies of them, and its calls then take turns.

    Attributes:
        signature: It gives the names, shapes and dtypes of the inputs and outputs.
        recipe: It says which kernels and compiler settings the model was built with.
        verification: It holds the comparison with the original model, or the reason why there was none.
        cache: It is "hit" if the build was already here, "remote" if it was downloaded, and "miss" if it is new.
        tradeoff: If `runner.tune` returned the model for an error limit, it says what that search found.
    """

    tradeoff: Any = None

    def __init__(self, loaded: LoadedModel) -> None:
        self.signature: Signature = loaded.signature
        self.recipe: Recipe = loaded.recipe
        self.verification: Verification = loaded.verification
        self.cache: CacheOutcome = loaded.cache
        self._loaded, self._constructors = loaded, loaded.constructors
        self._cuda = loaded.settings.index if loaded.settings.driver == "cuda" else None
        self._state: State | None = None
        self._turn = threading.Lock() if loaded.signature.state else contextlib.nullcontext()

    @property
    def state(self) -> dict[str, Any]:
        """Returns NumPy copies of the buffers that the model changes, by their names in the original."""
        with self._turn:
            return {name.partition(".")[2]: held.numpy().copy() for name, held in (self._current_state() or {}).items()}

    def reset(self) -> None:
        """Gives the buffers that the model changes the values that they had when it was compiled."""
        with self._turn:
            self._state = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = self.signature.tensors(args, kwargs)
        outputs: list[Any]
        if self._cuda is not None and any(resident := [transfers.is_resident(x, self._cuda) for x in tensors]):
            inputs = [x if stays else to_numpy(x) for x, stays in zip(tensors, resident, strict=True)]
            outputs = self._run(inputs)
        else:
            outputs = self._run([to_numpy(tensor) for tensor in tensors])
            if any(map(is_torch, tensors)) if tensors else self._constructors is not None:
                outputs = [to_torch(output) for output in outputs]
        if updates := self.signature.updates:
            self._write_back(tensors, outputs[-len(updates) :])
        return self.signature.result.build(iter(outputs), self._constructors or {})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a bundle, which is a self-contained folder that `runner.load` and IREE's own tools can run."""
        bundle.write(self._loaded.artifact.entry, Path(path).expanduser())

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        with self._turn:
            return self._invoke(inputs, self._current_state())

    def _invoke(self, inputs: Sequence[Any], state: State | None) -> list[Any]:
        return self._loaded.run(inputs, state)

    def _current_state(self) -> State | None:
        if self._state is None and self.signature.state:
            self._state = {name: self._loaded.session.upload(x.copy()) for name, x in self._loaded.first_state.items()}
        return self._state

    def _write_back(self, tensors: Sequence[Any], values: Sequence[Any]) -> None:
        arrays, names = list(map(to_numpy, tensors)), [spec.name for spec in self.signature.inputs]
        for n in self.signature.updates:
            shared = (m for m, other in enumerate(arrays) if m != n and np.shares_memory(arrays[n], other))
            if (alias := next(shared, None)) is not None or not arrays[n].flags.writeable:
                problem = "is read-only" if alias is None else f"shares memory with `{names[alias]}`"
                raise UsageError(f"The model changes `{names[n]}` in place, and it {problem}.\nPass a copy.")
        for n, value in zip(self.signature.updates, values, strict=True):
            tensors[n][...] = value if is_torch(tensors[n]) else to_numpy(value)

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledModel:
        """Returns the model itself if nothing can change it, and else one with a copy of its state."""
        if not self.signature.state:
            return self
        other = copy.copy(self)
        other._turn = threading.Lock()
        other._state = dict(
            zip(self.signature.state, map(self._loaded.session.upload, self.state.values()), strict=True)
        )
        return other

    def __repr__(self) -> str:
        return f"<CompiledModel {self.signature}, recipe {self.recipe.name}>"


def unwrap(model: CompiledModel) -> LoadedModel:
    """Returns the loaded model inside one that a user has passed back to us."""
    return model._loaded
