"""Renders --report as one page that needs no network. Its charts are SVG, and its script only sorts and highlights."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

from runner.perf.bench.results import OURS, Benchmark
from runner.perf.bench.tradeoff import Tradeoff
from runner.perf.dispatches.results import Profile
from runner.perf.report import charts, figures, text


@dataclass(frozen=True)
class Section:
    benchmark: Benchmark | None
    profile: Profile | None

    @property
    def result(self) -> Benchmark | Profile:
        """Returns whichever result there is, since both say which model it was and where it ran."""
        result = self.benchmark or self.profile
        assert result
        return result


def render(sections: Sequence[Section], tradeoffs: Sequence[Tradeoff] = ()) -> bytes:
    import jinja2

    template, style, script = (
        resources.files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": figures.number, "percent": figures.percent, "at": "{:.2f}".format}
    page = environment.from_string(template).render(
        sections=sections,
        tradeoffs=tradeoffs,
        candidate_columns=text.CANDIDATE_COLUMNS,
        candidate_rows=text.candidate_rows,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        charts=charts,
        figures=figures,
        verdict_of=text.verdict_of,
        ours=OURS,
    )
    return page.encode(errors="backslashreplace")
