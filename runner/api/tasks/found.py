"""A compiled model, as the other tasks take it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from runner.builder.job import Job
from runner.core.interface import userfiles
from runner.core.interface.arrays import Array, to_numpy
from runner.core.options.table import Options
from runner.frontend.arguments import Arguments
from runner.frontend.batches import batched
from runner.runtime.model import CompiledModel
from runner.runtime.verify.results import Verification

if TYPE_CHECKING:
    from runner.builder.verifier import Verifier


@dataclass(frozen=True)
class CompileResult:
    """A compiled model, with the request that it answers."""

    name: str
    model: CompiledModel
    job: Job | None
    """Holds the original, unless the model came already compiled."""
    arguments: Arguments
    options: Options

    def own_inputs(self) -> list[Array] | None:
        """The caller's inputs for a model that was already compiled with others. A job's are its example."""
        signature, options = self.model.signature, self.options
        if self.job or (self.arguments.is_empty and not options.inputs and not options.batch_size):
            return None
        if not self.arguments.is_empty:
            arrays = list(map(to_numpy, signature.tensors(self.arguments.args, self.arguments.kwargs)))
        else:
            arrays = userfiles.read_for(signature, Path(options.inputs)) if options.inputs else self._example()
        return batched(arrays, options.batch_size)

    @functools.cached_property
    def inputs(self) -> list[Array]:
        return self.own_inputs() or self._example()

    @functools.cached_property
    def verification(self) -> Verification:
        """A timing never goes out without a word on its answer, so a model that skipped its proof is compared now."""
        model = self.model
        if model.verification.verified is not None or not (proof := self.proof()):
            return model.verification
        verdicts = proof.example.judge([spec.name for spec in model.signature.outputs], model._loaded.run(self.inputs))
        return Verification.of((check for check, _ in verdicts), model._loaded.settings.name)

    def proof(self) -> Verifier | None:
        """What the original gives, if there is one to run."""
        if not self.job:
            return None
        from runner.builder.unit_choice import unit_of
        from runner.builder.verifier import Verifier

        reference = unit_of(self.job.original, self.job.options).reference
        return Verifier(reference, self.inputs, self.job.options) if reference else None

    def _example(self) -> list[Array]:
        return self.model._loaded.artifact.example()
