"""What the public functions and the commands share: from a request and its `Options` to a result.

Each task imports what only it needs, so that a cached run starts fast.
"""

from runner.tasks.checking import diagnose
from runner.tasks.found import Found
from runner.tasks.measuring import benchmark_of, measure, profile, write_report
from runner.tasks.modes import AHEAD, run_in_torch
from runner.tasks.obtaining import obtain, open_bundle
from runner.tasks.searching import budget_of, tune

__all__ = [
    "AHEAD",
    "Found",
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
