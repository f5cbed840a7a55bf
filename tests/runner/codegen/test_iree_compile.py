import pytest
import torch

import runner
from runner.codegen import iree_compile
from runner.core.targets import cpu
from runner.errors import BuildError, UsageError
from tests.support import mlp

X = torch.randn(5, 8)


def test_compile_args_reach_the_compiler_last(compiles, tmp_path):
    flags = "--iree-hal-dump-executable-sources-to='my dumps' --iree-opt-level=O1"
    runner.compile(mlp(), (X,), additional_compile_args=flags)
    assert compiles[0][-3:] == ["--iree-opt-level=O1", "--compile-to=hal", "--verify=false"]
    assert (tmp_path / "my dumps" / "module_linear_0.mlir").exists()


@pytest.mark.parametrize(
    "flag", ["--iree-no-such-flag", "--iree-preprocessing-pass-pipeline=builtin.module(no-such-pass)"]
)
def test_a_bad_compile_arg_is_the_users_error(flag, compiles):
    with pytest.raises(UsageError, match=r"rejects --additional_compile_args: .*no-such"):
        runner.compile(mlp(), (X,), additional_compile_args=[flag])
    assert not compiles


def test_an_unknown_pass_fails_though_the_compiler_exits_with_zero(tmp_path):
    flags = [*cpu.host_level().compiler_flags, "--iree-preprocessing-pass-pipeline=builtin.module(no-such-pass)"]
    with pytest.raises(BuildError, match="no-such-pass"):
        iree_compile.compile_module("module {}", flags, tmp_path / "out.vmfb", 60)


def test_the_same_model_compiles_to_the_same_bytes_anywhere(tmp_path):
    model = mlp()
    for name in ("here", "my dir (é)"):
        runner.compile(model, (X,), cache_dir=tmp_path / name).save(tmp_path / f"{name}.tankrun")
    assert len({path.read_bytes() for path in tmp_path.glob("*.tankrun/model.vmfb")}) == 1


def test_a_cpu_name_is_resolved_to_its_features():
    assert "avx512f" in iree_compile.resolve_target("znver4", ()).features
    assert iree_compile.resolve_target("neoverse-n1", ()).architecture == "aarch64"
    assert "avx2" not in iree_compile.resolve_target("x86-64-v3", ["--iree-llvmcpu-target-cpu=nehalem"]).features
    for name in ("pentium9", "host"):
        with pytest.raises(UsageError, match=name):
            iree_compile.resolve_target(name, ())
