import json

import pytest
import torch

import runner
from runner.measure import peers
from tests.support import mlp

X = torch.randn(5, 8)
FEW = {"num_iterations": 4, "num_warmup_iterations": 1}


def test_a_benchmark_has_a_row_for_each_engine_at_equal_threads():
    model, threads_seen, before = mlp(), set(), torch.get_num_threads()
    model.register_forward_hook(
        lambda *_: threads_seen.add(torch.get_num_threads()) if torch.is_inference_mode_enabled() else None
    )
    result = runner.benchmark(model, (X,), onnx_bench=True, threads=3, **FEW)
    assert [engine.name for engine in result.engines] == ["tankrun", "eager", "onnxruntime"]
    assert (result.verified, result.threads, threads_seen, torch.get_num_threads()) == (True, 3, {3}, before)
    for engine in result.engines:
        assert len(engine.timing.samples_ms) == 4
        assert engine.relative_error < 1e-5
    assert (
        json.loads(json.dumps(result.to_json()))["engines"][1]["speedup"]["ratio"]
        == result.engine("eager").speedup.ratio
    )


def test_a_wrong_model_timed_on_request_is_marked(wrong_linear_kernel):
    result = runner.benchmark(mlp(), (X,), no_verify=True, **FEW)
    assert result.verified is False
    assert result.engine().timing.iterations == 4


def test_a_peer_that_fails_is_a_row_that_says_so(monkeypatch):
    monkeypatch.setitem(peers.PEERS, "eager", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in runner.benchmark(mlp(), (X,), **FEW).engine("eager").failure


def test_an_unknown_peer_is_refused_before_any_build(compiles):
    with pytest.raises(runner.RunnerError, match="no peer 'tvm'"):
        runner.benchmark(mlp(), (X,), against=["tvm"])
    assert not compiles


def test_an_onnx_model_is_timed_beside_its_own_file_in_onnx_runtime():
    torch.onnx.export(mlp(), (X,), "model.onnx", verbose=False)
    ours, theirs = runner.benchmark("model.onnx", **FEW).engines
    assert (ours.name, theirs.name, theirs.timing.iterations) == ("tankrun", "onnxruntime", 4)
    assert theirs.relative_error < 1e-6
