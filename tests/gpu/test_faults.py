"""These tests make the mock driver simulate faults of a cuda device or of its driver."""

import fcntl
import os
from pathlib import Path

import pytest
import torch

import runner
from runner.errors import DeviceBusyError, DeviceError, OutOfDeviceMemoryError
from tests.support import python

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif("MOCK_CUDA_DEVICE" not in os.environ, reason="it needs the mock driver"),
]

LAYER, X = torch.nn.Linear(1024, 1024), torch.ones(1, 1024)


@pytest.mark.parametrize("runtime", [{}, {"device_allocator": "caching"}], ids=["cuda-graph", "iree"])
@pytest.mark.parametrize(
    ("variable", "value", "kind", "message"),
    [
        ("MOCK_CUDA_VERSION", "11080", DeviceError, r"driver of Mock H100.* is too old"),
        ("MOCK_CUDA_MEGABYTES", "1", OutOfDeviceMemoryError, r"H100.* is out of memory"),
    ],
)
def test_a_fault_is_named_and_neither_blamed_on_a_recipe_nor_stored(
    variable, value, kind, message, runtime, monkeypatch, compiles, cache
):
    monkeypatch.setenv(variable, value)
    with pytest.raises(kind, match=message):
        runner.compile(LAYER, X, device="cuda", **runtime)
    assert sum("--compile-to=hal" in flags for flags in compiles) == 1
    assert not list(cache.glob("entries/*/*/*"))


def test_the_first_driver_for_hopper_runs_our_kernels(monkeypatch):
    monkeypatch.setenv("MOCK_CUDA_VERSION", "12000")
    compiled = runner.compile(torch.nn.Linear(8, 4), torch.ones(5, 8), device="cuda")
    assert (compiled.recipe.name, compiled.verification.verified) == ("fused", True)


def test_a_device_that_another_process_holds_is_busy(monkeypatch, cache):
    monkeypatch.setenv("MOCK_CUDA_EXCLUSIVE", str(gate := Path("gate").absolute()))
    with gate.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        code = """
            import torch, runner
            try:
                runner.compile(torch.sin, torch.ones(4), device="cuda")
            except runner.RunnerError as error:
                print(type(error).__name__, error)
        """
        assert python(code).startswith(f"{DeviceBusyError.__name__} Mock H100 (cuda, sm_90) is busy")
    assert not list(cache.glob("entries/*/*/*"))


def test_builds_and_tuning_work_on_a_device_that_admits_one_process():
    """Only the first isolated run can use a child process, since the first model then holds the device."""
    code = """
        import ctypes, pathlib, torch, runner
        from runner.builder import isolated_run
        from runner.errors import DeviceError
        from runner.core.targets import cuda
        from runner.tuning import ab_benchmark as ab, trials

        here, original = [], isolated_run._run_unprotected
        isolated_run._run_unprotected = lambda request: here.append(request) or original(request)
        for model in (torch.sin, torch.nn.Linear(8, 4)):
            compiled = runner.compile(model, torch.ones(5, 8), device="cuda")
            print(compiled.recipe.name, compiled.verification.verified, len(here))

        compiled.save("net.tankrun")
        folder = pathlib.Path("net.tankrun").absolute()
        files = dict.fromkeys((ab.BASELINE_PROGRAM, ab.CANDIDATE_PROGRAM), "model.vmfb")
        files |= dict.fromkeys((ab.BASELINE_WEIGHTS, ab.CANDIDATE_WEIGHTS), "weights.safetensors")
        files |= {ab.INPUTS: "inputs.safetensors", ab.EXPECTED: "goldens.safetensors"}
        files = {name: folder / source for name, source in files.items()}
        settings = ab.ABSettings(compiled.signature, compiled._loaded.settings, 0)
        print(trials.Trial("", (), (), files, settings, 60, 60).run(folder.parent).kind)

        ctypes.c_int.in_dll(cuda.driver(), "fault").value = 719
        try:
            runner.compile(torch.cos, torch.ones(5, 8), device="cuda")
        except DeviceError as error:
            print("now cannot use Mock H100" in str(error))
    """
    lines = python(code, MOCK_CUDA_EXCLUSIVE=str(Path("gate").absolute())).splitlines()
    assert lines == ["fused True 0", "fused True 1", "timed", "True"]
