import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import runner
from runner.errors import RunnerWarning
from runner.graph.nodes import aten
from runner.graph.passes.decompositions.registry import ALWAYS, AS_SUMS, LATE
from tests.architectures.catalogue import enliven
from tests.support import Lambda, assert_close, build, rewritten, thorough


def pooling(x):
    volume = x[None]
    return [
        functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        functional.avg_pool2d(x[0], 2, divisor_override=3),
        functional.avg_pool2d(x, 100_000, ceil_mode=True),
        functional.avg_pool3d(volume, (2, 3, 2), 2, 1),
        *functional.max_pool3d(volume, 3, 2, 1, ceil_mode=True, return_indices=True),
    ]


def uneven_windows(x):
    return [
        *functional.adaptive_max_pool2d(x.reshape(-1)[:96].view(1, 4, 24), (2, 5), return_indices=True),
        functional.adaptive_avg_pool3d(x, (3, 2, 4)),
        *functional.max_pool2d(x[0], 3, 2, 1, 2, True, True),
        functional.avg_pool1d(x[0], 7, 3),
        functional.conv2d(x, x[:, :2, :3, :3], stride=7, groups=2),
        functional.avg_pool2d((9 * x).long(), 2),
    ]


def flat_indexing(x):
    x, indices = x[0, 0], torch.tensor([5, -1, 17])
    return [
        x.take(indices),
        x.put(indices, x[0, :3], accumulate=True),
        x.masked_scatter(x[0] > 0, x * 2),
        x.diagonal_scatter(x[0, :6], -1),
        torch.nonzero_static(x > 1, size=10),
        x.histc(5),
        functional.pdist(x),
    ]


def searches_and_volumes(x):
    flat, volume = x.flatten(), x[None]
    grid, lengths = 1.2 * x.reshape(1, 2, 3, 28, 3), torch.tensor([2, 0, 5])
    return [
        torch.bucketize(x, flat[:100].abs().cumsum(0) / 20 - 2),
        torch.searchsorted(x[0, 0], x[1, 0, :, :3], right=True),
        flat.repeat(5).sort()[0],
        functional.grid_sample(volume, grid, align_corners=False),
        functional.grid_sample(volume, grid, padding_mode="reflection", align_corners=True),
        torch.segment_reduce(x[0, 0], "sum", lengths=lengths),
        functional.normalize(x, p=0.5),
    ]


def resampling(x):
    return [
        functional.interpolate(x, scale_factor=1.7),
        functional.interpolate(x, size=(3, 4), mode="bilinear", antialias=True),
        functional.interpolate(x, scale_factor=(0.6, 1.3), mode="bicubic", antialias=True),
        functional.grid_sample(x, x.permute(0, 2, 3, 1)[..., :2], align_corners=False),
        functional.pad(x, (-1, 2, 1, -2), value=3),
        functional.instance_norm(x),
    ]


def scans(x):
    x = x[0, 0]
    return [x.cumprod(1), *x.cummax(0), *x.round().cummin(1), (300 * x).logcumsumexp(1), torch.cdist(x, x + 1, p=1)]


def spectra(x):
    window, image = torch.hann_window(16), x[0, 0]
    frames = torch.stft(x.flatten(1), 16, 4, window=window, return_complex=True)
    return [frames.abs(), torch.fft.fft2(image, norm="ortho").real, torch.fft.irfft2(2 * torch.fft.rfft2(image))]


def indexing(x):
    x, rows = x[0, 0], torch.tensor([0, 3, 3, 1, 0, 6, 3])
    every_other, indices = torch.arange(9) % 2 == 0, x.abs().long() % 7
    return [
        x.index_put((x[:, 0] > 0,), x[0], accumulate=True),
        x.index_put((x > 0,), x[0, 0]),
        torch.ops.aten.index_put(x, [None, every_other], x[:, :5] * 2),
        x.index_put((rows,), x * 3, accumulate=True),
        x.scatter(0, indices, 2.0, reduce="multiply"),
        x.index_reduce(0, rows, x * 2, "amax"),
        torch.searchsorted(x.abs().cumsum(1), x[:, :3] + 2),
    ]


def branches(x):
    def positive(x):
        return torch.cond(x.mean() > 1, lambda x: (x.log(), x + 1), lambda x: (x * 2, x - 1), (x,))

    return [result for y in (x.abs() + 2, x.abs() / 2, -x.abs()) for result in torch.cond(
        y.sum() > 0, positive, lambda x: (x * x, -x), (y,)
    )]  # fmt: skip


@pytest.mark.parametrize(
    "function",
    [
        indexing,
        branches,
        uneven_windows,
        *thorough(flat_indexing, searches_and_volumes, pooling, resampling, scans, spectra),
    ],
)
def test_what_iree_lacks_is_in_the_table(function):
    compiled = runner.compile(function, (torch.randn(2, 4, 7, 9),))
    assert (compiled.recipe.name, compiled.recipe.decomposed) == ("fused", ())
    x = torch.randn(2, 4, 7, 9)
    for actual, expected in zip(compiled(x), function(x), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    "layer",
    [
        nn.ConvTranspose2d(4, 6, 2, stride=2),
        nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2),
        nn.ConvTranspose2d(4, 3, (3, 2), stride=(3, 2), padding=(0, 2), output_padding=(2, 1), dilation=(1, 3)),
        nn.ConvTranspose1d(4, 3, 2, stride=5, bias=False),
    ],
)
def test_a_transposed_convolution_becomes_one_of_our_kernels(layer):
    assert rewritten(layer, torch.randn(2, 4, 5, 6)[(..., 0) if layer.weight.dim() == 3 else ...]).kernels == [
        "Convolution"
    ]


def test_embedding_bags():
    modes = {mode: nn.EmbeddingBag(50, 16, mode=mode) for mode in ("sum", "mean", "max")}
    padded = nn.EmbeddingBag(50, 16, padding_idx=7, include_last_offset=True)

    def forward(m, ids, offsets, weights):
        closed = functional.pad(offsets, (0, 1), value=len(ids))
        return m.sum(ids, offsets, weights), m.mean(ids, offsets), m.max(ids, offsets), m.padded(ids, closed)

    model, ids, weights = Lambda(forward, padded=padded, **modes), torch.arange(12) * 7 % 14, torch.randn(12)
    compiled = runner.compile(model, (ids, torch.tensor([0, 1, 1, 10]), weights))
    assert (compiled.recipe.name, compiled.recipe.decomposed) == ("fused", ())
    for offsets in torch.tensor([[0, 1, 1, 10], [0, 0, 5, 12]]):
        torch.testing.assert_close(compiled(ids, offsets, weights), model(ids, offsets, weights))
    for offsets in torch.tensor([[1, 2, 3, 4], [0, 5, 4, 6], [0, 1, 2, 13]]):
        with pytest.raises(runner.RunnerError, match="offsets of embedding_bag"):
            compiled(ids, offsets, weights)


def test_a_norm_updates_the_running_statistics_that_it_is_given():
    def model(x, mean, variance):
        return functional.batch_norm(x, mean, variance, training=True)

    ours = torch.randn(3, 2, 4), torch.randn(2), torch.rand(2)
    theirs = [tensor.clone() for tensor in ours]
    torch.testing.assert_close((runner.compile(model, ours)(*ours), *ours), (model(*theirs), *theirs))


@pytest.mark.thorough
def test_the_build_falls_back_to_our_decomposition_and_to_one_that_uses_prims(monkeypatch):
    def model(x):
        return *functional.max_pool2d(x[0], 3, 2, 1, 2, True, True), torch.linalg.vector_norm(x, 0.9, dim=1)

    monkeypatch.delitem(LATE, aten.max_pool2d_with_indices.default)
    monkeypatch.delitem(AS_SUMS, aten.linalg_vector_norm.default)
    compiled = runner.compile(model, (torch.randn(2, 4, 7, 9),))
    assert {*compiled.recipe.decomposed} == {"aten.max_pool2d_with_indices.default", "aten.linalg_vector_norm.default"}
    x = torch.randn(2, 4, 7, 9)
    torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.thorough
def test_a_mixture_of_experts():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(vocab_size=50, num_hidden_layers=1, num_local_experts=3, **sizes)
    model = enliven(transformers.MixtralModel(config).eval())
    compiled = runner.compile(model, (torch.randint(50, (2, 7)),))
    assert (compiled.recipe.name, compiled.recipe.decomposed) == ("fused", ())
    ids = torch.randint(50, (2, 7))
    assert_close(compiled(ids).last_hidden_state, model(ids).last_hidden_state)


@pytest.mark.thorough
def test_pooling_and_transposed_convolution_at_dynamic_sizes():
    def forward(m, x):
        return functional.adaptive_avg_pool2d(x, 1), m.up(x), functional.avg_pool2d(x, 3, 2, ceil_mode=True)

    model = Lambda(forward, up=nn.ConvTranspose2d(4, 2, 4, 2, 1))
    compiled = runner.compile(model, (torch.randn(2, 4, 7, 9),), dynamic_shapes=({0: "batch", 2: "height"},))
    x = torch.randn(3, 4, 12, 9)
    torch.testing.assert_close(compiled(x), model(x))


def test_an_axis_that_decomposition_fixes_is_named(monkeypatch):
    monkeypatch.setitem(ALWAYS, aten.exp.default, lambda x: torch.stack([x[n].exp() for n in range(len(x))]))
    with pytest.warns(RunnerWarning, match="Axis 0 of `x` is fixed at 3"):
        compiled = runner.compile(lambda x: x.exp(), (torch.randn(3, 2),), dynamic_shapes=({0: "rows", 1: "columns"},))
    assert compiled.signature.inputs[0].shape == (3, "columns")


def test_grid_sample_treats_coordinates_that_are_not_finite_as_eager_does():
    def model(image, volume, points):
        flat, paddings = points[..., :2].view(1, 1, -1, 2), ("zeros", "border", "reflection")
        cases = [(image, flat, mode) for mode in ("bilinear", "nearest", "bicubic")]
        cases += [(volume, points.view(1, 1, 1, -1, 3), mode) for mode in ("bilinear", "nearest")]
        return [torch.nn.functional.grid_sample(*case, padding, False) for case in cases for padding in paddings]

    inputs = torch.rand(1, 2, 3, 4), torch.rand(1, 2, 3, 4, 5), torch.rand(5, 3)
    compiled = build(model, inputs)
    inputs[2][:3, 0], inputs[2][3, 1] = torch.tensor([torch.nan, torch.inf, -torch.inf]), torch.nan
    torch.testing.assert_close(compiled(*inputs), model(*inputs), equal_nan=True)


def test_scans_along_a_dynamic_axis_take_sizes_far_from_the_examples():
    def model(x):
        return (1 + x / 100).cumprod(1), *x.cummax(1)

    compiled = build(model, (torch.randn(2, 10, 3),), dynamic_shapes=[[None, "n", None]])
    for size in (1, 2, 9, 17, 1000):
        x = torch.randn(2, size, 3)
        torch.testing.assert_close(compiled(x), model(x))
