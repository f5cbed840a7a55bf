"""Tests --max-error as a user meets it."""

import json
from pathlib import Path

import distributed
import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from torch import nn

import runner
import tank
from runner.errors import RunnerWarning, UsageError
from runner.tuning.precision import forward, search
from tests import decoders, text_models
from tests.support import stored_files, tankrun

SAMPLES = {"inputs": "samples.npy", "batch_size": 4}
NET = """import torch
def net():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8))
"""


@torch.no_grad()
def unseen_error(fast, model, shape=(4, 32)):
    pairs = [(fast(x).flatten(1), model(x).flatten(1)) for x in torch.randn(20, *shape)]
    return float(torch.cat([(a - b).norm(dim=1) / b.norm(dim=1) for a, b in pairs]).mean())


def precisions_in(path):
    return {name: own["data_type"] for name, own in json.loads(Path(path).read_text())["op_info"].items()}


def texts(count):
    generator = np.random.default_rng(0)
    return [" ".join(generator.choice([*"abcdefghij"], generator.integers(3, 12))) for _ in range(count)]


@pytest.mark.usefixtures("no_trials")
def test_the_sensitive_layers_stay_wide_and_a_teammate_searches_nothing(net, cache, compiles, monkeypatch):
    fast = runner.tune(net, max_error=0.03, export_quant_file="quant.json", report="report.html", **SAMPLES)
    found, chosen = fast.tradeoff, precisions_in("quant.json")
    assert chosen["0"] == "INT8" and "INT8" not in (chosen["2"], chosen["3"])
    assert fast.verification.verified and found.error.samples == 48 and found.error.mean < found.error.bound <= 0.03
    assert 0.001 < unseen_error(fast, net) <= 0.03
    assert [own.name for own in found.wide_layers] == ["2", "3"] and "raise the error to" in found.wide_layers[0].reason
    assert found.wide_layers[0].reason in Path("report.html").read_text()
    x = torch.randn(4, 32)
    assert torch.equal(runner.compile(net, x, dtype="int8", quant_file="quant.json")(x), fast(x))
    assert unseen_error(runner.compile(net, x), net) < 1e-3

    tank.Tank(cache).keygen("key")
    tank.Tank(cache, signing_key="key").push("remote")
    stored = b"".join(
        path.read_bytes() for path in [*stored_files(cache), *Path("remote").rglob("*")] if path.is_file()
    )
    assert not any(row.tobytes() in stored for row in np.load("samples.npy"))
    compiles.clear()
    monkeypatch.delattr(search.LayerSearch, "run")
    teammate = {"cache_dir": "second", "tank_url": "remote", "trust_remote": True, "max_error": 0.03}
    assert torch.equal(runner.compile(net, x, **teammate)(x), fast(x))
    assert runner.tune(net, **teammate, **SAMPLES).tradeoff.is_from_tank and not compiles
    with pytest.raises(UsageError, match=r"The tank has no build .* within 0\.02"):
        runner.compile(net, x, **teammate | {"max_error": 0.02})

    monkeypatch.setattr("runner.core.fingerprints.of_builder", lambda: "a later version")
    upgraded = runner.compile(net, x, max_error=0.03)
    assert upgraded.cache == "miss" and torch.equal(upgraded(x), fast(x))
    net[1] = nn.Sigmoid()
    with pytest.raises(UsageError, match="The tank has no build"):
        runner.compile(net, x, max_error=0.03)


@pytest.mark.usefixtures("no_trials")
def test_the_commands_tune_and_check_by_the_same_metric(net, capfd):
    Path("net.py").write_text(NET)
    model = ["./net.py", "--class-name", "net", "--inputs", "samples.npy", "--batch-size", "4", "--metric", "cosine"]
    status, tuned, told = tankrun(capfd, "tune", *model, "--max-error", "1e-3", "--export-quant-file", "quant.json")
    assert (status, tuned["metric"], precisions_in("quant.json")) == (0, "cosine", {"0": "INT8", "2": "INT8"}), told
    status, checked, _ = tankrun(capfd, "check", *model, "--max-error", "1e-3")
    assert status == 0 and checked["distance"]["samples"] == 96
    assert checked["distance"]["mean"] == pytest.approx(tuned["error"]["mean"], rel=0.3)
    by_file = tankrun(capfd, "check", *model, "--dtype", "int8", "--quant-file", "quant.json", "--max-error", "1e-3")
    assert (by_file[0], by_file[1]["distance"]) == (0, checked["distance"])
    assert tankrun(capfd, "check", *model)[1]["distance"]["mean"] < 1e-10

    assert tankrun(capfd, "compile", *model, "--max-error", "1e-3", "-o", "bundle")[0] == 0
    status, checked, _ = tankrun(capfd, "check", "bundle", "--original", *model, "--max-error", "1e-7")
    assert status == 1 and "--max-error is 1e-07" in checked["reason"]


@pytest.mark.usefixtures("no_trials")
def test_float32_stays_if_nothing_else_keeps_to_the_limit(net):
    with pytest.warns(RunnerWarning, match="keeps its own precision: no faster build"):
        fast = runner.tune(net, max_error=1e-7, **SAMPLES)
    assert fast.tradeoff.dtype is None and unseen_error(fast, net) < 1e-3


@pytest.mark.usefixtures("no_trials")
def test_the_held_out_samples_overrule_a_simulation_that_is_too_hopeful(net, monkeypatch):
    simulation = forward.ForwardLayers.simulation

    def hopeful(layers, plan):
        run = simulation(layers, plan)
        return lambda inputs: [0.01 * run(inputs)[0] + 0.99 * net(torch.tensor(inputs[0])).detach().numpy()]

    monkeypatch.setattr(forward.ForwardLayers, "simulation", hopeful)
    fast = runner.tune(net, max_error=0.03, **SAMPLES)
    assert "over the limit" in [own.outcome for own in fast.tradeoff.candidates] and unseen_error(fast, net) <= 0.03


@pytest.mark.usefixtures("steady_clock")
def test_trials_run_on_a_cluster_and_an_interrupted_search_goes_on(net, monkeypatch):
    effects, measured, trials = forward.ForwardLayers.effects, [], []

    def interrupted(layers, position):
        measured.append(position)
        if measured == [0, 1]:
            raise KeyboardInterrupt
        return effects(layers, position)

    timing = search.UniformTrial.timing
    monkeypatch.setattr(search.UniformTrial, "timing", lambda *own: trials.append(timing(*own)) or trials[-1])
    monkeypatch.setattr("runner.tuning.precision.timing._SECONDS", 0.05)
    monkeypatch.setattr(forward.ForwardLayers, "effects", interrupted)
    monkeypatch.delattr("runner.tuning.trials.LocalRunner.run")
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, silence_logs=50, **addresses) as own, pytest.raises(KeyboardInterrupt):
        runner.tune(net, max_error=0.03, scheduler=own.scheduler_address, budget=3600, **SAMPLES)
    assert len(trials) >= 3 and all(len(own.times) == 3 and min(own.times) > 0 for own in trials)
    trials.clear()
    with pytest.warns(RunnerWarning, match="keeps its own precision"):
        assert runner.tune(net, max_error=1e-7, budget=3600, **SAMPLES).tradeoff.is_complete
    assert (measured, trials) == ([0, 1, 1, 2], [])


@pytest.mark.usefixtures("no_trials")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_an_onnx_file_with_a_fixed_batch_takes_a_file_of_samples(net):
    torch.onnx.export(net, (torch.randn(4, 32),), "net.onnx", dynamo=False)
    fast = runner.tune("net.onnx", max_error=0.03, **SAMPLES)
    assert fast.tradeoff.dtype == "int8" and unseen_error(fast, net) <= 0.03


def test_a_short_budget_gives_float32_and_stores_no_result(net):
    with pytest.warns(RunnerWarning, match="the budget ended the search"):
        assert not runner.tune(net, max_error=0.03, budget=0.01, **SAMPLES).tradeoff.is_complete
    with pytest.raises(UsageError, match="The tank has no build"):
        runner.compile(net, max_error=0.03, **SAMPLES)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"inputs": torch.randn(6, 32)}, "6 distinct samples"),
        ({"inputs": [torch.ones(4, 32)] * 30}, "4 distinct samples and 1 distinct calls"),
        ({"inputs": torch.cat([torch.randn(40, 32), torch.full((1, 32), torch.nan)])}, "The original gives NaN"),
        ({"inputs": []}, "no samples"),
        ({"inputs": "samples.npy", "metric": "top1"}, r"too few to show that top1.*\n.*at least \d+ samples"),
        ({"inputs": "samples.npy", "metric": lambda y: 0}, "must take the outputs and the original's"),
        ({"inputs": "samples.npy", "metric": lambda y, z: -1}, "must be a distance"),
        ({"inputs": "samples.npy", "metric": "bleu"}, "l2, cosine, top1 or kl"),
        ({"inputs": "samples.npy", "dtype": "int8"}, "--max-error and --dtype"),
    ],
)
def test_a_request_that_cannot_be_met_is_a_clear_error(net, settings, message, compiles):
    with pytest.raises(UsageError, match=message):
        runner.tune(net, max_error=0.01, **settings)
    assert not compiles


@pytest.mark.usefixtures("no_trials")
def test_convolutions_take_calls_from_a_generator_and_a_metric_that_is_a_function():
    layers = (nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.ReLU(), nn.Conv2d(16, 8, 1))
    model = nn.Sequential(*layers).eval()

    def worst(outputs, original):
        return (outputs - original).abs().max() / original.abs().max()

    calls = (torch.randn(2, 3, 20, 20) for _ in range(16))
    fast = runner.tune(model, inputs=calls, metric=worst, max_error=0.2, export_quant_file="quant.json")
    assert fast.tradeoff.metric == "worst" and {*precisions_in("quant.json").values()} == {"INT8"}
    assert "bias_correction" in Path("quant.json").read_text() and unseen_error(fast, model, (2, 3, 20, 20)) < 0.05


@pytest.mark.usefixtures("no_trials")
def test_a_sentence_transformer_takes_texts():
    original = SentenceTransformer(text_models.saved("bert"), device="cpu")
    fast = runner.tune(original, inputs=texts(48), metric="cosine", max_error=0.01)
    assert type(fast) is SentenceTransformer and fast.tradeoff.dtype == "int8"
    for model in (fast, runner.compile(original, metric="cosine", max_error=0.01)):
        ours, theirs = (own.encode(texts(70)[48:], normalize_embeddings=True) for own in (model, original))
        assert 1e-7 < 1 - (ours * theirs).sum(1).mean() <= 0.01


@pytest.mark.usefixtures("no_trials")
def test_generation_takes_prompts(capfd):
    Path("prompts.txt").write_text("\n".join(texts(20)))
    model = [decoders.saved("llama", num_hidden_layers=1), "--task", "generate", "--metric", "kl"]
    settings = ["--inputs", "prompts.txt", "--max-error", "0.02", "--export-quant-file", "quant.json"]
    status, tuned, told = tankrun(capfd, "tune", *model, *settings)
    assert status == 0 and 0 < tuned["error"]["bound"] <= 0.02, told
    assert {*precisions_in("quant.json").values()} >= {"INT8"}
    fast = runner.compile("llama", task="generate", metric="kl", max_error=0.02)
    assert fast.cache == "hit" and fast.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3).shape == (1, 6)


@pytest.mark.usefixtures("no_trials")
def test_images_of_several_sizes_give_a_build_for_any_size():
    model = nn.Conv2d(3, 8, 3).eval()
    fast = runner.tune(model, inputs=[torch.randn(1, 3, side, 20) for side in (16, 24) * 10], max_error=0.05)
    assert fast.tradeoff.dtype == "int8" and unseen_error(fast, model, (1, 3, 31, 20)) < 0.05
