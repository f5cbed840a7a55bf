"""Runs whole models on each GPU, with IREE's kernels among ours."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import runner
from runner.core.recipes import fallback_order
from runner.frontend.tracing import flatten_result
from tests import decoders
from tests.architectures.catalogue import ARCHITECTURES
from tests.support import Lambda, assert_close, each_gpu, mlp, tankrun, thorough

X = torch.randn(5, 8)


@each_gpu
def test_a_transformer_takes_ids_and_a_mask_at_any_length(device, tiny_bert):
    model, ids = tiny_bert[0], torch.randint(50, (3, 11))
    compiled = runner.compile(model, (ids[:2, :5], torch.ones(2, 5, dtype=torch.bool)), dynamic=True, device=device)
    mask = torch.arange(11) < torch.tensor([[11], [4], [7]])
    assert (compiled.recipe.name, device in compiled.verification.device) == ("fused", True)
    assert_close(compiled(ids, mask).last_hidden_state, model(ids, mask).last_hidden_state.detach())
    with pytest.raises(runner.RunnerError, match="holds the index 50"):
        compiled(torch.full_like(ids, 50), mask)


@each_gpu
@pytest.mark.parametrize("dtype", ["float32", *thorough("int8")])
def test_generation_keeps_its_cache_on_the_device(device, dtype, monkeypatch):
    monkeypatch.setattr("runner.builder.generation._SAMPLED", (2, 7))  # The emulator takes a second for each token.
    model = decoders.make("llama", num_hidden_layers=1)
    fast = runner.compile(model, task="generate", max_length=8, dtype=dtype, device=device)
    assert (fast.recipe.name, device in fast.verification.device) == ("fused", True)
    assert len(fast.signature.functions["decode"].in_place) == 2 and fast.verification.kl_divergence < 0.005
    inputs = decoders.prompts(4, 2) | {"max_new_tokens": 4, "num_beams": 2}
    assert dtype == "int8" or torch.equal(fast.generate(**inputs), model.generate(**inputs))


@each_gpu
def test_every_kind_of_tensor_goes_there_and_back(device):
    def function(wide, flag, byte, half, scalar, empty):
        return wide + 1, ~flag, byte // 3, half * 2, scalar + 1, empty, wide, wide[wide % 2]

    integers = torch.tensor([2**40, -7, 3]), torch.tensor([True, False, True]), torch.tensor([200, 5, 9]).byte()
    inputs = (*integers, torch.randn(3).half(), torch.tensor(2.5), torch.ones(0, 3))
    torch.testing.assert_close(runner.compile(function, inputs, device=device)(*inputs), function(*inputs))


@pytest.mark.cuda
def test_a_mean_over_the_tokens_that_count_at_any_length():
    def pooled(x, mask):
        return (x * mask).sum(1) / mask.sum(1).clamp(min=1)

    x, mask = torch.randn(3, 70, 16), torch.rand(3, 70, 1) < 0.5
    compiled = runner.compile(pooled, (x[:2, :9], mask[:2, :9]), dynamic_shapes=[["b", "n"]] * 2, device="cuda")
    assert (compiled.recipe.name, compiled.recipe.decomposed) == ("fused", ())
    assert_close(compiled(x, mask), pooled(x, mask))


@each_gpu
@pytest.mark.thorough
@pytest.mark.parametrize("name", ["clip", "deberta-v2", "llama", "mobilenet-v3", "unet"])
def test_architectures_at_other_sizes(name, device):
    """Makes its own comparison, because verification's many test cases take minutes on an emulated device."""
    model, call = ARCHITECTURES[name].build(), ARCHITECTURES[name].call
    compiled = runner.compile(model, *call(), dynamic=True, device=device, verify=False)
    assert compiled.recipe.name == "fused"
    args, kwargs = call(batch=3, length=23, seed=1)
    ours, theirs = (flatten_result(run(*args, **kwargs), {})[1] for run in (compiled, model))
    for output, wanted in theirs.items():
        assert_close(ours[output], wanted.detach())


@each_gpu
@pytest.mark.thorough
def test_irees_own_code_serves_as_the_last_resort(device, monkeypatch):
    monkeypatch.setattr("runner.builder.fallback.fallback_order", lambda *request: fallback_order(*request)[1:])
    stem = nn.Sequential(nn.Conv2d(3, 8, 7, 2, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, 1, 1))
    model = Lambda(lambda m, x: nn.functional.scaled_dot_product_attention(*[m.stem(x)] * 3), stem=stem)
    assert runner.compile(model, torch.randn(1, 3, 32, 32), device=device).recipe.name == "iree-im2col"


@pytest.mark.cuda
def test_irees_strided_pointwise_convolution_is_right_in_the_last_recipe(monkeypatch):
    monkeypatch.setattr("runner.builder.fallback.fallback_order", lambda *request: fallback_order(*request)[2:])
    model = nn.Sequential(nn.Conv2d(8, 256, 1, bias=False), nn.ReLU(), nn.Conv2d(256, 64, 1, 2, bias=False))
    x = torch.randn(1, 8, 8, 8)
    assert_close(runner.compile(model, x, device="cuda", verify=False)(x), model(x).detach())


@pytest.mark.cuda
def test_a_float16_convolution_is_right_in_a_module_that_nothing_verifies():
    x, w, y = "tensor<1x64x16x16xf16>", "tensor<64x64x1x1xf16>", "tensor<1x64x16x16xf32>"
    Path("model.mlir").write_text(f"""func.func @main(%x: {x}, %w: {w}) -> {y} {{
      %zeros = arith.constant dense<0.0> : {y}
      %y = linalg.conv_2d_nchw_fchw ins(%x, %w : {x}, {w}) outs(%zeros : {y}) -> {y}
      return %y : {y}
    }}""")
    inputs = torch.randn(1, 64, 16, 16).half(), torch.randn(64, 64, 1, 1).half()
    result = runner.compile("model.mlir", inputs, device="cuda")(*inputs)
    assert_close(result, torch.conv2d(*(tensor.float() for tensor in inputs)))


@pytest.mark.vulkan
@pytest.mark.thorough
def test_bench_profile_dumps_and_tensors_on_a_bundle_that_needs_no_device_flag(capfd):
    model = Lambda(lambda m, x: m.mlp(x).atan(), mlp=mlp())
    result = runner.benchmark(model, X, device="vulkan", against="eager,iree", num_iterations=2)
    assert [(row.label, row.correct) for row in result.engines] == [
        ("tankrun", True),
        ("eager (cpu)", True),
        ("iree", True),
    ]
    runner.compile(model, X, device="vulkan").save("net.tankrun")
    flags = ("--num_iterations", 2, "--dispatch_benchmarks", "0,2", "--enable-tensor-debug")
    status, profile, _ = tankrun(capfd, "profile", "net.tankrun", *flags)
    assert (status, profile["device"]) == (0, "vulkan")
    assert sorted(row["flops"] for row in profile["dispatches"] if row["total_ms"] > 0) == [20, 960, 1920]
    scripts = sorted(Path("temp_dispatch_benchmarks").glob("*/*.sh"))
    assert [b"BM_" in subprocess.check_output([script]) for script in scripts] == [True, True]
    np.testing.assert_allclose(
        np.load(max(Path("tensor-debug").glob("*.npy"))).reshape(5, 4), model(X).detach(), atol=1e-5
    )
    assert "built for vulkan, and --device is cpu" in tankrun(capfd, "run", "net.tankrun", "--device", "cpu")[2]
