"""Tests PyTorch models whose sizes depend on their data."""

import pytest
import torch
from torch import nn

import runner
from runner.errors import AssumptionError
from tests.support import Lambda, assert_close, python, together


def detector():
    def forward(m, x):
        rows = m.first(x).relu()
        kept = m.second(rows[x[:, 0] > 0])
        return {"kept": kept, "where": (x > 1).nonzero(), "total": kept.sum(0), "all": rows}

    return Lambda(forward, first=nn.Linear(8, 16), second=nn.Linear(16, 4))


def with_positive_rows(count, rows=9):
    x = torch.randn(rows, 8)
    x[:, 0] = torch.where(torch.randperm(rows) < count, 1.0, -1.0)
    return x


def test_a_selection_may_have_any_size_and_its_bundle_needs_no_torch():
    model = detector()
    compiled = runner.compile(model, with_positive_rows(0), dynamic=True)
    assert (compiled.recipe.name, compiled.verification.verified) == ("fused", True)
    assert [spec.shape for spec in compiled.signature.outputs] == [("found0", 4), ("found1", 2), (4,), ("batch", 16)]
    assert len(compiled.signature.stages) == 2  # The two selections share one break.
    for count, rows in [(0, 9), (1, 9), (1, 1), (0, 1), (30, 70)]:
        assert_close(compiled(x := with_positive_rows(count, rows)), model(x))
    compiled.save("model.tankrun")
    code = """
        import sys, numpy, runner
        kept = runner.load("model.tankrun")(numpy.eye(8, dtype="float32")[[0, 1, 0]])["kept"]
        print(kept.shape, "torch" in sys.modules)
    """
    assert python(code) == "(2, 4) False"


def test_a_profile_covers_every_stage_and_tuning_is_refused():
    model, x = detector(), with_positive_rows(3)
    profile = runner.profile(model, x, num_iterations=1, num_warmup_iterations=0)
    assert sum(row.calls for row in profile.dispatches if row.name.startswith("linear")) >= 2
    assert {row.name.partition("_")[0] for row in profile.dispatches if row.author == "iree"} == {"stage0", "stage1"}
    with pytest.raises(runner.RunnerError, match="runs in stages"):
        runner.tune(model, x, budget=1)


def test_each_way_of_selecting():
    def written(x):
        y = x.clone()
        y[x < 0] = x[x < 0].exp()
        return y

    def counted(x):
        count = (x > 0).sum()
        return torch.cat([x.flatten()[:count], torch.arange(count), x.flatten().topk(count.item()).values])

    def distinct(x):
        values, inverse, counts = x.round().unique(return_inverse=True, return_counts=True)
        return torch.cat([values, inverse.flatten(), counts])

    convolution = nn.Conv1d(5, 2, 3, padding=1)
    functions = {
        "masked_select": lambda x: x.masked_select(x[0] > 0),
        "where": lambda x: x[torch.where(x > 0.5)],
        "columns": lambda x: x[:, x[0] > 0],
        "stretched": lambda x: convolution(x.repeat_interleave((x[0].abs() * 3).long() + 1, 1)),
        "written": written,
        "counted": counted,
        "distinct": distinct,
    }
    model, inputs = together({name: (function, torch.randn(5, 6)) for name, function in functions.items()})
    model.convolution = convolution.eval()
    compiled = runner.compile(model, inputs, bisect_timeout=0)
    assert (compiled.recipe.name, compiled.verification.verified) == ("fused", True)
    for others in ([torch.randn(5, 6) for _ in inputs], [-torch.rand(5, 6) for _ in inputs]):
        assert_close(compiled(*others), model(*others))


@pytest.mark.parametrize("count", [0, 4])
def test_a_branch_on_a_found_size_is_checked_and_holds_for_the_example(count):
    def forward(x):
        rows = x[x[:, 0] > 0]
        return x[0] if rows.shape[0] == 0 else rows.mean(0)

    compiled = runner.compile(forward, x := with_positive_rows(count), verify=False)
    assert_close(compiled(x), forward(x))
    with pytest.raises(AssumptionError, match="sizes that tracing ruled out"):
        compiled(with_positive_rows(4 - count))
