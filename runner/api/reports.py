"""Writes the HTML page that --report asks for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from runner.core.interface import output_files
from runner.core.options.table import Options

if TYPE_CHECKING:
    from runner.perf.bench.tradeoff import Tradeoff
    from runner.perf.report.page import Section


def write_report(sections: Sequence[Section], options: Options, tradeoffs: Sequence[Tradeoff] = ()) -> None:
    if options.report and (sections or tradeoffs):
        from runner.perf.report import page

        output_files.write(
            output_files.checked(options.report, "--report"), page.render(sections, tradeoffs), "--report"
        )
