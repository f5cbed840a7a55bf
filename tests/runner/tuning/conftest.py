from dataclasses import replace

import pytest
import torch

from runner.perf.bench.results import Speedup
from runner.tuning.microbenchmark import Microbenchmark
from runner.tuning.trial_builder import TrialBuilder
from runner.tuning.trials import Trial


@pytest.fixture(autouse=True)
def leave_no_schedule_untried(monkeypatch):
    monkeypatch.setattr("runner.tuning.scheduler._LEAST_HOPE", 0)


@pytest.fixture
def norm():
    """One kernel, whose one knob has three settings."""
    return torch.nn.LayerNorm(256).eval(), torch.randn(2048, 256)


@pytest.fixture
def stopwatch(monkeypatch):
    """Trials are compiled and checked as ever, but their gains are the test's to say: `gain(settings, is_whole)`."""

    class Stopwatch:
        def __init__(self):
            self.gain, self.log, self.about = None, [], {}

    watch, run, alone, whole = Stopwatch(), Trial.run, Microbenchmark.trial, TrialBuilder.whole

    def noted(trial, settings, is_whole):
        watch.about[trial.mlir, trial.flags, trial.steering] = settings, is_whole
        return replace(trial, rules=replace(trial.rules, seconds=0, sweep_bytes=0))

    def scripted(trial, folder):
        about = watch.about[trial.mlir, trial.flags, trial.steering]
        gain, outcome = watch.gain(*about), run(trial, folder)
        assert outcome.kind == "timed", outcome
        watch.log.append(about)
        return replace(outcome, gain=Speedup(gain, gain - 0.02, gain + 0.02))

    def all_settings(tuning):
        return dict(pair for tuned in tuning for pair in tuned.choice)

    monkeypatch.setattr(
        Microbenchmark, "trial", lambda chain, choice, s: noted(alone(chain, choice, s), dict(choice), False)
    )
    monkeypatch.setattr(TrialBuilder, "whole", lambda shop, own, s: noted(whole(shop, own, s), all_settings(own), True))
    monkeypatch.setattr(Trial, "run", scripted)
    return watch
