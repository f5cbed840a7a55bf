import pytest
import torch
from torch import nn

import runner
from tests.support import assert_close, mlp, python


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def compiled(model, **options):
    return torch.compile(model, backend="tankrun", options=options)


@torch.no_grad()
@pytest.mark.thorough
def test_changing_shapes_cost_one_more_compile_on_our_kernels(tiny_bert, compiles, tmp_path):
    model, _ = tiny_bert
    fast = compiled(model, additional_compile_args="--iree-hal-dump-executable-sources-to=dumps")
    for shape in [(2, 5), (3, 7), (4, 12), (2, 3)]:
        ids, mask = torch.randint(50, shape), torch.ones(shape, dtype=torch.int64).tril(2)
        assert_close(fast(ids, mask).last_hidden_state, model(ids, mask).last_hidden_state)
    assert len(compiles) == 2
    assert {"linear", "attention", "layer"} <= {path.name.split("_")[1] for path in (tmp_path / "dumps").iterdir()}


@pytest.mark.thorough
def test_views_strides_and_updates_survive_graph_breaks():
    def model(x, counter, scale):
        row, turned = x[1], (x * scale).T.sin()
        counter += 1
        if turned.sum() > -100:
            row.mul_(2)
        return turned.T.view(-1), row

    fast = compiled(model)
    for rows, scale in [(3, 2), (4, 5), (5, 7)]:
        theirs = (torch.randn(rows, 6), torch.zeros(()))
        ours = [tensor.clone() for tensor in theirs]
        torch.testing.assert_close((fast(*ours, scale), ours), (model(*theirs, scale), theirs))


@torch.inference_mode()
def run(model, x):
    return model(x)


def test_other_weights_and_changed_weights_give_their_own_answers(compiles):
    x, first, second = torch.randn(5, 8), mlp(), mlp()
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(first.parameters()), first.parameters())
    fast = compiled(lambda model, x: model(x))
    changes = [lambda: None, lambda: first[0].weight.detach()[3, 3].add_(1), lambda: first[0].bias.data.mul_(2)]
    for change in changes:
        change()
        for model in (first, second):
            assert_close(run(lambda x: fast(model, x), x), model(x))  # noqa: B023
    assert len(compiles) == 1


def test_a_buffer_that_the_model_updates_is_updated():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            return self.total.add_(x) * 2

    fast = compiled(Total())
    assert [fast(torch.ones(3))[0].item() for _ in range(3)] == [2, 4, 6]


def test_gradients_are_refused_rather_than_left_out():
    model, x = mlp(), torch.randn(5, 8)
    result = compiled(model)(x)
    assert_close(result, model(x))
    with pytest.raises(runner.RunnerError, match="computes no gradients"):
        result.sum().backward()


@pytest.mark.thorough
def test_a_second_process_compiles_nothing():
    code = """
        import sys, torch
        sys.addaudithook(lambda event, args: "Popen" in event and "iree-compile" in str(args[1]) and print("!"))
        layer = torch.compile(torch.nn.Linear(4, 3), backend="tankrun")
        print(*(tuple(layer(torch.randn(rows, 4)).shape) for rows in (2, 5, 9)))
    """
    assert [python(code) for _ in range(2)] == ["!\n!\n(2, 3) (5, 3) (9, 3)", "(2, 3) (5, 3) (9, 3)"]


@torch.no_grad()
def test_a_group_norm_takes_a_tensor_that_is_not_dense():
    def model(x):
        return nn.functional.group_norm(x.transpose(1, 2) * 2, 2)

    x = torch.randn(2, 3, 4, 5)
    assert_close(compiled(model)(x), model(x))
