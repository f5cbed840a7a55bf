"""Gives a dynamic build of an ONNX file further builds, for the calls that break what its tracing had to assume."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from runner.builder.driver import compile_model
from runner.builder.job import Job
from runner.core.interface.arrays import to_numpy
from runner.errors import AssumptionError, UsageError, warn
from runner.frontend.arguments import Arguments
from runner.runtime.loaded import LoadedModel
from runner.runtime.model import CompiledModel
from runner.runtime.state import State

_log = logging.getLogger("tankrun")

# A model that needs more than this fixes a size that keeps changing, and every call would wait for a build.
_MAX_VARIANTS = 16


class ModelWithVariants(CompiledModel):
    """Tries the build that served the last call, and then each in turn.

    Its attributes describe the first build, which is also the one that `save` writes.
    """

    def __init__(self, loaded: LoadedModel, job: Job) -> None:
        super().__init__(loaded)
        self._request = job.source, replace(job.options, inputs=None, input_shape=(), batch_size=None), job.lookup
        self._identity = job.source.identity(job.lookup.store)
        self._variants, self._building = [loaded], threading.Lock()
        self._latest = loaded

    def save(self, path: str | os.PathLike[str]) -> None:
        super().save(path)
        if len(self._variants) > 1:
            warn(
                "Some calls needed another build of this model. The bundle has only the first, and will refuse them.\n"
                "To save a build for those calls, compile the model with one of them as the example."
            )

    def _invoke(self, inputs: Sequence[Any], state: State | None) -> list[Any]:
        if len(self._variants) > 1:
            with contextlib.suppress(AssumptionError):
                return self._latest.run(inputs, state)
        for variant in self._variants:  # The list may grow meanwhile, through another thread or through this one.
            try:
                outputs, self._latest = variant.run(inputs, state), variant
                return outputs
            except AssumptionError as refusal:
                with self._building:
                    if variant is self._variants[-1]:
                        self._variants.append(self._build_for(inputs, refusal))
                        break
        return self._variants[-1].run(inputs, state)

    def _build_for(self, inputs: Sequence[Any], refusal: AssumptionError) -> LoadedModel:
        source, options, lookup = self._request
        if len(self._variants) == _MAX_VARIANTS or source.identity(lookup.store) != self._identity:
            raise refusal
        _log.info("Building %s again. %s", source.name, str(refusal).partition("\n")[0])
        try:
            return compile_model(Job(source, Arguments(tuple(map(to_numpy, inputs))), options, lookup))
        except UsageError as error:  # The model itself rejects these inputs.
            raise refusal from error
