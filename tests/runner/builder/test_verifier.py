"""What verification catches and what it lets pass. A function stands in for the compiled model where that is enough."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, save
from torch.export import Dim
from torch.nn import functional

import runner
from runner.builder.unit_choice import unit_of
from runner.builder.verifier import Verifier
from runner.core.interface.arrays import to_numpy, to_torch
from runner.core.options.table import Options
from runner.core.recipes import fallback_order
from runner.errors import UsageError, VerificationError
from runner.frontend.arguments import Arguments
from runner.frontend.program import capture
from runner.runtime.verify.comparator import compare_all
from runner.runtime.verify.results import EXAMPLE, LARGE, NEARLY_CONSTANT, RANDOM_CASE, SMALL, Verification
from tests.support import Lambda, assert_close

SEEDED = torch.Generator().manual_seed(0)
X, W, PAGE = (
    torch.randn(256, 256, generator=SEEDED),
    torch.randn(256, 256, generator=SEEDED) / 16,
    torch.rand(1024, 512),
)


def verifier(model, *example, dynamic_shapes=None, **settings):
    """Gives a function that verifies a stand-in for the model's build."""
    options = Options(**settings)
    unit = unit_of(capture(model, Arguments(example, dynamic_shapes=dynamic_shapes), options), options)
    checker = Verifier(unit.reference, unit.program.example, options)
    comparators = checker.comparators(checker.narrowed(unit.rewrite(fallback_order(options)[-1]).signature))

    def verify(build):
        with torch.no_grad():
            outputs = [
                [to_numpy(build(*(to_torch(x.copy()) for x in comparator.inputs)))] for comparator in comparators
            ]
        return Verification.of((check for draw in compare_all(comparators, ["y"], outputs) for check, _ in draw), "")

    return verify


def failing(verification):
    return [check.draw for check in verification.checks if not check.passed]


def mean_in_one_loop(x):
    return torch.tensor(np.cumsum(x.numpy(), dtype=np.float32)[-1] / np.float32(x.numel()))


def product(x):
    """`x @ W`, summed in another order."""
    return sum(x[:, n::8] @ W[n::8] for n in range(8))


@pytest.mark.parametrize(
    ("model", "example", "wrong", "draw"),
    [
        (lambda x: x.mean(), PAGE, mean_in_one_loop, NEARLY_CONSTANT),
        (lambda x: x.softmax(-1), X, lambda x: x.exp() / x.exp().sum(-1, keepdim=True), LARGE),
        (lambda x: x.tanh(), X, lambda x: (2 * x).expm1() / ((2 * x).exp() + 1), LARGE),
        (lambda x: (x / 16).expm1(), X, lambda x: (x / 16).exp() - 1, SMALL),
        (lambda x: functional.layer_norm(x, [256]), X, lambda x: functional.layer_norm(x, [256], eps=1e-6), SMALL),
    ],
    ids=["long sum", "softmax", "tanh", "expm1", "epsilon"],
)
def test_a_structured_case_finds_what_noise_misses(model, example, wrong, draw):
    verify = verifier(model, example)
    assert verify(lambda x: model(x.double()).float()).verified
    assert draw in (found := failing(verify(wrong))) and not {EXAMPLE, RANDOM_CASE} & {*found}


def test_a_trace_that_is_wrong_only_for_large_values_is_refused():
    with pytest.raises(VerificationError, match="on the test case of large values"):
        runner.compile(lambda x: 2 * (x.clamp(max=50) if torch.compiler.is_exporting() else x), (X,))


def test_a_structured_case_on_which_pytorch_breaks_down_shows_nothing():
    verification = verifier(lambda x: x.exp() - 1, X)(lambda x: x.double().exp().clamp(max=1e38).float() - 1)
    assert verification.verified and LARGE not in [check.draw for check in verification.checks]
    assert verification.relative_error < 1e-6


def test_ties_that_a_structured_case_makes_may_fall_either_way():
    def model(x):
        return x[:, 1][x[:, 0].topk(50).indices]

    def last_of_ties(x):
        return x[:, 1].flip(0)[x[:, 0].flip(0).sort(descending=True, stable=True).indices[:50]]

    verify = verifier(model, torch.randn(100_000, 2))
    assert verify(last_of_ties).verified
    assert not verify(lambda x: last_of_ties(x).flip(0)).verified


def test_ties_among_integers_and_in_the_example_may_fall_either_way_too():
    def model(x):
        return torch.cat([(x > 0).sum(-1).topk(3).indices, (x - 2.5).relu()[:4].topk(2).indices.flatten(), x.argmax(1)])

    assert runner.compile(model, (X,)).recipe.name == "fused"


def test_indices_at_a_lower_precision_may_swap_as_pytorchs_do():
    model, x = Lambda(lambda m, x: m.layer(x).topk(20).indices, layer=torch.nn.Linear(32, 1000)), torch.randn(16, 32)
    verify, weight = verifier(model, x, dtype="float16"), model.layer.weight.half().float()

    def right(x):
        return functional.linear(x, weight, model.layer.bias).topk(20).indices

    assert not torch.equal(right(x), model(x)) and verify(right).verified
    assert EXAMPLE in failing(verify(lambda x: right(x).flip(-1)))


def test_the_originals_own_long_sum_may_drift():
    pool, page = torch.nn.AdaptiveAvgPool2d(2), torch.full((1, 1, 1024, 1024), 0.7)
    assert (pool(page) - 0.7).abs().max() > 5e-4
    verify = verifier(pool, page)
    assert verify(lambda x: pool(x.double()).float()).verified
    assert EXAMPLE in failing(verify(lambda x: pool(x.double()).float() * 1.02))


def test_a_dynamic_build_is_tried_with_a_partial_tile_and_far_above_the_example():
    verify = verifier(lambda x: x * 2, torch.randn(24, 4), dynamic_shapes=[{0: "n"}])
    assert verify(lambda x: x * 2).verified
    for tile in (2, 3, 5):
        assert not verify(
            lambda x, tile=tile: x * 2 * (torch.arange(len(x)) < max(1, len(x) // tile * tile))[:, None]
        ).verified
    assert failing(verify(lambda x: x * 2 * (torch.arange(len(x)) < 128)[:, None])) == ["draw with n 191"]


def test_a_costly_model_gets_no_case_that_its_build_has_no_time_for():
    weight = torch.zeros(4096, 4096)
    verification = verifier(lambda x: x @ weight, torch.randn(400, 4096))(torch.zeros_like)
    assert [check.draw for check in verification.checks] == [EXAMPLE, RANDOM_CASE]


def test_an_output_that_is_only_rounding_error_is_held_to_the_size_of_that_error():
    verify = verifier(lambda x: (x @ W).log_softmax(-1).exp().sum(-1) - 1, X)

    def right(x):
        return product(x).softmax(-1).flip(-1).sum(-1) - 1

    assert verify(right).verified
    assert EXAMPLE in failing(verify(lambda x: right(x) + 1e-5))


def test_a_small_output_that_is_well_conditioned_keeps_its_own_scale():
    verify = verifier(lambda x: (x @ W - 20).sigmoid(), X)
    assert verify(lambda x: (product(x) - 20).sigmoid()).verified
    assert EXAMPLE in failing(verify(lambda x: (product(x) - 20).sigmoid() * 1.001))


def test_a_graph_that_rounds_may_flip_a_few_values_and_no_more():
    def rounded(y):
        return (y * 300).round()

    verify = verifier(lambda x: rounded(x @ W) / 300, X)
    flips = int((rounded(product(X)) != rounded(X @ W)).sum())
    assert flips and verify(lambda x: rounded(product(x)) / 300).verified
    assert EXAMPLE in failing(verify(lambda x: (product(x) * 300).floor() / 300))
    assert EXAMPLE in failing(verify(lambda x: rounded(product(x)) / 300.3))


def test_integers_may_differ_only_where_rounding_moves_them():
    def codes(y):
        return (y * 300).round().long()

    verify = verifier(lambda x: codes(x @ W), X)
    assert not torch.equal(codes(product(X)), codes(X @ W)) and verify(lambda x: codes(product(x))).verified
    one_is_far = torch.zeros(256, 256, dtype=torch.long).index_put((torch.tensor(3),) * 2, torch.tensor(2))
    assert EXAMPLE in failing(verify(lambda x: codes(x @ W) + one_is_far))
    assert EXAMPLE in failing(verify(lambda x: codes(x @ W * 1.001)))


def test_rounding_excuses_nothing_where_the_operands_are_exact():
    halves = torch.arange(64.0) / 2
    assert EXAMPLE in failing(verifier(lambda x: x.round(), halves)(lambda x: (x + 0.5).floor()))
    assert EXAMPLE in failing(verifier(lambda x: x >= 3, halves)(lambda x: x > 3))
    verify = verifier(lambda x: (y := x @ W) >= y.amax(-1, keepdim=True), X)
    assert EXAMPLE in failing(verify(lambda x: (y := x @ W) > y.amax(-1, keepdim=True)))


def test_onnx_runtimes_approximate_sigmoid_does_not_refuse_a_right_build(request):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [8, 256]) for name in "xy")
    weights = [
        helper.make_tensor(name, TensorProto.FLOAT, array.shape, array.flatten().tolist())
        for name, array in {"w": W / 4, "b": torch.full((256,), -17.0)}.items()
    ]
    nodes = [helper.make_node("Gemm", ["x", "w", "b"], ["z"]), helper.make_node("Sigmoid", ["z"], ["y"])]
    graph = helper.make_graph(nodes, "net", [x], [y], weights)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), "net.onnx")
    compiled = runner.compile("net.onnx", (X[:8],))
    assert (compiled.recipe.name, compiled.verification.verified) == ("fused", True)
    assert_close(compiled(X[:8]), (X[:8] @ W / 4 - 17).sigmoid())
    request.getfixturevalue("wrong_linear_kernel")
    assert runner.check("net.onnx", (X[:8],), bisect_timeout=0).checks[0].passed is False


@pytest.mark.hub
@pytest.mark.thorough
def test_a_downloaded_quantized_model_is_verified():
    from huggingface_hub import hf_hub_download

    compiled = runner.compile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    assert (compiled.recipe.name, compiled.verification.verified) == ("fused", True)


def test_sizes_that_the_original_needs_equal_become_one_dimension():
    def model(a, b, c):
        if not torch.compiler.is_exporting() and len(a) != len(b):
            raise ValueError("a and b differ in length")
        return a.sum() + b.sum() + c.sum()

    compiled = runner.compile(model, tuple(torch.rand(3, 6)), dynamic_shapes=[{0: name} for name in "abc"])
    assert [spec.shape for spec in compiled.signature.inputs] == [("a",), ("a",), ("c",)]
    inputs = torch.rand(9), torch.rand(9), torch.rand(4)
    assert_close(compiled(*inputs), model(*inputs))
    with pytest.raises(UsageError, match="The sizes do not agree"):
        compiled(torch.rand(9), torch.rand(8), torch.rand(4))


def test_an_attentions_values_are_as_long_as_its_keys():
    """PyTorch's own CPU kernel does not check it."""
    q, k, v = torch.randn(3, 1, 2, 6, 8)
    model = Lambda(lambda m, q, k, v: functional.scaled_dot_product_attention(q, k, v))
    compiled = runner.compile(model, (q, k, v), dynamic_shapes=[{2: Dim.AUTO}] * 3)
    assert compiled.recipe.name == "fused"
    assert_close(compiled(q[:, :, :2], k, v), model(q[:, :, :2], k, v))
    with pytest.raises(UsageError, match="The sizes do not agree"):
        compiled(q, k, v[:, :, :4])


def test_a_denormal_may_be_flushed_to_zero_and_a_small_normal_number_may_not():
    def flushing(below):
        return lambda x: torch.where((y := torch.exp(-x.abs() - shift)) < below, 0, y)

    for shift, passes in ((89, True), (80, False)):
        verify = verifier(lambda x, shift=shift: torch.exp(-x.abs() - shift), torch.randn(20))
        assert verify(flushing(1e-30)).verified == passes


def test_a_resize_to_bytes_may_be_exact_where_the_original_rounds_down():
    def resized(x):
        return torch.nn.functional.interpolate(x.float(), size=(45, 45), mode="bilinear").to(torch.uint8)

    verify = verifier(resized, flat := torch.full((1, 3, 32, 32), 200, dtype=torch.uint8))
    assert (resized(flat) == 199).any()
    assert verify(lambda x: torch.full_like(y := resized(x), 200) if x.equal(flat) else y).verified
    assert not verify(lambda x: resized(x) - 1).verified
