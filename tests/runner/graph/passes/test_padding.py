"""Tests that padding is skipped exactly where no output can tell."""

import itertools
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import runner
from runner.core.targets.cpu import CpuTarget
from tests.support import AVX2, AVX512, Lambda, assert_close, build, rewritten
from tests.text_models import mask_of

DYNAMIC = [["batch", "length"], ["batch", "length"]]
POOLINGS = {
    "first": lambda y, mask: y[:, 0],
    "mean": lambda y, mask: (y * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1),
    "max": lambda y, mask: y.masked_fill(mask[..., None] == 0, -1e9).amax(1),
}
READERS = {
    "all": lambda y, mask: y,
    "unmasked mean": lambda y, mask: y.mean(1),
    "last": lambda y, mask: y[:, -1],
    "shifted": lambda y, mask: y.roll(-1, 1) * mask[..., None],
    "running sum": lambda y, mask: y.flip(1).cumsum(1).flip(1) * mask[..., None],
    "mask after a kernel": lambda y, mask: y * (y[..., :1] > 0),
}


def encoder(pool, *, is_finite=False):
    def forward(m, x, mask):
        q, k, v = m.qkv(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        visible = mask[:, None, None] != 0
        bias = torch.where(visible, 0.0, torch.finfo(torch.float32).min) if is_finite else visible
        mixed = functional.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)
        return pool(m.norm(x + functional.gelu(m.out(mixed))), mask)

    return Lambda(forward, qkv=nn.Linear(16, 48), out=nn.Linear(16, 16), norm=nn.LayerNorm(16))


def skipping(model, *inputs, **settings):
    kernels = rewritten(model, *inputs, **settings).fused
    return [type(op).__name__ for op in kernels if getattr(op, "skips_padding", False)]


@pytest.mark.parametrize("name", [*POOLINGS, *READERS])
def test_padding_is_skipped_only_if_nothing_reads_it(name):
    expected = ["Linear", "Attention", "Linear", "LayerNorm"] if name in POOLINGS else []
    assert skipping(encoder((POOLINGS | READERS)[name]), torch.randn(3, 5, 16), mask_of([5, 2, 3], 5)) == expected


def test_it_can_be_turned_off():
    assert not skipping(encoder(POOLINGS["first"]), torch.randn(2, 5, 16), mask_of([5, 2], 5), skip_padding=False)


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize(("unit", "is_finite"), [(AVX2, False), (AVX512, True)], ids=["avx2", "avx512"])
def test_any_mask_gives_eagers_answer(unit, is_finite):
    """The skipped rows hold NaN here. One pooling has a mask of its own, which lets in what attention's hides."""

    def pool(y, mask):
        return {name: own(y, mask) for name, own in POOLINGS.items()} | {"wider": POOLINGS["mean"](y, mask.roll(1, 0))}

    model = encoder(pool, is_finite=is_finite)
    with mock.patch.object(CpuTarget, "vector_unit", unit):
        compiled = build(model, (torch.randn(3, 5, 16), mask_of([5, 2, 3], 5)), dynamic_shapes=DYNAMIC, threads=2)
    assert "valid_rows" in compiled._loaded.artifact.path("model.mlir").read_text()
    masks = [mask_of([n], 40) for n in range(41)] + [mask_of([1], 1), mask_of([300, 1, 241, 0, 17], 310)]
    masks += [mask_of([9, 2, 5], 9).flip(1), torch.randint(2, (7, 33)), mask_of([3, 3], 70)]
    for mask in masks:
        x = torch.randn(*mask.shape, 16)
        assert_close(compiled(x, mask), model(x, mask))


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_integer_layers_skip_the_padding_and_give_the_same_answer(dtype):
    model, example = encoder(POOLINGS["mean"]), (torch.randn(3, 5, 16), mask_of([5, 2, 3], 5))
    settings = {"dynamic_shapes": DYNAMIC, "threads": 2, "dtype": dtype}
    skipping, whole = (build(model, example, **settings, **own) for own in ({}, {"skip_padding": False}))
    assert "valid_rows" in skipping._loaded.artifact.path("model.mlir").read_text()
    for mask in (mask_of([1], 1), mask_of([7], 40), mask_of([300, 1, 241, 17], 310), mask_of([9, 2, 5], 9).flip(1)):
        x = torch.randn(*mask.shape, 16)
        torch.testing.assert_close(skipping(x, mask), whole(x, mask), rtol=0, atol=2e-3)


@pytest.mark.usefixtures("poisoned")
def test_pytorchs_own_encoder_whose_rows_have_the_position_first():
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)
    model = Lambda(lambda m, x, mask: m.layer(x, src_key_padding_mask=mask == 0)[:, 0], layer=layer)
    inputs = torch.randn(4, 4, 16), mask_of([4, 1, 3, 2], 4)
    assert skipping(model, *inputs).count("Linear") == 4
    assert_close(build(model, inputs)(*inputs), model(*inputs))


def test_skip_padding_returns_zeros_there_and_leaves_other_outputs_alone():
    """The pooled output is as wide as the example is long. The decoder has rotary embeddings and a causal mask."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, use_cache=False, **sizes)
    decoder = transformers.LlamaModel(config).eval()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder = decoder

        def forward(self, input_ids, attention_mask):
            hidden = self.decoder(input_ids, attention_mask).last_hidden_state
            return hidden, hidden[..., 0], hidden[:, 0]

    model, ids, mask = Model().eval(), torch.randint(50, (3, 16)), mask_of([16, 3, 9], 16)
    assert skipping(model, ids, mask, skip_padding=True).count("Attention") == 2
    compiled = runner.compile(model, (ids, mask), skip_padding=True)
    assert compiled.verification.verified
    for own in (mask, mask.flip(1)):
        hidden, feature, first = model(ids, own)
        for pair in itertools.zip_longest(compiled(ids, own), (hidden * own[..., None], feature * own, first)):
            assert_close(*pair)
    with pytest.raises(runner.RunnerError, match="needs one input that is called `attention_mask`"):
        runner.compile(torch.neg, (ids,), skip_padding=True)
