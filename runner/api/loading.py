"""Defines `runner.load`, which opens a bundle."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from runner.api.modes import refuse_other_modes
from runner.api.result import CompileResult, read_profile_config
from runner.builder import upgrade
from runner.core.options.table import Options
from runner.frontend.arguments import Arguments
from runner.parser import options_from_keywords
from runner.perf.bench import trace
from runner.runtime.artifact import Artifact
from runner.runtime.loaded import LoadedModel
from runner.runtime.model import CompiledModel
from tank import bundle


def load(path: str | os.PathLike[str], **options: Any) -> CompiledModel:
    """Opens a bundle after checking its hashes. It imports neither torch nor the compiler."""
    settings = options_from_keywords(options)
    with trace.recording(settings.trace_file, until_exit=True):
        model = LoadedModel(read_bundle(Path(path), settings), settings)
        refuse_other_modes(settings)
        result = CompileResult.of_loaded("compiled model", model, Arguments(), settings)
        result.run_requested_tools(read_profile_config(settings))
        return CompiledModel(model)


def read_bundle(path: Path, options: Options) -> Artifact:
    return upgrade.for_installed_iree(Artifact.of(bundle.read(path.expanduser())), options)
