import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

import runner


def asserting(x):
    assert (x > 0).all()
    return x


def exporting(x):
    if torch.compiler.is_exporting():
        raise NotImplementedError("not for export")
    return x


def attending(x):
    heads = x.expand(1, 1, 16, 16)
    return flex_attention(heads, heads, heads)


@pytest.mark.parametrize(
    ("model", "ending"),
    [
        (lambda x: x + 1 if x.sum() > 0 else x, "\nPython control flow.*"),
        (asserting, "\n.*_assert_async.*"),
        (lambda x: torch.from_numpy(x.numpy() + 1), "\n.*torch's own ops.*"),
        (exporting, r"test_advice.py:\d+: NotImplementedError: not for export"),
        pytest.param(attending, "\nUse scaled_dot_product_attention.*", marks=pytest.mark.thorough),
    ],
)
def test_advice_fits_its_cause_or_is_left_out(model, ending):
    with pytest.raises(runner.RunnerError, match=ending + r"\Z"):
        runner.compile(model, (torch.ones(16),))


def test_an_unknown_architecture_is_not_blamed_on_missing_files(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "not_invented_yet"}')
    with pytest.raises(runner.RunnerError, match=r"\nA newer transformers may have it.\Z"):
        runner.compile(tmp_path)
