import pytest
import torch
from torch import nn

import runner


def test_an_input_index_is_checked_before_the_call():
    table = nn.Embedding(256, 8)
    compiled = runner.compile(table, (torch.tensor([[0, 255]]),))
    for bad in (-1, 256, 2**40):
        with pytest.raises(runner.RunnerError, match=f"`input` holds the index {bad}, and only 0 to 255"):
            compiled(torch.tensor([[3, bad]]))
    torch.testing.assert_close(compiled(torch.tensor([[255, 7]])), table.weight[[255, 7]][None])


@pytest.mark.parametrize(
    ("lookup", "lowest"),
    [
        (lambda x, i: nn.functional.embedding(i + 1, x), 0),
        (lambda x, i: x[i + 1], -5),
        (lambda x, i: x.T[:, i + 1], -5),
        (lambda x, i: x.index_select(0, i + 1), 0),
        (lambda x, i: x.gather(0, (i + 1)[:, None]), 0),
        (lambda x, i: x.scatter(0, (i + 1)[:, None], 7.0), 0),
        (lambda x, i: x.index_put((i + 1,), -x[:2]), -5),
    ],
)
def test_a_computed_index_is_checked_in_the_program(lookup, lowest):
    x, edges = torch.randn(5, 3), torch.tensor([lowest - 1, 3])
    compiled = runner.compile(lookup, (x, torch.tensor([0, 1])))
    torch.testing.assert_close(compiled(x, edges), lookup(x, edges))
    for bad in (lowest - 1, 5, 10**9):
        with pytest.raises(runner.RunnerError, match=f"holds the index {bad}, and only {lowest} to 4"):
            compiled(x, torch.tensor([0, bad - 1]))
