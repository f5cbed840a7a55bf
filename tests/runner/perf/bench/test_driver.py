import json
from pathlib import Path

import pytest
import torch

import runner
from runner.perf.bench import peers
from runner.perf.bench.engines import PreparedEngine
from runner.perf.report import timings
from tests.support import mlp, python, tankrun, thorough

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


def test_warm_up_calls_are_made_and_not_timed(monkeypatch):
    calls = []
    monkeypatch.setitem(peers.PEERS, "eager", lambda *_: PreparedEngine(lambda: calls.append(None), list))

    def made(count):
        calls.clear()
        result = runner.benchmark(torch.cos, X, num_warmup_iterations=count, num_iterations=2)
        return len(calls) - count, result.engine("eager").timing.iterations

    assert made(1) == made(9)


def test_an_unknown_peer_is_refused_before_any_build(compiles):
    with pytest.raises(runner.RunnerError, match="no peer 'tvm'"):
        runner.benchmark(mlp(), (X,), against=["tvm"])
    assert not compiles


def test_an_onnx_model_is_timed_beside_its_own_file_in_onnx_runtime():
    torch.onnx.export(mlp(), (X,), "model.onnx", verbose=False)
    ours, theirs = runner.benchmark("model.onnx", dtype="bfloat16", **FEW).engines
    assert (ours.label, theirs.label) == ("tankrun", "onnxruntime (float32)")
    assert (ours.name, theirs.name, theirs.timing.iterations) == ("tankrun", "onnxruntime", 4)
    assert theirs.relative_error < 1e-6


@pytest.mark.parametrize("against", ["onnxruntime,openvino", *thorough("inductor,iree,openvino")])
def test_every_peer_runs_the_model_at_the_same_precision_and_with_no_telemetry(against):
    script = """
        import json, sys, torch, runner
        from tests.support import mlp
        def refuse(event, arguments):
            if event in ("socket.connect", "socket.getaddrinfo"):
                raise SystemExit(event)
        sys.addaudithook(refuse)
        result = runner.benchmark(mlp(), (torch.randn(5, 8),), against=sys.argv[1], num_iterations=3)
        assert sys.modules["openvino_telemetry"] is None
        print(json.dumps(result.to_json()))
    """
    engines = json.loads(python(script, against, PYTHONPATH=str(Path(__file__).parents[4])))["engines"]
    assert [engine["name"] for engine in engines] == ["tankrun", *against.split(",")]
    for engine in engines:
        assert engine["failure"] is None
        assert engine["correct"] and engine["relative_error"] < 1e-5 and engine["compile_s"] > 0
        assert engine["throughput_per_s"] == pytest.approx(5e3 / engine["timing"]["median_ms"])
        assert engine["peak_memory_mb"] >= 0


def test_a_peer_with_a_wrong_answer_is_timed_and_marked(monkeypatch):
    ready = PreparedEngine(lambda: None, lambda: [torch.ones(5, 4).numpy()])
    monkeypatch.setitem(peers.PEERS, "eager", lambda *_: ready)
    result = runner.benchmark(mlp(), (X,), **FEW)
    assert (result.verified, result.engine("eager").correct) == (True, False)
    assert "INCORRECT" in timings.benchmark(result)


def test_an_ablation_has_a_step_for_each_optimisation_that_changes_the_model():
    steps = runner.benchmark(mlp(), (X,), against=(), ablate=True, dtype="bfloat16", **FEW).ablation
    assert [step.engine.name for step in steps] == ["none", "matmul", "epilogues", "bfloat16"]
    assert [step.gain is None for step in steps] == [True, False, False, False]
    assert [step.engine.relative_error > 1e-4 for step in steps] == [False, False, False, True]


@pytest.mark.thorough
def test_a_sweep_goes_on_past_a_model_that_fails(capfd):
    torch.export.save(torch.export.export(mlp(), (X,), dynamic_shapes=({0: torch.export.Dim.AUTO},)), "net.pt2")
    flags = ("--batch-size", "2,3", "--device", "cpu-sync,cpu-task", "--num_iterations", "3")
    Path("cut.tankrun").touch()
    status, result, _ = tankrun(capfd, "bench", "cut.tankrun", "net.pt2", *flags, "--dispatch_benchmarks", "1")
    cases = [("cpu-sync", 2), ("cpu-sync", 3), ("cpu-task", 2), ("cpu-task", 3)]
    assert [(item["device"], item["batch_size"]) for item in result["benchmarks"]] == cases
    assert (status, [item["model"] for item in result["failures"]]) == (2, ["cut.tankrun"] * 4)
    assert len(list(Path("temp_dispatch_benchmarks").glob("*/ordered-dispatches.txt"))) == 4
    assert len(Path("bench_results.csv").read_text().splitlines()) == 1 + 4 * 2


def test_a_model_that_changes_its_input_is_given_it_afresh():
    result = runner.benchmark(lambda x: x.mul_(2) + 1, (X,), **FEW)
    assert [engine.correct for engine in result.engines] == [True, True]


def test_a_profile_that_fails_does_not_take_the_timings_with_it(monkeypatch):
    monkeypatch.setattr("runner.perf.dispatches.replay._TIMEOUT_S", 0.001)
    with pytest.warns(runner.RunnerWarning, match="no profile"):
        runner.benchmark(torch.cos, (X,), report="out.html", **FEW)
    assert "eager" in Path("out.html").read_text()
