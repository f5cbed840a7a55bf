import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import runner
from tests.support import Lambda, assert_close, mlp, python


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


def two_tables():
    tables = {"first": nn.Embedding(200, 16), "second": nn.Embedding(200, 16)}
    model = Lambda(lambda m, i: m.layer(m.first(i) + m.second(i.view(-1))) * m.scale, **tables, layer=nn.Linear(16, 64))
    model.register_buffer("scale", torch.ones(64))
    return model


def step(model, ids, **kind):
    with torch.enable_grad():
        model.zero_grad()
        model(ids).sum().backward()
        torch.optim.Adam([model.first.weight, model.second.weight], lr=0.5, **kind).step()


@torch.no_grad()
def test_no_way_to_change_a_weight_leaves_it_stale(compiles):
    model, ids = two_tables(), torch.tensor([20, 30])
    fast, view = compiled(model, verify=False), model.layer.weight.detach().numpy()

    def swap_rows():
        view[[9, 11]] = view[[11, 9]]

    changes = [
        lambda: step(model, ids, fused=True),
        lambda: step(model, ids, foreach=True),
        lambda: model.second.weight.data[30, 7].add_(1),
        lambda: model.scale.data[20].add_(1),
        swap_rows,
        lambda: setattr(model.layer.bias, "data", torch.randn(64)),
        lambda: torch.utils.swap_tensors(model.layer.bias, nn.Parameter(torch.randn(64))),
        lambda: model.load_state_dict(two_tables().state_dict()),
        lambda: model.load_state_dict(two_tables().state_dict(), assign=True),
        lambda: model.first.weight.data[150, 7].add_(1),  # The next call does not read this row, and the last does.
    ]
    fast(ids)
    for change in changes:
        change()
        assert_close(fast(ids), model(ids))
    assert_close(fast(ids + 130), model(ids + 130))
    with pytest.raises(runner.RunnerError, match="holds the index 220"):
        fast(ids + 190)
    assert len(compiles) == 1


@torch.inference_mode()
@pytest.mark.parametrize("frozen", [False, True])
def test_frozen_weights_are_not_read_in_each_call(frozen):
    layer, x = nn.Linear(16, 64), torch.randn(2, 16)
    fast = compiled(layer, frozen=frozen)
    before = fast(x)
    layer.weight[9, 9] += 1  # An inference tensor has no version counter.
    assert_close(fast(x), before if frozen else layer(x))
    layer.weight.data = torch.randn(64, 16)
    assert_close(fast(x), layer(x))


@torch.no_grad()
def test_replaced_weights_leave_nothing_behind():
    def usage():
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return resident, len(os.listdir("/proc/self/fd"))

    # Above 32 MiB, malloc gives each block back to the system as soon as it is freed.
    layer, x = nn.Linear(4096, 2100, bias=False), torch.randn(1, 4096)
    fast, usages = compiled(layer, verify=False), []
    for turn in range(7):
        if turn > 4:
            layer.weight = nn.Parameter(torch.randn_like(layer.weight))
        else:
            layer.weight.data = torch.randn_like(layer.weight)
        assert_close(fast(x), layer(x))
        usages.append(usage())
    sizes, descriptors = zip(*usages[1:], strict=True)
    assert max(sizes) - sizes[0] < 1.5 * layer.weight.nbytes and max(descriptors) == descriptors[0]


def test_checks_on_values_are_kept():
    def model(classes, positive, divisor):
        torch._assert_async((positive > 0).all())
        torch._dynamo.graph_break()
        torch._assert_async((positive < 9).all(), "too large")
        return nn.functional.one_hot(classes, 5) // divisor

    fast, one = compiled(model), torch.tensor([1])
    assert_close(fast(one, one + 0, one + 0), model(one, one, one))
    for values, cause in [
        ((5, 1, 1), "one_hot"),
        ((1, 0, 1), "_assert_async"),
        ((1, 9, 1), "large"),
        ((1, 1, 0), "zero"),
    ]:
        with pytest.raises((runner.RunnerError, RuntimeError), match=cause):
            fast(*(one * value for value in values))


def test_several_threads_may_compile_at_once():
    shared, x = mlp(), torch.randn(5, 8)

    @torch.no_grad()
    def work(number):
        model = shared if number < 2 else mlp()
        fast = compiled(model) if number > 2 else runner.compile(model, (x,))
        return model, fast(x)

    with ThreadPoolExecutor(5) as pool:
        for model, result in list(pool.map(work, range(5))):
            assert_close(result, model(x))


def test_a_buffer_that_the_model_updates_is_updated():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            return self.total.add_(x) * 2

    fast = compiled(Total())
    assert [fast(torch.ones(3))[0].item() for _ in range(3)] == [2, 4, 6]


def test_a_matrix_inverse_is_refused_by_name():
    with pytest.raises(Exception, match=r"cannot compile linalg\.inv"):
        compiled(lambda x: torch.linalg.inv(x + 1))(torch.eye(3))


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


@pytest.mark.thorough
def test_several_threads_may_be_the_first_to_ask_for_the_backend():
    code = """
        import torch, torch._dynamo
        from concurrent.futures import ThreadPoolExecutor
        torch._dynamo.list_backends()
        print(len([*ThreadPoolExecutor(4).map(lambda _: torch.compile(torch.sin, backend="tankrun"), range(4))]))
        from runner.api.dynamo.backend import backend
        print(torch._dynamo.lookup_backend("tankrun") is backend)
    """
    assert python(code) == "4\nTrue"
