"""What needs no GPU: choosing a target, and building for one."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import runner
from runner.core import toolchain
from runner.core.targets import backends, cuda, gpu, vulkan
from runner.parser import options_from_keywords
from runner.perf.dispatches import cupti
from tests.support import Lambda, mlp, tankrun

X = torch.randn(5, 8)
REPORT = """
name: llvmpipe (LLVM 15.0.6, 256 bits)
path: GPU-aa
api: 1.3.230
type: cpu
vendor_id: 0x10005
name: NVIDIA H100
path: GPU-bb
api: 1.4.303
type: discrete
vendor_id: 0x10de
name: Other
path: GPU-cc
api: 1.3.0
type: integrated
vendor_id: 0x8086
"""


def newest_ptx(bundle):
    return max(map(float, re.findall(rb"\.version (\d+\.\d)", Path(bundle, "model.vmfb").read_bytes())), default=None)


@pytest.fixture
def no_gpus(monkeypatch):
    def missing():
        raise gpu.NoDeviceError("There is no driver.\nInstall one.")

    for module in (cuda, vulkan):
        monkeypatch.setattr(module, "gpus", missing)
    monkeypatch.setattr(backends, "GPUS", dict.fromkeys(backends.GPUS, missing))


@pytest.mark.parametrize(
    ("target", "marker"), [("sm_80", b".target sm_80"), ("sm_90", b"wgmma"), ("pascal", b"\x03\x02#\x07")]
)
def test_a_build_for_a_missing_gpu_is_unverified_and_carries_its_goldens(target, marker, no_gpus):
    model = Lambda(lambda m, x: m.layer(x).atan(), layer=torch.nn.Linear(64, 1024))
    compiled = runner.compile(model, torch.randn(512, 64), target=target, dtype="float16")
    assert (compiled.recipe.name, compiled.verification.verified) == ("fused", None)
    assert compiled.verification.reason == "there is no driver"
    compiled.save("net.tankrun")
    assert marker in Path("net.tankrun/model.vmfb").read_bytes() and Path("net.tankrun/goldens.safetensors").exists()
    assert newest_ptx("net.tankrun") == (None if target == "pascal" else 8.0)
    with pytest.raises(runner.RunnerError, match="cannot run here: there is no driver"):
        runner.load("net.tankrun")(torch.randn(512, 64))


def test_float8_is_for_hoppers_tensor_cores_alone(no_gpus):
    layer, x = torch.nn.Linear(128, 1024).bfloat16(), torch.randn(512, 128).bfloat16()
    runner.compile(layer, x, target="sm_90", dtype="float8").save("net.tankrun")
    assert b"f32.e4m3.e4m3" in Path("net.tankrun/model.vmfb").read_bytes() and newest_ptx("net.tankrun") == 8.0
    with pytest.raises(runner.RunnerError, match="are for sm_90"):
        runner.compile(layer, x, target="sm_80", dtype="float8")
    with pytest.raises(runner.RunnerError, match="no linear layer whose inputs are a multiple of 32"):
        runner.compile(mlp(), X, target="sm_90", dtype="float8")


@pytest.mark.vulkan
def test_such_a_build_checks_itself_where_it_first_runs(monkeypatch, request):
    target = backends.find_gpu("vulkan", None).target.name
    with monkeypatch.context() as patch:
        patch.setattr(vulkan.VulkanTarget, "why_not_here", lambda *_: "there is none")
        runner.compile(mlp(), X, target=target).save("right.tankrun")
        request.getfixturevalue("wrong_linear_kernel")
        runner.compile(mlp(), X, target=target, cache_dir="other").save("wrong.tankrun")
    assert runner.load("right.tankrun").verification.verified
    with pytest.raises(runner.errors.VerificationError):
        runner.load("wrong.tankrun")


def test_without_triton_irees_code_serves_until_it_is_installed(monkeypatch, no_gpus, capfd):
    Path("net.py").write_text("import torch\ndef net(): return torch.nn.Linear(8, 4)")
    arguments, version = (
        ("compile", "net.py", "--class-name", "net", "--input-shape", "5,8", "--target", "sm_80"),
        toolchain.version,
    )
    with monkeypatch.context() as patch:
        patch.setattr(toolchain, "version", lambda name: None if name == "triton" else version(name))
        _, result, err = tankrun(capfd, *arguments)
    assert (result["recipe"], "pip install triton" in err) == ("iree-im2col", True)
    assert tankrun(capfd, *arguments)[1]["recipe"] == "fused"


def test_a_missing_device_is_an_error_before_anything_is_loaded(no_gpus, capfd):
    status, _, err = tankrun(capfd, "compile", "minilm-l6", "--device", "cuda")
    assert (status, "There is no driver" in err, "Loading" in err) == (2, True, False)
    assert list(tankrun(capfd, "doctor")[1]["absent"]) == ["cuda", "vulkan"]


@pytest.mark.parametrize(
    ("keywords", "device"),
    [
        ({"target": "sm_86"}, ("cuda", None)),
        ({"target": "ampere", "device_id": 2}, ("vulkan", 2)),
        ({"use_llm_cuda": True, "device": "cuda://3"}, ("cuda", 3)),
        ({"target": "x86-64", "device": "cpu-sync"}, ("cpu", None)),
    ],
)
def test_flags_imply_the_device(keywords, device):
    options = options_from_keywords(keywords)
    assert (options.backend, options.device_index) == device


@pytest.mark.parametrize(
    "keywords",
    [
        {"target": "sm_90", "device": "vulkan"},
        {"use_cuda": True, "target": "znver3"},
        {"device": "cuda:1", "device_id": 0},
    ],
)
def test_flags_that_name_two_devices_are_refused(keywords):
    with pytest.raises(runner.RunnerError, match="contradict"):
        options_from_keywords(keywords)


def test_a_real_gpu_is_the_default_and_runs_only_its_own_familys_code(monkeypatch):
    monkeypatch.setattr(vulkan, "gpus", lambda: vulkan.read_report(REPORT))
    assert [item.target.name for item in vulkan.gpus()] == ["llvmpipe", "pascal", vulkan.BASELINE]
    assert gpu.pick(vulkan.gpus(), None).path == "GPU-bb"
    assert [vulkan.named("ampere").why_not_here(index) is None for index in (0, 1, 2)] == [False, True, False]
    assert [cuda.named(f"sm_{n}").name for n in (75, 89, "90a", 120)] == ["sm_60", "sm_80", "sm_90", "sm_80"]


def test_torchs_events_on_the_device_become_dispatches_and_transfers():
    def event(name, where):
        times = SimpleNamespace(start=2.0, elapsed_us=lambda: 1.5)
        return SimpleNamespace(name=name, device_type=getattr(torch.autograd.DeviceType, where), time_range=times)

    recorded = [
        event("cuLaunchKernel", "CPU"),
        event("linear_0", "CUDA"),
        event("Memcpy DtoH (Device -> Pinned)", "CUDA"),
        *(event(name, "CUDA") for name in ("memcpy32_post", "memcpy128", "memset32")),
    ]
    found = [(item.kind, item.start_ns, item.duration_ns) for item in cupti.events_of(recorded, 100)]
    assert found == [("dispatch", 2100, 1500), *[("copy", 2100, 1500)] * 3, ("fill", 2100, 1500)]
