"""Collects the timings from every pytest process, and reports them on the terminal and in --bench_json."""

from __future__ import annotations

import json
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import msgspec
import pytest

from runner.core.interface import output_files
from runner.testing.settings import SETTINGS
from tank.results import SCHEMA_VERSION

if TYPE_CHECKING:
    from runner.perf.bench.results import Benchmark

TIMINGS = pytest.StashKey[list["Benchmark"]]()


class _Collector:
    def __init__(self) -> None:
        self._benchmarks: list[dict[str, Any]] = []
        self._failures: list[dict[str, str]] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (timings := getattr(report, "tankrun_timings", None)) is not None:
            self._benchmarks += json.loads(timings)
            if report.failed:
                crash = getattr(report.longrepr, "reprcrash", None)
                self._failures.append({"model": report.nodeid, "error": crash.message if crash else "it failed"})

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        settings = session.config.stash[SETTINGS]
        if settings.bench_json and (self._benchmarks or self._failures):
            document = {"schema_version": SCHEMA_VERSION, "benchmarks": self._benchmarks, "failures": self._failures}
            path = output_files.checked(settings.folder / settings.bench_json, "--bench_json")
            output_files.write(path, json.dumps(document, indent=2).encode(), "--bench_json")

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._benchmarks:
            from runner.perf.bench.results import Benchmark
            from runner.perf.report import timings

            terminalreporter.section("tankrun")
            terminalreporter.line(timings.overview(msgspec.convert(self._benchmarks, list[Benchmark])))


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Collector())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Attaches a test's timings to its report, because xdist sends a report's attributes back from its workers."""
    report = yield
    if report.when == "call" and TIMINGS in item.stash:
        vars(report)["tankrun_timings"] = json.dumps([result.to_json() for result in item.stash[TIMINGS]])
    return report
