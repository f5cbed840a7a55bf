import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

from runner.graph.quantization.scheme import LayerScheme
from runner.runtime.verify import metrics
from runner.tuning.precision import samples
from runner.tuning.precision.fitting import Fitter, LayerWeights, _squared
from runner.tuning.precision.frontier import Option, Point, frontier


@pytest.mark.parametrize("metric", metrics.NAMES)
def test_each_metric_is_pytorchs_and_ignores_the_padding(metric):
    theirs, mask = torch.randn(2, 5, 7), torch.tensor([[1] * 5, [1, 1, 0, 0, 0]])
    ours = (theirs + torch.randn(2, 5, 7)).masked_fill(mask[..., None] == 0, torch.nan)
    formula = {
        "l2": lambda a, b: (a - b).norm() / b.norm(),
        "cosine": lambda a, b: 1 - functional.cosine_similarity(a, b).mean(),
        "top1": lambda a, b: (a.argmax(1) != b.argmax(1)).float().mean(),
        "kl": lambda a, b: functional.kl_div(a.log_softmax(1), b.softmax(1), reduction="batchmean"),
    }[metric]
    expected = [(pytest.approx(float(formula(ours[n, :end], theirs[n, :end]))), end) for n, end in enumerate((5, 2))]
    assert metrics.by_sample(metric, ["logits"], [ours.numpy()], [theirs.numpy()], 2, mask.numpy()) == expected
    assert metrics.by_sample(metric, ["logits"], [ours.numpy()], [theirs.numpy()], 2, None)[1][0] == 1


def test_the_bound_covers_the_true_mean_as_often_as_it_claims():
    draws = np.random.default_rng(0).normal(1, 0.2, (4000, 8))
    bounds = np.array([metrics.Distance.of("l2", [(x, 1) for x in row]).bound for row in draws])
    assert 0.94 < (bounds >= 1).mean() < 0.96
    count = metrics.positions_needed(0.01, 1)
    unchanged = [metrics.Distance.of("top1", [(0.0, 1)] * n).bound for n in (count, count - 1)]
    assert unchanged[0] <= 0.01 < unchanged[1]


def test_no_plan_is_both_faster_and_more_accurate_than_one_on_the_frontier():
    generator = np.random.default_rng(0)
    choices = [{kind: Option(*generator.random(2)) for kind in ("INT8", "INT16", "FLOAT32")} for _ in range(5)]
    every, points = [Point.of(plan, choices) for plan in itertools.product(*choices)], frontier(choices)
    assert not any(other.time < own.time and other.loss < own.loss for own in points for other in every)
    assert (points[0].time, points[-1].loss) == (min(own.time for own in every), min(own.loss for own in every))


def test_a_repeated_call_is_never_both_searched_and_held_out():
    split = samples.split([samples.SampleCall([np.full((2, 3), n % 20)], 2) for n in range(60)], 0)
    values = [[call.inputs[0].item(0) for call in part] for part in vars(split).values()]
    assert sorted(itertools.chain(*values)) == [*range(20)] and len(split.held_out) == 10


@pytest.mark.parametrize("geometry", [None, ([1, 1], [0, 0], [1, 1], False, [0, 0], 1)], ids=["linear", "convolution"])
def test_fitting_moves_an_outlying_channel_into_the_weights(geometry):
    x, weight = torch.randn(512, 32), torch.randn(16, 32)
    x[:, 3], weight[:, 3] = x[:, 3] * 60, weight[:, 3] / 60
    extremes, ones = torch.stack([*x.aminmax(dim=0)]), (1, 1) if geometry else ()
    layer = LayerWeights(weight.reshape(16, 32, *ones), geometry)
    fitter = Fitter([layer], [x.reshape(512, 32, *ones)], limits_pairs=False)
    (scheme,), error = fitter.fit(extremes, may_scale=True)
    assert scheme.input_factors.argmin() == 3 and error < _squared(fitter._int8_errors(LayerScheme())) / 10


def test_fitting_rotates_outliers_that_have_no_fixed_channel():
    x = torch.randn(512, 128) * (1 + 60 * (torch.rand(512, 128) < 0.01))
    fitter = Fitter([LayerWeights(torch.randn(16, 128))], [x], limits_pairs=False)
    (scheme,), error = fitter.fit(torch.stack([*x.aminmax(dim=0)]), may_scale=True)
    assert scheme.rotates and error < _squared(fitter._int8_errors(LayerScheme())) / 2


@pytest.mark.parametrize("geometry", [None, ([2], [1], [1], False, [0], 2)], ids=["linear", "convolution"])
def test_fitting_keeps_components_only_if_they_help_and_come_from_many_rows(geometry):
    def components(x):
        x = x.T[None] if geometry else x
        layer = LayerWeights(torch.randn(16, 48, 3) if geometry else torch.randn(16, 96), geometry)
        extremes = torch.stack([*x.transpose(0, 1).flatten(1).aminmax(dim=1)])
        (scheme,), _ = Fitter([layer], [x], limits_pairs=True).fit(extremes, may_scale=False)
        return scheme.input_components

    correlated = torch.rand(2000, 1).round() * torch.rand(96) + 0.01 * torch.rand(2000, 96)
    assert components(correlated).shape == (8, 144 if geometry else 96)
    assert components(correlated[:200]) is None and components(torch.randn(2000, 96)) is None
