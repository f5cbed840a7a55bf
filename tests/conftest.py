import ctypes.util
import functools
import gc
import os
import shutil

import pytest
import torch
from hypothesis import HealthCheck, settings
from torch._export import utils as export_utils

import runner.parser
import tank.remotes
from runner.core.targets import backends
from tests import trials

settings.register_profile(
    "tankrun",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    max_examples=20,
)
settings.load_profile("tankrun")

# Tracing makes many objects, and at the default threshold a twelfth of the suite's time goes to looking for cycles.
gc.set_threshold(50_000)
# Each decomposition has PyTorch look up all of its ops some fifty times, which takes as long as a small model's trace.
export_utils._materialize_cpp_cia_ops = functools.cache(export_utils._materialize_cpp_cia_ops)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Gives each test a cache and a working folder of its own, and keeps pytest's command line from steering it."""
    for name in [name for name in os.environ if name.startswith("TANKRUN_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TANKRUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setattr(tank.remotes, "_failed_at", {})
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr(runner.parser, "args", runner.parser.Namespace())
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def short_collections():
    """A benchmark collects garbage for each engine, which would take seconds among all that earlier tests imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def compile_each_program_once():
    """Many tests build the same small model, and the compiler gives the same bytes for the same text and flags."""
    from runner.codegen import iree_compile

    programs, original = {}, iree_compile.compile_module

    def remembering(mlir, flags, output, timeout_s):
        key = mlir, tuple(flags), timeout_s
        if key in programs:
            output.write_bytes(programs[key])
            return
        original(mlir, flags, output, timeout_s)
        if len(mlir) < 200_000 and not any("/" in flag or "dump" in flag for flag in flags):
            programs[key] = output.read_bytes()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(iree_compile, "compile_module", remembering)
        yield


@pytest.fixture(autouse=True, scope="session")
def fork_first_runs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("runner.core.process.run", trials.run)
        yield


@pytest.fixture
def compiles(monkeypatch):
    """The flags of every compile in this process. One that stops midway and resumes counts once."""
    from runner.codegen import iree_compile

    calls, original = [], iree_compile.compile_module

    def recording(mlir, flags, output, timeout_s):
        if not any(flag.startswith("--compile-from") for flag in flags):
            calls.append(flags)
        original(mlir, flags, output, timeout_s)

    monkeypatch.setattr(iree_compile, "compile_module", recording)
    return calls


@pytest.fixture
def tiny_bert(tmp_path):
    """A checkpoint folder, as the hub would serve it."""
    import transformers

    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=24,
        max_position_embeddings=14, initializer_range=0.5,
    )  # fmt: skip
    model = transformers.BertModel(config).eval()
    model.save_pretrained(tmp_path / "bert")
    return model, tmp_path / "bert"


@pytest.fixture
def poisoned(monkeypatch):
    """Fills the result and the scratch of each of our kernels with NaN before it runs."""
    from tests.poison import poison

    poison(monkeypatch)


@pytest.fixture
def wrong_linear_kernel(monkeypatch):
    """Plants a fault in the code generator: every multiply-add drops a thousandth of its sum."""
    from runner.codegen.kernels.emitter import Kernel

    fma = Kernel.fma
    monkeypatch.setattr(Kernel, "fma", lambda k, a, b, c: fma(k, a, b, k.vector(c) * 0.999))


def pytest_runtest_setup(item):
    """A test that lacks what its mark names is skipped, unless REQUIRED names that mark."""
    if item.get_closest_marker("thorough") and not os.environ.get("THOROUGH"):
        pytest.skip("it runs with THOROUGH=1")
    for mark in ("browser", "cuda", "layer", "spirv", "vulkan"):
        if item.get_closest_marker(mark) and (reason := _why_not(mark)):
            (pytest.fail if mark in os.environ.get("REQUIRED", "") else pytest.skip)(reason)


def _why_not(mark):
    if mark == "browser":
        return None if shutil.which("chromium") else "Chromium is not installed"
    if mark == "spirv":
        return None if shutil.which("spirv-val") else "spirv-tools is not installed"
    if mark == "layer":
        has_layer = ctypes.util.find_library("VkLayer_khronos_validation")
        return None if has_layer else "Vulkan's validation layer is not installed"
    return backends.why_no_device(mark, None)
