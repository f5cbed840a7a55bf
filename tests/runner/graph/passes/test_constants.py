import pytest
import torch
from torch import nn

import runner
from tests.support import assert_close, with_statistics


def table():
    model = nn.Embedding(200, 16)
    model.weight.data[150, 3] = 95535
    return model, torch.tensor([1, 2])


def matrix():
    model = nn.Sequential(nn.Linear(16, 16))
    model[0].weight.data[3, 3] = -95535
    return model, torch.zeros(2, 16)


def folded():
    """Returns a model whose weights each fit in float16, but overflow it once the batch norm is folded in."""
    model = nn.Sequential(nn.Conv2d(16, 16, 1), with_statistics(nn.BatchNorm2d(16)))
    model[0].weight.data[3, 3], model[1].weight.data[3] = 900, 900
    return model, torch.zeros(1, 16, 4, 4)


@pytest.mark.parametrize("case", [table, matrix, folded])
def test_a_weight_that_overflows_float16_is_refused_without_verification(case):
    model, x = case()
    with pytest.raises(runner.RunnerError, match=r"weight`.* holds .*, and float16 ends at 65504.\n.*bfloat16"):
        runner.compile(model.eval(), (x,), dtype="float16", verify=False)


def test_a_stored_program_does_not_take_such_a_weight_but_takes_one_that_was_infinite(compiles):
    model, ids = table()
    model.weight.data = model.weight.data.half().float()
    compiled = runner.compile(model, (ids,), dtype="float16", verify=False)
    assert_close(compiled(ids + 149), model(ids + 149))
    with pytest.raises(runner.RunnerError, match="holds 95535"):
        runner.compile(table()[0], (ids,), dtype="float16")
    assert len(compiles) == 1
