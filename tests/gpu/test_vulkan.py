"""Tests what is particular to Vulkan: valid SPIR-V, the validation layer, and the size of a subgroup."""

import itertools
import json
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import runner
from runner.codegen import spirv
from runner.core import toolchain
from runner.core.recipes import fallback_order
from runner.core.targets import backends, vulkan
from runner.core.targets.target import Target
from tests.support import Lambda, mlp, python

X = torch.randn(5, 8)
RECIPES = ("fused", "iree-im2col", "iree")
QUICK = {("pascal", "fused"), ("rdna3", "iree-im2col"), (vulkan.BASELINE, "iree")}
# Each target has one recipe, in rotation, so that a vendor with several targets has them all.
CASES = sorted(QUICK.union(zip(vulkan.NAMES, itertools.cycle(RECIPES))))
AMD = "name: Radeon\npath: GPU-aa\napi: 1.3.0\ntype: discrete\nvendor_id: 0x1002\nsubgroup: size={} operations=0xff\n"
# Mesa's cache of shaders does not tell the widths apart.
SIXTEEN_LANES = {"LP_NATIVE_VECTOR_WIDTH": "512", "MESA_SHADER_CACHE_DISABLE": "true"}


def varied(has_narrow_types):
    """Returns a model that has our kernels and IREE's reductions, and its inputs."""

    def forward(m, image, x, half, byte):
        pixels = F.max_pool2d(m.conv(image), 2).flatten(2)
        results = [m.layer(F.scaled_dot_product_attention(*[pixels[None]] * 3)), x.softmax(1), x.sum(1).atan()]
        if has_narrow_types:  # These invite cooperative matrices and integer dot products.
            results += [half @ half.T, (byte.int() * byte.flip(0).int()).sum(1, dtype=torch.int32), byte > 0]
        return results

    inputs = torch.randn(1, 3, 8, 8), torch.randn(4, 512), torch.randn(64, 256).half(), torch.ones(64, 256).char()
    return Lambda(forward, conv=nn.Conv2d(3, 8, 3, 1, 1), layer=nn.Linear(16, 4)), inputs


@pytest.mark.spirv
@pytest.mark.parametrize(
    ("target", "recipe"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.thorough) for case in CASES],
)
def test_every_shader_is_valid_and_keeps_to_the_reported_subgroup_size(target, recipe, monkeypatch):
    monkeypatch.setattr(
        "runner.builder.fallback.fallback_order",
        lambda *request: [r for r in fallback_order(*request) if r.name == recipe],
    )
    has_narrow_types = target not in ("adreno", vulkan.BASELINE)  # Those two cannot store a byte.
    runner.compile(*varied(has_narrow_types), target=target, verify=False).save("net.tankrun")
    program = Path("net.tankrun/model.vmfb")
    shaders = list(spirv.shaders(program))
    assert len(shaders) == program.read_bytes().count(b"\x03\x02\x23\x07") > 5
    # This environment allows SPIR-V 1.5 at most. From 1.6 on, a driver may vary the subgroup size.
    command = ["spirv-val", "--target-env", "vulkan1.2", "-"]
    results = [subprocess.run(command, input=shader, capture_output=True, check=False) for shader in shaders]
    assert {(result.returncode, result.stdout + result.stderr) for result in results} == {(0, b"")}


@pytest.mark.vulkan
@pytest.mark.layer
def test_each_switch_reaches_the_loader_and_the_validation_layer_has_nothing_to_say():
    model = Lambda(lambda m, x: F.pad(m.mlp(x), (1, 123)).softmax(1), mlp=mlp())
    runner.compile(model, X, device="vulkan").save("net.tankrun")
    script = """
        import os, sys, numpy, runner
        os.dup2(1, 2)
        runner.load("net.tankrun", **dict.fromkeys(sys.argv[1:], True))(numpy.ones((5, 8), "float32"))
        assert "torch" not in sys.modules
    """
    layers, utils = "vulkan_validation_layers", "vulkan_debug_utils"
    logs = [python(script, *own, VK_LOADER_DEBUG="layer") for own in [(), (layers,), (utils,), (layers, utils)]]
    assert ['Insert instance layer "VK_LAYER_KHRONOS_validation' in log for log in logs] == [False, True, False, True]
    uncached = {"VK_LAYER_DISABLES": "VK_VALIDATION_FEATURE_DISABLE_SHADER_VALIDATION_CACHE_EXT"}
    assert python(script, layers, utils, **uncached) == ""


def test_the_subgroup_size_is_the_devices_and_is_part_of_the_targets_name(monkeypatch):
    monkeypatch.setattr(vulkan, "gpus", lambda: vulkan.read_report(AMD.format(64) + AMD.format(32)))
    targets = [item.target for item in vulkan.gpus()]
    assert [target.name for target in targets] == ["rdna1", "rdna1-w32"]
    assert [vulkan.named(target.name) for target in targets] == targets
    assert "subgroup_size_choices = [64]" in targets[0].compiler_flags[0]
    older = backends.decode(Target, {"chip": "rdna3", "architecture": "vulkan"})
    assert older.why_not_here(0) == "it is built for rdna3-w32, and the device is Radeon (vulkan, rdna1)"
    assert older.why_not_here(1) is None


@pytest.mark.vulkan
def test_sums_are_right_on_another_subgroup_size_in_a_new_build_and_in_an_older_bundle(monkeypatch):
    if not backends.find_gpu("vulkan", None).is_emulated:
        pytest.skip("only llvmpipe can change its subgroup size")
    x, y = "tensor<4x128xf32>", "tensor<4xf32>"
    Path("sum.mlir").write_text(f"""func.func @main(%x: {x}) -> {y} {{
      %zeros = arith.constant dense<0.0> : {y}
      %y = linalg.reduce {{arith.addf}} ins(%x : {x}) outs(%zeros : {y}) dimensions = [1]
      return %y : {y}
    }}""")
    monkeypatch.setattr(vulkan, "named", vulkan.VulkanTarget)  # As older versions stored it.
    runner.compile("sum.mlir", target="llvmpipe").save("sum.tankrun")
    runner.compile(lambda x: x + 1, torch.ones(4, 128), target="llvmpipe", verify=False).save("add.tankrun")
    script = """
        import json, numpy, runner
        from runner.core import toolchain
        x, version = numpy.ones((4, 128), "float32"), toolchain.version
        toolchain.version = lambda name: None if name == "iree-base-compiler" else version(name)
        added = runner.load("add.tankrun")(x)
        try:
            refusal = runner.load("sum.tankrun")(x).tolist()
        except runner.RunnerError as error:
            refusal = str(error)
        toolchain.version = version
        runner.load("sum.tankrun").save("wider.tankrun")
        models = runner.compile("sum.mlir", device="vulkan"), runner.load("sum.tankrun"), runner.load("wider.tankrun")
        print(json.dumps([float(added.mean()), refusal, *(model(x).tolist() for model in models)]))
    """
    added, refusal, *sums = json.loads(python(script, **SIXTEEN_LANES))
    assert (added, sums) == (2, [[128] * 4] * 3)
    assert "subgroups have 16 lanes" in refusal and "--target llvmpipe-w16" in refusal
    stock = [toolchain.runtime_tool("iree-run-module"), "--device=vulkan", "--module=wider.tankrun/model.vmfb"]
    for name, value in SIXTEEN_LANES.items():
        monkeypatch.setenv(name, value)
    assert b"4xf32=128 128 128 128" in subprocess.check_output([*stock, "--input=4x128xf32=1"])
