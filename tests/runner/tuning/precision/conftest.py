from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from runner.perf.bench.results import Speedup
from runner.tuning.precision import candidates, tuner
from runner.tuning.precision.search import LayerSearch
from runner.tuning.precision.timing import UniformTiming

SPEEDUPS = {"INT4": 4.0, "INT8": 3.0, "INT16": 1.7, "BFLOAT16": 1.5, "FLOAT32": 1.0}


@pytest.fixture
def steady_clock(monkeypatch):
    """Makes every narrower precision faster, as it is in a large model. Builds still run and are checked."""
    check = candidates.Builder.check

    def checked(builder, *arguments):
        return replace(check(builder, *arguments), speedup=Speedup(2.0, 1.9, 2.1))

    monkeypatch.setattr(candidates, "_TIMING", replace(candidates._TIMING, iterations=6))
    monkeypatch.setattr(candidates.Builder, "check", checked)
    monkeypatch.setattr(tuner, "_FEW_ROWS", 0)


@pytest.fixture
def no_trials(monkeypatch, steady_clock):
    """Saves the build of each precision that only times the layers."""

    def time_layers(search, *_):
        groups = search._layers.groups
        for kind in {kind for group in groups for kind in group.data_types}:
            times = (1 / len(groups) / SPEEDUPS[kind],) * len(groups)
            search._timings[kind] = UniformTiming(Speedup(SPEEDUPS[kind], None, None), times)

    monkeypatch.setattr(LayerSearch, "_time_layers", time_layers)


@pytest.fixture
def net():
    """The last layer subtracts two nearly equal sums, so int8 loses far more there than in the first."""
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 64), nn.Linear(64, 8)).eval()
    with torch.no_grad():
        model[2].weight[32:] = model[2].weight[:32] + 0.003 * torch.randn(32, 32)
        model[2].bias.zero_()
        model[3].weight[:, 32:] = -model[3].weight[:, :32]
        model[3].bias.zero_()
    np.save("samples.npy", np.random.default_rng(0).normal(size=(96, 32)).astype("float32"))
    return model
