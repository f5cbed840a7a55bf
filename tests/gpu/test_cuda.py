"""Tests the cuda runtime, on the mock driver as well as on a GPU. Tests marked `hardware` need a real GPU."""

import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import runner
from runner.core.targets import cuda
from runner.errors import OutOfDeviceMemoryError
from runner.runtime import transfers
from runner.runtime.cuda import driver, graph_executor
from tests.support import Lambda, assert_close, mlp, tankrun, thorough

pytestmark = pytest.mark.cuda
on_mock = pytest.mark.skipif("MOCK_CUDA_DEVICE" not in os.environ, reason="it needs the mock driver")

X = torch.randn(5, 8)
IN_IREE = {"device_allocator": "caching"}


def deep():
    return torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(5)))


def counter(name):
    return ctypes.c_long.in_dll(cuda.driver(), name).value


@pytest.fixture
def to_device(monkeypatch):
    """On the mock, a CPU tensor in the driver's memory stands for one of cuda's."""
    if "MOCK_CUDA_DEVICE" not in os.environ:
        return torch.Tensor.cuda
    monkeypatch.setattr(transfers, "is_resident", lambda tensor, index: torch.is_tensor(tensor))

    def empty(like, size):
        with cuda.current(0):
            cuda.driver().cuMemAlloc(ctypes.byref(address := ctypes.c_void_p()), ctypes.c_size_t(size))
        ctypes.c_long.in_dll(cuda.driver(), "allocations").value -= 1  # Torch's allocator would have had it.
        return torch.frombuffer((ctypes.c_char * size).from_address(address.value), dtype=torch.uint8)

    monkeypatch.setattr(graph_executor, "empty", empty)
    monkeypatch.setattr(graph_executor, "current_stream", lambda like: 0)
    return lambda tensor: empty(None, tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("runtime", [{}, *thorough(IN_IREE)], ids=["cuda-graph", "iree"])
def test_results_stay_on_the_device_and_stay_valid(to_device, runtime):
    model = Lambda(lambda m, x: (m.mlp(x), x, m.table), mlp=mlp(), table=torch.randn(64))
    compiled, inputs = runner.compile(model, X, device="cuda", **runtime), [to_device(X * n) for n in range(1, 4)]
    results = [compiled(x) for x in inputs]
    assert results[0][0].device == inputs[0].device
    for passed_through in results[0][1:]:
        passed_through.zero_()
    np.testing.assert_array_equal(compiled(X.numpy())[2], model.table.detach())
    del compiled
    for x, (y, *_) in zip(inputs, results, strict=True):
        assert_close(y.cpu(), model.mlp(x.cpu()).detach())


@pytest.mark.thorough
def test_a_dynamic_model_takes_any_size_from_any_thread_as_its_graphs_come_and_go(to_device, monkeypatch):
    monkeypatch.setattr(graph_executor, "_KEPT_SHAPES", 2)
    model = deep()
    compiled = runner.compile(model, X, device="cuda", dynamic=True, verify=False)
    with ThreadPoolExecutor(1) as pool:
        for rows in (7, 7, 7, 40, 7, 7, 3, 40, 7):
            x = torch.randn(rows, 8)
            assert_close(pool.submit(compiled, to_device(x)).result().cpu(), model(x).detach())


@pytest.mark.thorough
def test_a_view_of_an_input_is_a_copy_whatever_the_first_call_was_given(to_device):
    compiled, x = runner.compile(lambda x: x.reshape(-1), torch.ones(4, 4), device="cuda"), to_device(torch.randn(4, 4))
    assert torch.equal(compiled(x.T), x.T.reshape(-1)) and compiled(x).data_ptr() != x.data_ptr()


@on_mock
@pytest.mark.thorough
def test_a_dropped_result_waits_for_torchs_streams_and_none_is_freed_twice(to_device, monkeypatch):
    compiled, x = runner.compile(torch.nn.Linear(8, 4), X, device="cuda", verify=False, **IN_IREE), to_device(X)
    part, double_frees = compiled(x)[1:], counter("double_frees")
    expected, held = part.clone(), [compiled(x) for _ in range(70)]
    assert torch.equal(part, expected) and len({y.data_ptr() for y in (part._base, *held)}) == 71
    del held
    waits = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", waits.append)
    compiled(X.numpy())
    monkeypatch.undo()
    assert (waits, counter("double_frees")) == ([0], double_frees)


@on_mock
def test_a_steady_call_allocates_nothing_and_has_its_inner_layers_in_one_graph(to_device):
    compiled, x = runner.compile(deep(), X, device="cuda", dynamic=True, verify=False), to_device(X)
    for inputs in (x, X.numpy()):
        compiled(inputs)
        before = {name: counter(name) for name in ("allocations", "launches", "graph_launches")}
        compiled(inputs[:3]), compiled(inputs[:3]), compiled(inputs)
        assert [counter(name) - count for name, count in before.items()] == [0, 3 * 5, 2 + (inputs is not x)]
    with pytest.raises(runner.RunnerError, match="is float64, and the model was compiled for float32"):
        compiled(to_device(X.double()))


@on_mock
def test_the_target_comes_from_the_device_and_a_bundle_checks_itself(capfd):
    model = mlp()
    runner.compile(model, X, use_cuda=True, verify=False).save("hopper.tankrun")
    second = runner.compile(model, X, use_llm_cuda=True, device_id=1)
    assert (second.cache, second.verification.device) == ("miss", "Mock A100 (cuda, sm_80)")
    second.save("ampere.tankrun")
    assert runner.load("ampere.tankrun").verification.device == "Mock H100 (cuda, sm_90)"
    with pytest.raises(runner.RunnerError, match="built for sm_90, and the device is Mock A100"):
        runner.load("hopper.tankrun", device="cuda:1")(X)
    with pytest.raises(runner.RunnerError, match="no device cuda:2"):
        runner.compile(model, X, device="cuda://2")
    assert tankrun(capfd, "doctor")[1]["gpus"]["cuda:1"] == {"name": "Mock A100", "target": "sm_80"}


@on_mock
def test_a_call_joins_the_users_graph_and_shares_nothing_with_other_calls(to_device, monkeypatch):
    model, x = deep(), to_device(X)
    compiled = runner.compile(model, X, device="cuda", dynamic=True, verify=False)
    compiled(x), compiled(x)
    monkeypatch.setattr(graph_executor, "current_stream", lambda like: 1)
    results = []
    graph = driver.capture(lambda stream: results.append(compiled(x)), driver.Handle(1))
    compiled(to_device(torch.randn(400, 8)))  # The model's own scratch moves.
    x.copy_(-X)
    driver.call("cuGraphLaunch", graph, None)
    assert_close(results[0], model(-X).detach())


@on_mock
@pytest.mark.thorough
def test_a_call_that_needs_the_host_is_refused_in_the_users_graph(to_device, monkeypatch):
    ids, table = torch.arange(3), torch.nn.Embedding(5, 8)
    checked = runner.compile(table, ids, device="cuda", verify=False)
    summed = runner.compile(lambda x, y: x + y, (X, X), device="cuda", verify=False)
    in_iree = runner.compile(lambda x, y: x + y, (X, X), device="cuda", verify=False, **IN_IREE)
    monkeypatch.setattr(graph_executor, "current_stream", lambda like: 1)
    for call, reason in [
        (lambda _: checked(to_device(ids)), "token ids"),
        (lambda _: summed(to_device(X), X.numpy()), "not on the GPU"),
        (lambda _: in_iree(to_device(X), to_device(X)), "a stream of its own"),
    ]:
        with pytest.raises(runner.RunnerError, match=f"cannot be captured in a CUDA graph: .*{reason}"):
            driver.capture(call, driver.Handle(1))


@pytest.mark.hardware
def test_a_call_is_replayed_by_torchs_graph():
    model, x, graph = deep().cuda(), X.cuda(), torch.cuda.CUDAGraph()
    compiled = runner.compile(model, x, device="cuda")
    compiled(x), compiled(x)
    with torch.cuda.graph(graph):
        y = compiled(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_close(y, model(x).detach())
        assert_close(compiled(x), y)


@pytest.mark.thorough
def test_it_is_benchmarked_and_its_dispatches_are_dumped():
    result = runner.benchmark(mlp(), X, device="cuda", num_iterations=2, dispatch_benchmarks="0")
    assert result.machine.gpu and result.engine().correct and result.engine().device_memory_mb >= 0
    assert result.engine("eager").device == (None if torch.cuda.is_available() else "cpu")
    (script,) = Path("temp_dispatch_benchmarks").glob("*/*.sh")
    assert b"BM_linear_0" in subprocess.check_output([script])


@pytest.mark.hardware
def test_a_model_on_the_gpu_is_ordered_against_torchs_stream():
    model, large = mlp().cuda(), torch.randn(8192, 8192, device="cuda")
    compiled = runner.compile(model, X.cuda(), device="cuda")
    assert next(model.parameters()).is_cuda
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        for _ in range(5):
            late = (large @ large)[:5, :8] * torch.rand((), device="cuda")
            assert_close(compiled(late), model(late))


@pytest.mark.hardware
def test_calls_on_two_streams_take_turns_with_the_scratch():
    model, x = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(5))), torch.randn(2, 512, 1024)
    compiled, inputs, results = runner.compile(model, x[0], device="cuda"), x.cuda(), []
    expected, streams = [compiled(own).cpu() for own in inputs], [torch.cuda.Stream(), torch.cuda.Stream()]
    for n in range(40):
        with torch.cuda.stream(streams[n % 2]):
            results.append(compiled(inputs[n % 2]))
    del compiled
    torch.cuda.synchronize()
    assert all(torch.equal(result.cpu(), expected[n % 2]) for n, result in enumerate(results))


@pytest.mark.hardware
def test_a_profile_has_our_kernels_and_irees():
    model = Lambda(lambda m, x: m.mlp(x).atan(), mlp=mlp())
    rows = runner.profile(model, X, device="cuda", num_iterations=5).dispatches
    assert sorted(row.author for row in rows if row.flops) == ["iree", "tankrun", "tankrun"]


@pytest.mark.hardware
def test_running_out_of_a_real_gpus_memory():
    free, _ = torch.cuda.mem_get_info()
    compiled = runner.compile(torch.nn.Linear(16, 2**14), torch.ones(2, 16), dynamic=True, device="cuda")
    with pytest.raises(OutOfDeviceMemoryError):
        compiled(torch.ones(2 * free // 2**16, 16))
