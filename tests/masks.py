"""Checks attention whose masked keys and values hold NaN or huge numbers, as the padding of a buffer may."""

import itertools
import math

import torch
from torch.nn import functional as F

from tests.support import build, together

LOWEST = torch.finfo(torch.float32).min


def guarded(weights):
    return torch.where(weights.isnan(), 0.0, weights)


def written(weights):
    return lambda q, k, v, keep: weights(q @ k.mT, keep) @ v


FORMS = {
    "filled": written(lambda s, keep: s.masked_fill(~keep, -math.inf).softmax(-1)),
    "filled with the lowest float": written(lambda s, keep: (s / 2).masked_fill(~keep, LOWEST).softmax(-1)),
    "filled by a vector": lambda q, k, v, keep: (
        (q @ k.mT).masked_fill(~keep[0], -math.inf).softmax(-1) @ v.masked_fill(~keep[0, :, None], 0)
    ),
    "added": written(lambda s, keep: (s + torch.where(keep, 0.0, LOWEST)).softmax(-1)),
    "added and guarded": written(lambda s, keep: guarded((s / 2 + torch.where(keep, 0.0, -math.inf)).softmax(-1))),
    "PyTorch's": F.scaled_dot_product_attention,
}


def check(recipe="fused", keys=300, **settings):
    """Compares each form with PyTorch. More than a block of the first keys is masked, and so are the last keys."""
    keep = ((torch.arange(keys) >= keys - 35) & (torch.arange(keys) < keys - 5))[None]

    def inputs(queries):
        return torch.rand(1, 2, queries, 8) + 2, torch.randn(1, 2, keys, 8), torch.randn(1, 2, keys, 4), keep

    cases = {f"{name}, {n} queries": (form, *inputs(n)) for name, form in FORMS.items() for n in (1, 5)}
    model, clean = together(cases)
    compiled = build(model, clean, recipe, **settings)
    for operand, garbage in itertools.product((1, 2), (math.nan, 3e38)):
        dirty = [x.masked_fill(~keep.mT, garbage) if n % 4 == operand else x for n, x in enumerate(clean)]
        results, expected = compiled(*dirty), model(*dirty)
        assert expected["filled by a vector, 5 queries"].isfinite().all()
        for name in cases:
            torch.testing.assert_close(
                results[name], expected[name], rtol=0, atol=1e-4, equal_nan=True, msg=f"{name}: {garbage} in {operand}"
            )
