"""An artifact is a compiled model's files and their description, as a tank entry or a bundle holds them."""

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
CUT_POINTS = "cut_points.safetensors"


@dataclass(frozen=True)
class AppliedTuning:
    """Lists the tuning records that a build was given. The build's recipe has those that it could use."""

    machine: str
    records: tuple[SiteConfig, ...]
    is_from_files: bool


@dataclass(frozen=True)
class Checkpoint:
    """Holds what generation needs to know of a transformers model, apart from its graph and its weights."""

    name: str
    """The model was loaded by this hub id or path, which also names its tokenizer."""
    class_name: str
    config: str
    """This is the text of the model's config.json."""
    generation_config: str
    """This is the text of its generation_config.json."""
    max_length: int
    has_own_generate: bool
    """This is true if the model's class overrides transformers' usual `generate`."""


@dataclass(frozen=True)
class Description:
    """Says how a model was built and verified. It is stored as the metadata of the artifact's manifest."""

    signature: Signature
    dtype: str
    """This is the precision that the user asked for, or else the model's own."""
    target: Target
    recipe: Recipe
    rejected: tuple[Rejection, ...]
    """These faster recipes were tried first, and failed."""
    compiler_flags: tuple[str, ...]
    """With these flags alone, `iree-compile` turns the MLIR into the program."""
    iree_version: str
    work: int
    """One call touches roughly this many elements."""
    verification: Verification
    sites: tuple[str, ...] = ()
    """A tuning record can apply to each of these sites. The first is the whole program."""
    tuning: AppliedTuning | None = None
    checkpoint: Checkpoint | None = None
    step_bytes: int | None = None
    """A step of decoding reads this many bytes of weights."""

    @property
    def gemm_dtype(self) -> str:
        return self.recipe.gemm_dtype(self.dtype)

    @classmethod
    def of(cls, metadata: object) -> Description:
        """Decodes a manifest's metadata, and raises msgspec.ValidationError if it is not a description."""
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

    def require_function(self, name: str) -> None:
        """Raises if a tool wants the whole model as one function, and it is split into stages."""
        if name == ENTRY_POINT and self.description.signature.host_code:
            raise UsageError(
                "A model whose sizes or control flow depend on its data runs in stages, which cannot be tuned, dumped "
                "or replayed in a profile window.\nUse tankrun profile."
            )

    def example(self) -> list[Array]:
        """Reads the inputs that the model was built with."""
        return list(tensorfile.load(self.path(INPUTS)).values())

    def test_case(self) -> list[Array]:
        """Reads what the goldens are the answer to: the example, and then the original's values at any cut points."""
        at_cut_points = tensorfile.load(self.path(CUT_POINTS)) if CUT_POINTS in self.entry.paths else {}
        return [*self.example(), *at_cut_points.values()]

    def goldens(self) -> list[Array] | None:
        """Reads the expected outputs for the example. A model that was built without verification has none."""
        return list(tensorfile.load(self.path(GOLDENS)).values()) if GOLDENS in self.entry.paths else None
