"""An artifact: a compiled model's files and its description, as a tank entry or a bundle holds them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import msgspec

from runner.core.interface import tensorfile
from runner.core.interface.arrays import Array
from runner.core.interface.signature import Signature
from runner.core.recipes import Recipe, Rejection
from runner.core.schedules import SiteConfig
from runner.core.targets import backends
from runner.core.targets.target import Target
from runner.errors import UsageError
from runner.runtime.verify.results import Verification
from tank.manifest import Entry

ENTRY_POINT = "main"
WEIGHTS_SCOPE = "model"

PROGRAM = "model.vmfb"
MLIR = "model.mlir"
WEIGHTS = "weights.safetensors"
INPUTS = "inputs.safetensors"
GOLDENS = "goldens.safetensors"


@dataclass(frozen=True)
class AppliedTuning:
    """The records that a build was given. Its recipe has those that it could use."""

    machine: str
    records: tuple[SiteConfig, ...]
    is_from_files: bool


@dataclass(frozen=True)
class Description:
    signature: Signature
    dtype: str
    """The precision that was asked for, or the model's own."""
    target: Target
    recipe: Recipe
    rejected: tuple[Rejection, ...]
    """The faster recipes that failed."""
    compiler_flags: tuple[str, ...]
    """All that `iree-compile` needs to turn the MLIR into the program."""
    iree_version: str
    work: int
    """A rough count of the elements that one call touches."""
    verification: Verification
    sites: tuple[str, ...] = ()
    """All that a tuning record could be for, the whole program first."""
    tuning: AppliedTuning | None = None

    @property
    def gemm_dtype(self) -> str:
        return self.recipe.gemm_dtype(self.dtype)

    @classmethod
    def of(cls, metadata: object) -> Description:
        """Raises msgspec.ValidationError."""
        return msgspec.convert(metadata, cls, dec_hook=backends.decode)


@dataclass(frozen=True)
class Artifact:
    entry: Entry
    description: Description

    @classmethod
    def of(cls, entry: Entry) -> Artifact:
        try:
            if missing := {PROGRAM, WEIGHTS, INPUTS} - entry.paths.keys():
                raise msgspec.ValidationError(f"it has no {min(missing)}")
            return cls(entry, Description.of(entry.manifest.metadata))
        except msgspec.ValidationError as error:
            raise UsageError(f"This is not a compiled model: {error}.\nBuild it again.") from error

    def path(self, name: str) -> Path:
        return self.entry.paths[name]

    def example(self) -> list[Array]:
        """The inputs that it was built with."""
        return list(tensorfile.load(self.path(INPUTS)).values())

    def goldens(self) -> list[Array] | None:
        """The original's outputs for the example, unless it was built without verification."""
        return list(tensorfile.load(self.path(GOLDENS)).values()) if GOLDENS in self.entry.paths else None
