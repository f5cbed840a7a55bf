"""Builds a candidate for real, checks it on the held-out samples, and times it against the baseline."""

from __future__ import annotations

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path

from runner.builder.driver import compile_model
from runner.builder.job import Job
from runner.core import spans
from runner.perf.bench import timer
from runner.perf.bench.results import Speedup
from runner.runtime.loaded import LoadedModel
from runner.runtime.verify.metrics import Distance
from runner.tuning import ab_benchmark
from runner.tuning.precision.samples import Split
from runner.tuning.precision.scoring import Scorer

ATTEMPTS = 3
"""At most this many builds see the held-out samples, and the confidence bound allows for that."""

_TIMING = timer.TimingPlan(warmup=2, iterations=200, budget_s=4)
_TIMED_CALLS = 3


@dataclass(frozen=True)
class CheckedBuild:
    job: Job
    model: LoadedModel
    quant_file: str | None
    error: Distance
    speedup: Speedup

    def is_within(self, limit: float) -> bool:
        return self.error.bound is not None and self.error.bound <= limit

    @property
    def is_faster(self) -> bool:
        return (self.speedup.low or self.speedup.ratio) > 1


class Builder:
    def __init__(self, job: Job, scorer: Scorer, samples: Split, folder: Path) -> None:
        """`job` builds the model at its own precision."""
        self.job, self.folder, self._scorer, self._samples = job, folder, scorer, samples
        self.baseline = compile_model(job)

    def job_for(self, dtype: str, quant_file: str | None) -> Job:
        path = Path(tempfile.mkdtemp(dir=self.folder), "quantization.json")
        path.write_text(quant_file or "", "utf-8")
        return self.job.derived(dtype=dtype, quant_file=str(path) if quant_file else None)

    def check(self, dtype: str, quant_file: str | None = None) -> CheckedBuild:
        model = compile_model(job := self.job_for(dtype, quant_file))
        with spans.step("Checking the build on the held-out samples"):
            distances = self._scorer.distances(model.run, self._samples.held_out)
        with spans.step("Timing the build"):
            calls = {name: self._timed_call(own) for name, own in (("ours", model), ("baseline", self.baseline))}
            speedup = Speedup.of(*timer.time_interleaved(calls, _TIMING).values())
        return CheckedBuild(job, model, quant_file, Distance.of(self._scorer.name, distances, ATTEMPTS), speedup)

    def _timed_call(self, model: LoadedModel) -> functools.partial[list[object]]:
        """Returns a function that makes a few of the search's calls, whose sizes may differ."""
        samples = [*self._samples.scored, *self._samples.fitted][
            : _TIMED_CALLS if model.signature.sizes.dimensions else 1
        ]
        calls = [ab_benchmark.timed_call(model.session, call.inputs) for call in samples]
        return functools.partial(lambda: [call() for call in calls])
