"""What the public functions and the commands share: from a request and its `Options` to a result.

Each task imports what only it needs, so that a cached run starts fast.
"""

from runner.api.tasks.checking import diagnose
from runner.api.tasks.found import CompileResult
from runner.api.tasks.measuring import benchmark_of, measure, profile, write_report
from runner.api.tasks.modes import AHEAD, run_in_torch
from runner.api.tasks.obtaining import obtain, open_bundle
from runner.api.tasks.searching import budget_of, tune

__all__ = [
    "AHEAD",
    "CompileResult",
    "benchmark_of",
    "budget_of",
    "diagnose",
    "measure",
    "obtain",
    "open_bundle",
    "profile",
    "run_in_torch",
    "tune",
    "write_report",
]
