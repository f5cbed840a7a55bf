import pytest
import torch
from torch import nn
from torch.export import Dim

import runner
from runner.codegen.kernels.cpu.tiles import RowTiles
from runner.errors import RunnerWarning, UsageError
from tests.support import Lambda, assert_close, mlp, python


def test_one_bundle_serves_every_batch_and_length_without_torch(tiny_bert, compiles):
    model, folder = tiny_bert
    compiled = runner.compile(folder, dynamic=True)
    assert str(compiled.signature.inputs[1]) == "attention_mask: int64[batch, length]"
    sizes = [check.draw.split()[3::2] for check in compiled.verification.checks if "with" in check.draw]
    assert len({tuple(pair) for pair in sizes if "1," not in pair and pair[0] != pair[1] + ","}) >= 2
    for shape in [(1, 1), (1, 14), (5, 2), (13, 11)]:
        ids = torch.randint(50, shape)
        assert_close(compiled(ids).last_hidden_state, model(ids).last_hidden_state)
    with pytest.raises(UsageError, match="axis 1 of `input_ids` is 15, and `length` may be from 1 to 14"):
        compiled(torch.ones(1, 15, dtype=torch.int64))
    assert runner.compile(folder, dynamic=True, input_shape="3,5").cache == "hit"
    compiled.save("bundle")
    code = """
        import runner, sys, numpy
        print(runner.load("bundle")(numpy.ones((7, 3), int))[0].shape, "torch" in sys.modules)
    """
    assert (python(code), len(compiles)) == ("(7, 3, 16) False", 1)


def test_a_view_may_merge_two_dynamic_axes():
    def model(x):
        return x.view(*x.shape[:2], 4, 8).softmax(-1).view(-1, 32)

    compiled = runner.compile(model, (torch.randn(3, 5, 32),), dynamic_shapes=({0: Dim("b"), 1: Dim("s")},))
    x = torch.randn(8, 2, 32)
    assert_close(compiled(x), model(x))


def test_sizes_that_must_agree_and_bounds_are_checked_on_every_call():
    k = Dim("k", min=3, max=12)
    compiled = runner.compile(
        lambda a, b: a @ b, (torch.ones(3, 4), torch.ones(4, 5)), dynamic_shapes={"a": {1: k}, "b": {0: k}}
    )
    assert compiled(torch.ones(3, 9), torch.ones(9, 5))[0, 0] == 9
    with pytest.raises(UsageError, match="axis 0 of `b` is 9, and it must be 4, since axis 1 of `a` is 4"):
        compiled(torch.ones(3, 4), torch.ones(9, 5))
    for size in (2, 13):
        with pytest.raises(UsageError, match="`k` may be from 3 to 12"):
            compiled(torch.ones(3, size), torch.ones(size, 5))


def test_a_branch_on_a_size_holds_the_calls_to_that_branch():
    def model(x):
        return x.view(-1, 4).sum(0) if x.shape[0] % 4 == 0 else x

    compiled = runner.compile(model, (torch.ones(16),), dynamic=True)
    assert compiled(torch.ones(40)).tolist() == [10] * 4
    with pytest.raises(UsageError, match="41"):
        compiled(torch.ones(41))


def test_a_size_of_one_is_refused_where_the_model_treats_it_otherwise():
    compiled = runner.compile(lambda x: x.squeeze().sum(0), (torch.ones(3, 4),), dynamic_shapes=[["rows", None]])
    with pytest.raises(UsageError, match="`rows` may be from 2 up"):
        compiled(torch.ones(1, 4))


def test_a_size_of_one_is_tested_where_the_other_sizes_allow_it():
    def model(x):
        return x.reshape(-1, 4) * (2 if x.shape[0] == 1 else 1)

    with pytest.raises(UsageError, match="`batch` may be from 2 up"):
        runner.compile(model, (torch.randn(2, 6),), dynamic=True)(torch.ones(1, 8))


def test_sizes_may_be_derived_nested_and_used_as_numbers():
    def model(parts):
        short, long = parts["short"], parts["long"][0]
        return (short + long[::2]) / short.shape[0] ** 0.5, torch.arange(long.shape[0] - 1)

    def parts(size):
        return {"short": torch.randn(size), "long": [torch.randn(2 * size)]}

    n, other = Dim("n"), parts(7)
    compiled = runner.compile(model, (parts(4),), dynamic_shapes={"parts": {"short": {0: n}, "long": [{0: 2 * n}]}})
    torch.testing.assert_close(compiled(other), model(other))
    with pytest.raises(UsageError, match="must be 14"):
        compiled(other | {"long": [torch.ones(15)]})


def test_an_index_is_checked_against_a_dynamic_size():
    compiled = runner.compile(lambda x, i: x[i], (torch.randn(5, 2), torch.tensor([1])), dynamic_shapes={"x": {0: "n"}})
    assert compiled(torch.eye(9, 2), torch.tensor([-8])).tolist() == [[0, 1]]
    with pytest.raises(UsageError, match="holds the index 3, and only -3 to 2"):
        compiled(torch.ones(3, 2), torch.tensor([3]))


def test_several_indices_of_dynamic_sizes_broadcast():
    def model(x, i):
        rows = torch.arange(x.shape[0])[:, None]
        return x[rows, i], x[rows, :, i], x[:, i, i - 1]

    compiled = runner.compile(model, (torch.randn(3, 5, 4), torch.tensor([1, 2])), dynamic_shapes=[["b", "s"], ["n"]])
    x, i = torch.randn(2, 7, 4), torch.tensor([3, -2, 0])
    torch.testing.assert_close(compiled(x, i), model(x, i), rtol=0, atol=0)


def test_a_fault_that_only_other_sizes_show_is_found(monkeypatch):
    def five_rows_at_most(tiles, k, first, stop, body):
        with k.loop(0, k.min(tiles.rows, 5)) as row:
            body(first, [row])

    monkeypatch.setattr(RowTiles, "_each_dynamic", five_rows_at_most)
    with pytest.warns(RunnerWarning, match="wrong in `output` on the test case with batch"):
        runner.compile(nn.Linear(4, 4), (torch.randn(5, 4),), dynamic=True)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"input": {1: "features"}}, "Axis 1 of `input` cannot be dynamic: the model fixes it at 8"),
        ({"x": {0: "batch"}}, "over the arguments: input"),
        ({"input": {2: "batch"}}, "its axes, 0 to 1"),
        ({"input": {0: 1.5}}, "Use a Dim, a name or None"),
        ({"input": {0: Dim("batch", max=4)}}, "axis 0 of `input` is 5, and `batch` may be from 1 to 4"),
    ],
)
def test_mistakes_are_usage_errors(shapes, message):
    with pytest.raises(UsageError, match=message):
        runner.compile(mlp(), (torch.randn(5, 8),), dynamic_shapes=shapes)


def test_a_model_with_no_size_to_vary_says_so():
    with pytest.warns(RunnerWarning, match="not dynamic"):
        runner.compile(Lambda(lambda m, x: x.view(6) + m.w, w=torch.ones(6)), (torch.ones(6),), dynamic=True)
