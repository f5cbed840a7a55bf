"""Compiles each function for benign values and then calls it on edge cases, so that verification cannot help it."""

import math

import pytest
import torch

import runner

INF, NAN = math.inf, math.nan
REALS = [0.0, -0.0, 1, -1, 0.5, 2, -2, 3, -2.5, 0.1, 0.9, -1e-6, 7.3, -20, 12345.678, -1e6, INF, -INF, NAN]
INTEGERS = [0, 1, -1, 2, -2, 3, 7, -7, 16777217, -(2**40) - 1, 2**60 + 1]
BYTES = [0, 1, 2, 7, 100, 129, 200, 255]
COMPLEX = [1, -1, 1j, 0.5 - 2j, -3 + 1j]


def nonzero(x):
    return x + (x == 0)


def reals(a, b):
    return {
        "extremes": (torch.maximum(a, b), torch.minimum(a, b), a.clamp(-1, 1), a.clamp(min=b), a.clamp(0, 6)),
        "hardtanh": torch.nn.functional.hardtanh(a),
        "with itself": (a.isfinite(), a != a, a >= a),
        "quotients": (a.fmod(b), a.fmod(-2.5), a // b, a // 0.1, a % b),
        "powers": (a**b, (-2) ** a, a**3),
        "angles": (a.sin(), a.cos(), a.tan(), a.atan2(b), a.hypot(b)),
        "signs": (a.nan_to_num().signbit(), a.copysign(b.nan_to_num()), a.copysign(-1)),
        "logarithms": (a.asinh(), a.acosh(), a.log10(), a.sinh() * 1e6, a.atanh() * 1e6),
    }


def doubles(a, b):
    return a.sin(), a.cos(), a.tanh(), a.erf(), a.atan(), a % 2.5, a.fmod(-2), a**b


def integers(a, b):
    wrapped = a.to(torch.uint16) * b.to(torch.uint16), a.to(torch.uint64)
    return (
        wrapped,
        -a,
        a // nonzero(b),
        a // 3,
        a | 3,
        a ^ 5,
        a << 2,
        a >> 2,
        (a << b, a >> b, a << 64, a >> 70, 5 << (b % 9), a.int() >> b.int(), a.byte() >> (b % 11).byte()),
        (a**2, a**65, a ** b.abs(), a.byte() ** b.byte(), a ** (torch.arange(len(a)) * 9)),
        (a % 7 - 3) ** (b % 13),
        2 ** (b % 40),
    )


def unsigned(a, b):
    rows = a.view(-1, 8).T
    return {
        "quotients": (a / 255, a / nonzero(b), a // nonzero(b), a % nonzero(b), a.fmod(3)),
        "others": (a * 3, a - 3, a.abs(), a.clamp(max=b), ~a, a >> 1, torch.cat([a, b.float()])),
        "images": (torch.nn.functional.pad(a, (1, 1), value=200), torch.max_pool2d(rows[None, None], 2)),
        "narrow": (a.char() * 3, a.long().clamp(0.5, 2.5), (a > 5).clamp(min=b > 5)),
        "rows": (*rows.max(1), *rows.sort(descending=True), rows.cumsum(1)),
    }


def complexes(z, w):
    return {
        "arithmetic": (z + w.real, 1 - z, z * 2j, z.conj() * w, z / w, -z, z.exp(), z.sum(0), z.mean()),
        "parts": (z.abs(), z.angle(), z != 1, z == w, z.real.cfloat(), torch.polar(z.real, w.imag)),
    }


def assert_agrees(function, example, inputs, rtol=1e-4, **options):
    compiled = runner.compile(function, example, **options)
    assert (compiled.recipe.name, compiled.recipe.decomposed) == ("fused", ())
    torch.testing.assert_close(compiled(*inputs), function(*inputs), rtol=rtol, atol=rtol / 500, equal_nan=True)


@pytest.mark.parametrize(
    ("function", "values", "dtype"),
    [
        (reals, REALS, torch.float32),
        pytest.param(doubles, REALS, torch.float64, marks=pytest.mark.thorough),
        (integers, INTEGERS, torch.int64),
        pytest.param(unsigned, BYTES, torch.uint8, marks=pytest.mark.thorough),
        pytest.param(complexes, COMPLEX, torch.complex64, marks=pytest.mark.thorough),
    ],
)
def test_every_pair_of_hard_values(function, values, dtype):
    values = torch.tensor(values, dtype=dtype)
    a, b = values.repeat_interleave(len(values)), values.repeat(len(values))
    example = torch.full_like(a, 3), torch.full_like(b, 2)
    assert_agrees(function, example, (a, b), rtol=1e-9 if dtype == torch.float64 else 1e-4)


def test_tiny_and_huge_values_keep_their_relative_accuracy():
    def function(x):
        return {
            "angles": (x.sin(), x.cos(), x.tan(), x.angle()),
            "powers": (x**2.5, x**-2.5, x**0.5, x**INF),
            "tails": (x.erfc(), x.erfinv(), x.acosh(), torch.nn.functional.elu(x)),
            "special": (x.lgamma(), x.digamma(), x.clamp(-1e4, 1e4).polygamma(2), x.clamp(-80, 80).i0()),
            "bits": (*x.frexp(), x.nextafter(x.flip(0).nan_to_num()).view(torch.int32)[:-1]),
        }

    sizes = torch.tensor(
        [0, 1e-30, 1e-10, 1e-3, 0.5, 0.999999, 1, math.pi / 2, 2.5, math.pi, 9, 1e4, 3e9, 1e20, 3e38, INF]
    )
    x = torch.cat([sizes, -sizes, torch.tensor([NAN])])
    compiled = runner.compile(function, (torch.full_like(x, 0.5),))
    assert (compiled.recipe.name, compiled.recipe.decomposed) == ("fused", ())
    torch.testing.assert_close(compiled(x), function(x), rtol=2e-5, atol=2e-38, equal_nan=True)


def test_scalars_booleans_and_integers_where_iree_expects_vectors_of_floats():
    def function(scalar, a, b, n):
        return {
            "along an axis": (*scalar.min(0), *scalar.kthvalue(1), *scalar.cummax(0), *scalar.median(0, keepdim=True)),
            "booleans": (a + b, a * b, a > b, a.maximum(b), a.argsort(dim=0, stable=True), a.exp(), a / b, a.sum()),
            "writes": (
                b.index_put((n[1] + 1,), b[1], True),
                b.scatter_add(0, n[1] + 1, a[0]),
                torch.full((2,), 2, dtype=bool),
            ),
            "broadcast": (a.logical_or(b), n.float().fmax(b.float()), a & b),
            "integers": (n.sqrt(), n.sigmoid(), n.erf(), n.reciprocal()),
        }

    inputs = torch.tensor(1.5), torch.tensor([[True], [False]]), torch.tensor([False, True]), torch.tensor([[3], [0]])
    assert_agrees(function, inputs, inputs)


def test_what_iree_gets_right_only_for_floats():
    def function(x, n):
        return {
            "conversions": (x.byte(), (x / 2).char(), torch.full((2,), 200, dtype=torch.uint8)),
            "matmuls": (torch.addmm(n, n, n, beta=2), torch.addbmm(n, n[None], n[None], alpha=3)),
            "means": n.scatter_reduce(-1, n.abs() % 2, n - 2, "mean"),
            "steps": torch.linspace(n[0, 0], x[0], 50, dtype=torch.int64),
        }

    inputs = torch.tensor([1.5, 127.9, 200.0, 255.0]), torch.tensor([[50, -3], [-8, -5]])
    assert_agrees(function, inputs, inputs)


def test_nan_and_ties_are_ranked_as_in_pytorch():
    def ranks(x):
        extremes = *x.max(1), *x.min(0, keepdim=True), x.argmax(1), x.argmin()
        orders = *x.sort(stable=True), *x.sort(dim=0, descending=True, stable=True), x.topk(2)[0]
        return *extremes, *orders, x.median(1)[0], x[3:].median(), x.nanmedian(1)[0], x.kthvalue(4)[0]

    x = torch.tensor([[1, NAN, 3, 3, 0], [NAN, 2, 2, NAN, 1], [-INF] * 5, [2, 5, 5, 0, 5], [INF, 1, -INF, INF, NAN]])
    assert_agrees(ranks, (torch.randn(5, 5),), (x,))


@pytest.mark.thorough
def test_what_iree_cannot_do_at_dynamic_sizes():
    def function(x):
        orders = *x.round().sort(dim=0, stable=True), *x.topk(2, dim=0), *x.sort(stable=True, descending=True)
        return x.argmax(0), *x.min(0), *orders, torch.nn.functional.pad(x.T, (1, 1), "reflect")

    assert_agrees(function, (torch.randn(4, 5),), (torch.randn(11, 5),), dynamic_shapes=({0: "rows"},))
