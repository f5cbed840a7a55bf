"""Tests which kernels whole blocks become. `rewritten` also checks that each block still computes the same."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

from tests.support import Lambda, rewritten, with_statistics

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
IDS = torch.arange(18).view(2, 9)
MASK = (torch.arange(9) < torch.tensor([[9], [6]])).long()


def steps(op):
    return [step.function for step in op.epilogue.steps]


def test_an_encoder_layer_is_seven_kernels_with_no_copy_between_them():
    model = transformers.BertModel(transformers.BertConfig(**SIZES), add_pooling_layer=False).eval()
    result = rewritten(model, IDS, MASK)
    assert result.kernels == [
        "LayerNorm",
        "Linear",
        "Attention",
        "Linear",
        "LayerNorm",
        "Linear",
        "Linear",
        "LayerNorm",
    ]
    _, projections, attention, out, _, up, down, _ = result.fused
    assert projections.N == 3 * 32
    assert [view.offset for view in (attention.query, attention.key, attention.value)] == [0, 32, 64]
    assert attention.mask.extent == MASK.numel()
    assert (steps(out), steps(up), steps(down)) == (["add", "add"], ["add", "gelu"], ["add", "add"])
    assert "slice" not in result.others


def test_a_decoder_is_causal_and_its_written_out_gelu_is_fused():
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=4, use_cache=False)
    model = transformers.GPT2Model(config).eval()
    result = rewritten(lambda ids, mask: model(ids, attention_mask=mask), IDS, MASK)
    attention = result.fused[2]
    assert attention.causal
    assert attention.mask.extent == MASK.numel()
    assert not {"tanh", "pow", "addmm"} & set(result.others)


def test_grouped_heads_are_not_repeated_and_a_gate_is_fused():
    model = transformers.LlamaModel(transformers.LlamaConfig(**SIZES, num_key_value_heads=2, use_cache=False)).eval()
    result = rewritten(model, IDS, MASK)
    assert result.fused[result.kernels.index("Linear")].N == 32 + 16 + 16
    assert result.fused[result.kernels.index("Attention")].key.shape[1] == 2
    assert "sigmoid" not in result.others


def test_projections_merge_when_only_some_have_a_bias():
    model = Lambda(
        lambda m, x: [layer(x).view(5, 2, -1) * 2 for layer in (m.a, m.b)], a=nn.Linear(8, 6, False), b=nn.Linear(8, 4)
    )
    assert [op.N for op in rewritten(model, torch.randn(5, 8)).fused] == [10]


def test_a_residual_network_stays_channels_last_with_batch_norm_folded():
    model = transformers.ResNetModel(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2]))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            with_statistics(module)
    result = rewritten(model.eval(), torch.randn(2, 3, 32, 32))
    assert result.others.count("permute") == 1  # That of the features. A kernel transposes the image.
    assert not {"relu", "add", "mul", "convolution"} & set(result.others)
    assert not any("mul" in steps(op) for op in result.fused if hasattr(op, "epilogue"))


def test_the_layout_survives_gates_pads_and_concatenation():
    def block(m, x):
        y = m.first(x)
        y = y * m.gate(y.mean((2, 3), keepdim=True)).sigmoid()
        return m.last(F.pad(torch.cat([y, y.abs()], 1), (0, 1, 2, 0))).mean((2, 3))

    model = Lambda(block, first=nn.Conv2d(3, 6, 1), gate=nn.Conv2d(6, 6, 1), last=nn.Conv2d(12, 5, 2))
    assert "permute" not in rewritten(model, torch.randn(2, 3, 5, 7)).others


@pytest.mark.parametrize(
    ("settings", "channels", "groups", "kernels"),
    [
        ({}, 64, 1, ["WinogradInput", "Convolution", "WinogradOutput"]),
        ({}, 2, 1, ["Convolution"]),
        ({"use_winograd": True}, 2, 1, ["WinogradInput", "Convolution", "WinogradOutput"]),
        ({"enable_img2col_transform": True}, 64, 1, ["Convolution"]),
        ({}, 8, 8, ["Depthwise"]),
        ({"use_winograd": True, "enable_img2col_transform": True}, 8, 8, ["Convolution"]),
    ],
)
def test_the_convolution_flags_choose_the_algorithm(settings, channels, groups, kernels):
    layer = nn.Conv2d(channels, channels, 3, padding=1, groups=groups)
    assert rewritten(layer, torch.randn(1, channels, 28, 28), **settings).kernels == kernels


def test_a_value_that_is_needed_elsewhere_ends_the_epilogue():
    def model(m, x):
        hidden = m.layer(x).relu()
        return hidden, hidden.tanh()

    result = rewritten(Lambda(model, layer=nn.Linear(4, 4)), torch.randn(3, 4))
    assert (steps(result.fused[0]), result.others) == (["add", "at_least"], ["tanh"])


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 1), (2, 3, 5), (1, 3, 5), (2, 1, 1), (4, 2, 3, 5)])
def test_an_operand_of_any_broadcast_shape_is_right(shape):
    model = Lambda(lambda m, x, other: 2 - other / m.layer(x).sigmoid(), layer=nn.Linear(4, 5))
    result = rewritten(model, torch.randn(2, 3, 4), torch.randn(shape))
    assert ("div" in result.others) == (shape in [(1, 3, 5), (2, 1, 1), (4, 2, 3, 5)])


def test_every_spelling_of_a_gemm_with_a_weight_is_a_kernel():
    model = Lambda(
        lambda m, x: (x @ m.a, torch.addmm(x[0, :, :1], x[0], m.b), torch.einsum("brd,cd->brc", x, m.c)),
        **{name: torch.randn(4, 4) for name in "abc"},
    )
    assert rewritten(model, torch.randn(2, 3, 4)).kernels == ["Linear"] * 3


def test_a_table_that_is_tied_to_a_linear_layer_is_stored_once():
    table, head = nn.Embedding(37, 8), nn.Linear(8, 37, bias=False)
    head.weight = table.weight
    result = rewritten(nn.Sequential(table, head), torch.tensor([[0, 15, 16], [17, 36, 5]]))
    assert sorted(value.numel() for value in result.constants.values())[::-1] == [48 * 8, 8]


def test_what_derives_from_weights_becomes_one_weight():
    model = Lambda(lambda m, x: x * (m.a.exp() + m.b).expand(100, 4), a=torch.randn(4), b=torch.randn(4))
    result = rewritten(model, torch.randn(100, 4))
    assert [tuple(value.shape) for value in result.constants.values()] == [(4,)]
    assert "exp" not in result.others
