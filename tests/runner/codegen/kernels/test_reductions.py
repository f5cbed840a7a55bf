import math

import torch

from tests.support import AVX2, AVX512, SSE, check_kernels, check_shapes, each_unit, rewritten, together


def sums(outer, length, inner):
    def compute(x):
        rows = x.flatten(1)
        return torch.cat([y.flatten() for y in (x.sum(1), x.cumsum(1), rows.softmax(1) * 99, rows.log_softmax(1))])

    return compute, torch.randn(outer, length, inner)


@each_unit
def test_sums_and_softmaxes(unit):
    choices = range(1, 6), range(65, 200), (1, 1, *range(2, 70, 9))
    examples = [(40, 1500, 1, AVX2), (2, 128, 64, AVX512), (3, 1100, 33, SSE)]
    check_shapes(sums, choices, examples, ["Sum", "RunningSum", "Softmax", "Softmax"], unit)


def gemm(batch, M, K, N, is_transposed):
    if is_transposed:
        return lambda a, b: a.mT @ b.mT, torch.randn(batch, K, M), torch.randn(batch, N, K)
    return lambda a, b: a @ b[..., 1:], torch.randn(batch, M, K), torch.randn(batch, K, N + 1)


@each_unit
def test_gemms_with_a_long_k(unit):
    choices = range(1, 4), range(2, 40), range(1025, 1300), range(2, 70), (False, True)
    examples = [(1, 1, 9000, 1, False, AVX2), (2, 14, 1536, 64, False, AVX512)]
    check_shapes(gemm, choices, examples, ["BatchedProduct"], unit)


def test_infinities_and_nan_go_where_they_do_in_pytorch():
    x = torch.randn(70, 70)
    x[1, 3], x[2, 69], x[3, 20], x[4], x[5, :66] = math.inf, math.nan, -math.inf, -math.inf, -math.inf
    functions = {
        "sum": lambda x: x.sum(1),
        "running along": lambda x: x.cumsum(1),
        "running down": lambda x: x.cumsum(0),
        "softmax": lambda x: x.softmax(1),
        "log softmax": lambda x: x.log_softmax(1),
    }
    model, inputs = together({name: (function, x.clone()) for name, function in functions.items()})
    check_kernels(model, inputs, ["Sum", "RunningSum", "RunningSum", "Softmax", "Softmax"], AVX2)


def test_a_transposed_operand_is_summed_in_place():
    result = rewritten(lambda x: x.permute(2, 0, 1).sum((1, 2)), torch.randn(9, 11, 5))
    assert (result.kernels, result.others) == (["Sum"], [])


def test_terms_that_outnumber_their_operands_are_never_stored():
    assert rewritten(lambda x: ((x[:, None] - x) ** 2).sum(2), torch.randn(9, 99)).kernels == []
