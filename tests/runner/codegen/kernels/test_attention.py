import pytest
import torch
from torch.nn import functional as F

import runner
from tests import masks
from tests.support import AVX2, AVX512, NEON, SSE, check_kernels, check_shapes, each_unit, thorough

MASKS = ["none", "causal", "padding", "boolean", "additive", "per head", "per query"]


def make_mask(kind, batch, heads, queries, keys):
    if kind in ("boolean", "padding", "per query"):
        sizes = {"boolean": (queries, keys), "padding": (batch, 1, 1, keys), "per query": (batch, 1, queries, 1)}[kind]
        mask = torch.rand(sizes) > 0.4
        mask[0] = False  # Queries that may see nothing.
        return mask
    mask = torch.randn(batch, heads if kind == "per head" else 1, queries, keys)
    return mask.masked_fill(mask < -1, -torch.inf)


def attention(batch, key_heads, group, queries, keys, features, value_features, kind):
    def attend(q, k, v, mask):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        mask = None if kind in ("none", "causal") else mask
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=kind == "causal", enable_gqa=True)

    inputs = (
        torch.randn(batch, queries, key_heads * group, features) * 2,
        torch.randn(batch, keys, key_heads, features),
        torch.randn(batch, keys, key_heads, value_features),
        make_mask(kind, batch, key_heads * group, queries, keys),
    )
    return attend, *inputs


@each_unit
def test_attention(unit):
    choices = *[range(1, 4)] * 3, *[range(1, 46)] * 2, *[range(1, 25)] * 2, MASKS
    examples = [
        (1, 2, 1, 500, 500, 16, 16, "causal", AVX2),  # Several blocks of keys.
        (2, 1, 4, 1, 700, 64, 64, "padding", AVX512),  # One token against a long cache.
        (1, 2, 2, 1, 13, 7, 21, "additive", AVX2),
        (1, 2, 2, 37, 270, 7, 13, "boolean", SSE),
        (1, 2, 1, 19, 33, 8, 8, "causal", NEON),
        (1, 1, 2, 33, 19, 8, 8, "causal", AVX512),
        (2, 2, 1, 21, 250, 5, 3, "per head", AVX2),
        (2, 2, 1, 21, 10, 5, 3, "per query", AVX2),
        (1, 1, 1, 40, 40, 512, 512, "additive", AVX512),  # Too wide for two vectors of queries.
    ]
    check_shapes(attention, choices, examples, ["Attention"], unit)


def test_a_nan_reaches_only_the_queries_that_see_it():
    q, k, v = torch.randn(3, 1, 2, 20, 8)
    q[0, 0, 3, 0] = k[0, 1, 5, 0] = torch.nan

    def written_out(q, k, v):
        return (q @ k.mT / 8**0.5).softmax(-1) @ v

    compiled = runner.compile(F.scaled_dot_product_attention, (q, k, v), verify=False)
    torch.testing.assert_close(compiled(q, k, v), written_out(q, k, v), equal_nan=True)


@pytest.mark.parametrize("recipe", ["fused", *thorough("iree")])
def test_garbage_under_a_mask_gives_what_pytorch_gives(recipe):
    masks.check(recipe)


def test_a_decoders_layer_has_its_norm_and_its_rotations_as_kernels():
    def layer(x, cos, sin):
        q, k, v = torch.rms_norm(x, [6 * 44]).view(2, 9, 6, 44).transpose(1, 2).split([4, 1, 1], 1)
        q, k = (y * cos + torch.cat([-y[..., 22:], y[..., :22]], -1) * sin for y in (q, k))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    inputs = torch.randn(2, 9, 6 * 44) + 1, torch.randn(9, 44), torch.randn(2, 1, 9, 44)
    check_kernels(layer, inputs, ["RmsNorm", "Rotary", "Rotary", "Attention"], AVX512)
