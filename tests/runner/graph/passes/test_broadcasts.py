import pytest
import torch

from runner.errors import UsageError
from tests.support import Lambda, assert_close, build


def test_an_axis_whose_size_is_computed_and_is_1_broadcasts():
    table = torch.randn(1, 40)

    def biased(_, x):  # MPT slices its position bias like this.
        rows, columns = x.shape
        bias = table[max(0, 1 - rows) :, max(0, 40 - columns) :]
        return torch.stack([x + bias, torch.where(x > 0, bias, x), bias.expand_as(x), x * x[: rows // 8]])

    compiled = build(model := Lambda(biased), (torch.randn(9, 7),), dynamic_shapes=[["rows", "columns"]])
    for x in (torch.randn(9, 7), torch.randn(15, 33)):
        assert_close(compiled(x), model(x))
    with pytest.raises(UsageError, match="rows"):
        compiled(torch.randn(16, 7))
