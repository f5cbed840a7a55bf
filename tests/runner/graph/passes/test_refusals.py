import pytest
import torch
from torch import nn

import runner
from tests.support import stored_files


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(32), nn.Dropout(0.5)])
def test_training_mode_is_refused_and_the_model_is_untouched(layer, cache):
    before = {name: value.clone() for name, value in layer.state_dict().items()}
    with pytest.raises(runner.RunnerError, match=r"training mode.*\n.*eval\(\)"):
        runner.compile(layer, (torch.randn(4, 32),))
    torch.testing.assert_close(dict(layer.state_dict()), before)
    assert layer.training
    assert not stored_files(cache)


def test_training_mode_is_accepted_where_it_changes_nothing():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0)).train()
    assert runner.compile(model, (torch.randn(2, 4),)).verification.verified


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda x: x + torch.rand(3), "random numbers"),
        (lambda x: x * x.sum().item(), "depends on its data"),
        (lambda x: x + 1 if x.sum() > 0 else x, "cannot trace the model at .*test_refusals.py"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, lambda x: x[:2].cos(), (x,)).sum(), "shapes differ"),
        (lambda x: x @ torch.ones(5, 2), r"fails in PyTorch on the inputs \(x: float32\[3\]\)"),
        (lambda x: torch.linalg.inv(x.diag()), "cannot compile linalg.inv"),
        (lambda x: torch.nn.functional.one_hot(x.long()), "num_classes"),
        (lambda x: 3, "must return torch tensors"),
    ],
)
def test_what_cannot_be_compiled_is_refused_by_cause(model, cause):
    x = torch.ones(3)
    with pytest.raises(runner.RunnerError, match=cause):
        runner.compile(model, (x,))
    assert x.tolist() == [1, 1, 1]
