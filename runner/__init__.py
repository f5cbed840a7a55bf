"""tankrun: compile a model with IREE, prove it against the original, and run it faster."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner import parser
    from runner.api import benchmark, check, compile, load, profile, tune
    from runner.errors import RunnerError, RunnerWarning
    from runner.measure.records import Benchmark
    from runner.profiling.records import Profile
    from runner.runtime.model import CompiledModel
    from runner.spans import annotate
    from runner.steps.profiler import Profiler
    from runner.verify.records import Verification

__all__ = [
    "Benchmark",
    "CompiledModel",
    "Profile",
    "Profiler",
    "RunnerError",
    "RunnerWarning",
    "Verification",
    "annotate",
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
    "Benchmark": "runner.measure.records",
    "CompiledModel": "runner.runtime.model",
    "Profile": "runner.profiling.records",
    "Profiler": "runner.steps.profiler",
    "RunnerError": "runner.errors",
    "RunnerWarning": "runner.errors",
    "Verification": "runner.verify.records",
    "annotate": "runner.spans",
    "benchmark": "runner.api",
    "check": "runner.api",
    "compile": "runner.api",
    "load": "runner.api",
    "profile": "runner.api",
    "tune": "runner.api",
}


def __getattr__(name: str) -> Any:
    if name == "parser":
        return importlib.import_module("runner.parser")
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
