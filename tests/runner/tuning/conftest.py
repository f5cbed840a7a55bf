from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from runner.perf.bench.results import Speedup
from runner.tuning.microbenchmark import Microbenchmark
from runner.tuning.trial_builder import TrialBuilder
from runner.tuning.trials import Trial


@pytest.fixture(autouse=True)
def leave_no_config_untried(monkeypatch):
    monkeypatch.setattr("runner.tuning.scheduler._MIN_IMPROVEMENT", 0)


@pytest.fixture
def norm():
    """Returns a model and its input. The model is one kernel, whose only knob has three settings."""
    return torch.nn.LayerNorm(256).eval(), torch.randn(2048, 256)


@pytest.fixture
def fake_timer(monkeypatch):
    """Lets the test set each trial's speed-up with `gain(settings, is_end_to_end)`. Trials still compile and run."""
    timer = SimpleNamespace(gain=None, log=[], built={})
    real_run, real_kernel_trial, real_model_trial = Trial.run, Microbenchmark.trial, TrialBuilder.model_trial

    def remember(trial, settings, is_end_to_end):
        timer.built[trial.mlir, trial.flags, trial.tile_overrides] = settings, is_end_to_end
        return replace(trial, settings=replace(trial.settings, seconds=0, flush_bytes=0))

    def kernel_trial(benchmark, config, seconds):
        return remember(real_kernel_trial(benchmark, config, seconds), dict(config), False)

    def model_trial(builder, configs, seconds):
        settings = dict(pair for config in configs for pair in config.choice)
        return remember(real_model_trial(builder, configs, seconds), settings, True)

    def run(trial, folder):
        candidate = timer.built[trial.mlir, trial.flags, trial.tile_overrides]
        gain, outcome = timer.gain(*candidate), real_run(trial, folder)
        assert outcome.kind == "timed", outcome
        timer.log.append(candidate)
        return replace(outcome, gain=Speedup(gain, gain - 0.02, gain + 0.02))

    monkeypatch.setattr(Microbenchmark, "trial", kernel_trial)
    monkeypatch.setattr(TrialBuilder, "model_trial", model_trial)
    monkeypatch.setattr(Trial, "run", run)
    return timer
