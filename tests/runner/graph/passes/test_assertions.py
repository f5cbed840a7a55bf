from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional

import runner
from runner.codegen.lowering import lower
from runner.core.options.table import Options
from runner.core.targets import cpu
from runner.frontend.arguments import Arguments
from runner.frontend.lifted import Lifted
from runner.frontend.onnx.ops.table import TABLE
from runner.frontend.onnx.values import Untranslatable
from runner.frontend.program import capture
from runner.graph.passes.decompose import decompose
from runner.graph.passes.pipeline import portable_form
from tests.runner.frontend.onnx.graphs import saved
from tests.support import Lambda

LEAST = torch.iinfo(torch.int64).min


def assert_rejected_as_in_pytorch(model, compiled, good, cases):
    """Asserts that both models reject each case, which is a change to the good inputs and the expected message."""
    for changes, cause in cases:
        inputs = good | {name: torch.tensor(values, dtype=good[name].dtype) for name, values in changes.items()}
        with pytest.raises((RuntimeError, IndexError)):
            model(**inputs)
        with pytest.raises(runner.RunnerError, match=cause):
            compiled(**inputs)
    torch.testing.assert_close(compiled(**good), model(**good))


def divisions(a, floor, rest, fmod, trunc, narrow, under):
    quotients = a // floor, a % rest, a.fmod(fmod), a.div(trunc, rounding_mode="trunc")
    return *quotients, a.int() // narrow, 7 % under, a // -1, a % -1, a.to(torch.uint8) // narrow.to(torch.uint8)


@pytest.mark.parametrize("device", ["cpu", pytest.param("vulkan", marks=[pytest.mark.vulkan, pytest.mark.thorough])])
def test_an_integer_division_never_traps(device):
    good = {name: torch.tensor([3, -1, -2]) for name in ("floor", "rest", "fmod", "trunc", "under")}
    good |= {"a": torch.tensor([7, 5, 9]), "narrow": torch.tensor([3, -1, -2], dtype=torch.int32)}
    compiled = runner.compile(divisions, kwargs=good, device=device)
    cases = [({name: [1, 0, 1]}, "divided by zero") for name in good if name != "a"]
    assert_rejected_as_in_pytorch(divisions, compiled, good, cases)
    extreme = good | {"a": torch.tensor([LEAST, LEAST, 9]), "trunc": torch.tensor([3, 1, -1])}
    torch.testing.assert_close(compiled(**extreme), divisions(**extreme))
    with pytest.raises(runner.RunnerError, match="divided by -1, which overflows"):
        compiled(**extreme | {"trunc": good["trunc"]})  # PyTorch itself dies of this one.


def test_a_divisor_may_be_a_weight_or_a_size():
    zero = torch.tensor([0])
    with pytest.raises(runner.RunnerError, match="divided by zero"):
        runner.compile(lambda a: a // zero, (torch.tensor([4]),), verify=False)(torch.tensor([4]))
    compiled = runner.compile(lambda a: a % (a.shape[0] - 2), (torch.arange(7),), dynamic=True)
    assert compiled(torch.arange(5)).tolist() == [0, 1, 2, 0, 1]
    with pytest.raises(runner.RunnerError, match="divided by zero"):
        compiled(torch.arange(2))


def test_a_size_that_divides_another_must_not_be_zero():
    compiled = runner.compile(lambda x: x + 100 // (x.shape[0] - 2) + 7 % (x.shape[0] - 1), torch.ones(9), dynamic=True)
    assert compiled(torch.zeros(4)).tolist() == [51] * 4
    for size in (1, 2):
        with pytest.raises(runner.RunnerError, match=r"!= 0|from 2 up"):
            compiled(torch.ones(size))


@pytest.mark.parametrize(("own", "dtype"), [(torch.float16, None), (torch.float32, "int8")])
def test_checks_are_kept_in_other_precisions(own, dtype):
    model = Lambda(lambda m, i: m.layer(functional.one_hot(i, 5).to(own)), layer=torch.nn.Linear(5, 16).to(own))
    with pytest.raises(runner.RunnerError, match="class of one_hot"):
        runner.compile(model, (torch.tensor([1, 4]),), dtype=dtype)(torch.tensor([1, 5]))


@pytest.mark.filterwarnings("ignore:.*IREE's importer")
@pytest.mark.parametrize("other", ["Relu", "Erf"])
def test_an_onnx_division_never_traps(other, monkeypatch):
    monkeypatch.delitem(TABLE, "Erf")  # With neither way to translate it, IREE imports the whole model.
    monkeypatch.setattr("runner.frontend.onnx.single_op.call", mock.Mock(side_effect=Untranslatable("no")))
    path = saved(f"""g (int32[2] a, int32[2] b, int32[2] c, float[1, 1] x) => (int32[2] q, int32[2] r, float y) {{
        q = Div(a, b) r = Mod(a, c) t = {other}(x) y = ReduceSum<keepdims = 0>(t) }}""")
    good, zero, least, minus = np.array([[7, -2], [1, 0], [-(2**31), 5], [-1, -1]], np.int32)
    x = np.ones((1, 1), np.float32)
    compiled = runner.compile(path, (good, good, good, x))
    assert compiled.recipe.own_kernels == (other == "Relu")
    for inputs in ((good, zero, good), (good, good, zero), (least, minus, good)):
        with pytest.raises(runner.RunnerError, match=r"divided by (zero|-1)"):
            compiled(*inputs, x)
    assert [result.tolist() for result in compiled(least, good, minus, x)[:2]] == [[-306783378, -2], [0, 0]]


def checks(classes, plain, named, number, flag, every, added, indices, mask, chosen, probability, q):
    torch._assert_async((plain > 0).all())
    torch._assert_async(named.sum(), "the sum is zero")
    torch._check(number.max().item() * 2 <= number.shape[0] + 0.5)
    torch._check(flag.any().item())
    torch._check(added[0].item() == 0)
    torch._check(classes[0].item() % 4 != 3)
    torch._check_tensor_all(every < 5)
    return (
        functional.one_hot(classes, 5),
        plain.index_add(0, added, named),
        functional.max_unpool1d(plain.view(2, 1, 1), indices.view(2, 1, 1), 2),
        plain.masked_scatter(mask, named[:1]),
        torch.cat([plain, named]).index_put((chosen,), named),
        functional.binary_cross_entropy(probability, probability.new_ones(2)),
        plain.quantile(q),
    )


def test_the_checks_that_pytorch_makes_on_values_are_kept(tmp_path):
    good = {name: torch.ones(2) for name in ("plain", "named", "number", "every", "probability", "q")}
    good |= {name: torch.tensor([0, 1]) for name in ("classes", "added", "indices")}
    good |= {name: torch.tensor([True, False]) for name in ("flag", "mask")}
    good |= {"chosen": torch.tensor([True, False, True, False])}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("runner.builder.verifier.warn", lambda message: None)  # PyTorch rejects most other inputs.
        runner.compile(checks, kwargs=good).save(tmp_path / "bundle")
    cases = [
        ({"classes": [0, 5]}, "class of one_hot"),
        ({"classes": [0, -1]}, "class of one_hot"),
        ({"classes": [3, 0]}, "torch._check"),
        ({"plain": [1, 0]}, "torch._assert_async is false"),
        ({"named": [1, -1]}, "the sum is zero"),
        ({"number": [1, 1.3]}, "torch._check"),
        ({"flag": [False, False]}, "torch._check"),
        ({"every": [1, 5]}, "torch._check"),
        ({"added": [1, 0]}, "torch._check"),
        ({"added": [0, -1]}, "index_add"),
        ({"indices": [2, 0]}, "max_unpool"),
        ({"mask": [True, True]}, "masked_scatter"),
        ({"chosen": [True, False, False, False]}, "one element for each value"),
        ({"probability": [0.5, 1.5]}, "binary_cross_entropy"),
        ({"q": [0.5, -0.1]}, "quantile"),
    ]
    assert_rejected_as_in_pytorch(checks, runner.load(tmp_path / "bundle"), good, cases)


def test_only_the_branch_that_is_taken_is_checked():
    def model(flag, a, b):
        return torch.cond(flag, lambda a, b: a // b + a[b], lambda a, b: a + b, (a, b))

    good = {"flag": torch.tensor(False), "a": torch.tensor([5, 7]), "b": torch.tensor([0, 9])}
    compiled = runner.compile(model, kwargs=good)
    cases = [({"flag": True, "b": [0, 1]}, "divided by zero"), ({"flag": True, "b": [1, 9]}, "holds the index 9")]
    assert_rejected_as_in_pytorch(model, compiled, good, cases)


def test_a_portable_program_keeps_its_assertions():
    program = capture(lambda a, b: a // b, Arguments((torch.tensor([4, 5]), torch.tensor([2, 3]))), Options())
    graph, _ = portable_form(decompose(program.exported, is_training=False))
    lifted = Lifted(lower(graph, cpu.host_level()), {}, program.signature)
    assert lifted(torch.tensor([4, -5]), torch.tensor([2, 3]))[0].tolist() == [2, -2]
    with pytest.raises(RuntimeError, match="divided by zero"):
        lifted(torch.tensor([4, 5]), torch.tensor([2, 0]))
