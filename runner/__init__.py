"""tankrun compiles a model with IREE, verifies it against the original, and runs it faster."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner import parser
    from runner.api.autotuning import tune
    from runner.api.checking import check
    from runner.api.compiling import compile
    from runner.api.dropin.module import as_module
    from runner.api.generation.model import GeneratingModel
    from runner.api.loading import load
    from runner.api.measuring import benchmark, profile
    from runner.core.spans import annotate
    from runner.errors import RunnerError, RunnerWarning
    from runner.perf.bench.results import Benchmark
    from runner.perf.bench.tradeoff import Tradeoff
    from runner.perf.dispatches.results import Profile
    from runner.perf.profiler.profiler import Profiler
    from runner.runtime.model import CompiledModel
    from runner.runtime.verify.results import Verification

__all__ = [
    "Benchmark",
    "CompiledModel",
    "GeneratingModel",
    "Profile",
    "Profiler",
    "RunnerError",
    "RunnerWarning",
    "Tradeoff",
    "Verification",
    "annotate",
    "as_module",
    "benchmark",
    "check",
    "compile",
    "load",
    "parser",
    "profile",
    "tune",
]

# Each name is imported on first use, so that importing the package does no work.
_HOMES = {
    "Benchmark": "runner.perf.bench.results",
    "CompiledModel": "runner.runtime.model",
    "GeneratingModel": "runner.api.generation.model",
    "Profile": "runner.perf.dispatches.results",
    "Profiler": "runner.perf.profiler.profiler",
    "RunnerError": "runner.errors",
    "RunnerWarning": "runner.errors",
    "Tradeoff": "runner.perf.bench.tradeoff",
    "Verification": "runner.runtime.verify.results",
    "annotate": "runner.core.spans",
    "as_module": "runner.api.dropin.module",
    "benchmark": "runner.api.measuring",
    "check": "runner.api.checking",
    "compile": "runner.api.compiling",
    "load": "runner.api.loading",
    "profile": "runner.api.measuring",
    "tune": "runner.api.autotuning",
}


def __getattr__(name: str) -> Any:
    if name == "parser":
        return importlib.import_module("runner.parser")
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    from runner.errors import UsageError
    from tank import packages

    with packages.explained(UsageError):
        return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
