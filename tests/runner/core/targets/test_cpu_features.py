import re

import pytest
import torch

import runner
from runner.codegen import iree_compile
from runner.core.targets import cpu, cpu_features
from runner.errors import UsageError

pytestmark = pytest.mark.skipif(cpu.HOST_ARCHITECTURE != "x86_64", reason="needs an x86-64 processor")


def test_every_feature_that_llvm_detects_here_is_found():
    flags = ["--iree-llvmcpu-target-cpu=host", "--iree-llvmcpu-target-cpu-features=host"]
    present = iree_compile.resolve_target("x86-64", flags).features
    # Linux does not report the newest extensions, and LLVM calls the architecture itself a feature.
    reported = [name for name in present if not re.match(r"64bit|avx10|avxifma|avxneconvert|avxvnniint", name)]
    assert len(reported) > len(cpu.host_level().features)
    assert [name for name in reported if cpu_features.is_missing(name, cpu.host_features())] == []


def test_a_feature_that_nothing_reports_is_missing():
    assert "lacks future" in cpu.CpuTarget("x86_64", "next", ("sse2", "sgx", "future")).why_not_here()


def test_a_build_for_features_that_iree_does_not_detect_is_never_run_without_them(monkeypatch):
    monkeypatch.setattr(cpu_features, "_linux_flags", lambda flags=cpu_features._linux_flags(): flags - {"gfni"})  # noqa: B008
    x = torch.arange(64, dtype=torch.int8)
    model = runner.compile(lambda x: x >> 2, (x,), target="tremont")
    assert model.verification.verified is None and "lacks gfni" in model.verification.reason
    with pytest.raises(UsageError, match="built for tremont, and this processor lacks gfni"):
        model(x)
