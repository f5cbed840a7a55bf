"""Defines `runner.load`, which opens a model that is already built: a bundle, or an entry of the tank."""

from __future__ import annotations

import os
from typing import Any

from runner.api.generation.model import wrap
from runner.api.modes import refuse_other_modes
from runner.api.result import CompileResult, read_profile_config
from runner.builder.prebuilt import Prebuilt
from runner.errors import UsageError
from runner.frontend.arguments import Arguments
from runner.parser import options_from_keywords
from runner.perf.bench import trace
from runner.runtime.model import CompiledModel
from tank import packages


@packages.explained(UsageError)
def load(path: str | os.PathLike[str], **options: Any) -> CompiledModel:
    """Opens a bundle, or an entry of the tank by its name or id. It imports neither torch nor the compiler."""
    settings = options_from_keywords(options)
    with trace.recording(settings.trace_file, until_exit=True):
        model = Prebuilt.named(path, settings).load(settings)
        refuse_other_modes(settings)
        result = CompileResult.of_loaded("compiled model", model, Arguments(), settings)
        result.run_requested_tools(read_profile_config(settings))
        return wrap(model)
