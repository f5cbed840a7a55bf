import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import runner
from runner.perf.dispatches import inventory, peaks, replay
from runner.perf.dispatches.events import dispatches
from runner.perf.dispatches.results import Peaks
from runner.runtime.model import unwrap
from tests.support import Lambda, mlp, tankrun


@pytest.fixture
def known_peaks(monkeypatch):
    monkeypatch.setattr(peaks, "measure", lambda *_: Peaks(100, 20))


def test_each_dispatch_has_its_calls_its_module_and_its_counted_cost():
    layers = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3)))
    model = Lambda(lambda m, ids: m.layers(m.table(ids)).atan(), table=nn.Embedding(1000, 64), layers=layers)
    result = runner.profile(model, (torch.arange(32),), num_iterations=10, trace_file="trace.json")
    rows = {row.category: row for row in result.dispatches}
    linear, lookup, angle = rows["matmul"], rows["indexing"], rows["elementwise"]

    assert (linear.author, linear.calls, linear.modules) == ("tankrun", 3, ("layers.0", "layers.1", "layers.2"))
    assert (linear.flops, linear.bytes) == (3 * 2 * 32 * 64 * 64, 3 * 4 * (64 * 64 + 2 * 32 * 64))
    assert (lookup.author, lookup.modules, lookup.bytes) == ("iree", ("table",), 32 * 8 + 2 * 4 * 32 * 64)
    assert (angle.flops, angle.shapes) == (32 * 64, ("2048xf32 -> 2048xf32",))
    assert linear.compute_share == pytest.approx(
        linear.flops / linear.total_ms / 1e6 / result.peaks.compute_gflop_per_s
    )
    assert sum(row.total_ms for row in result.dispatches) == pytest.approx(result.dispatch_ms)

    in_order = [lookup.name, *[linear.name] * 3, angle.name]
    assert [run.name for run in result.timeline] == in_order
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events if event.get("cat") == "dispatch"] == in_order


def test_a_dynamic_bundle_is_profiled_at_the_given_shape(capfd, known_peaks):
    model = Lambda(lambda m, x: m.mlp(x).atan(), mlp=mlp())
    runner.compile(model, (torch.randn(5, 8),), dynamic=True).save("net.tankrun")
    status, result, _ = tankrun(capfd, "profile", "net.tankrun", "--batch-size", 70, "--num_iterations", 2)
    flops = {row["name"].partition("_elementwise")[0]: row["flops"] for row in result["dispatches"]}
    assert (status, result["batch_size"]) == (0, 70)
    assert flops == {"linear_0": 2 * 70 * 8 * 24, "linear_1": 2 * 70 * 24 * 4, "main_dispatch_0": 70 * 4}


def test_irees_own_matmuls_are_counted_and_every_kind_of_input_is_replayed(known_peaks):
    def function(a, b, mask, half, scalar, empty):
        return a @ b, mask.logical_not(), half + half, scalar + 1, empty

    a, b = torch.randn(6, 5, dtype=torch.float64), torch.randn(5, 7, dtype=torch.float64)
    others = (torch.ones(9, dtype=torch.bool), torch.ones(3, dtype=torch.bfloat16), torch.tensor(2), torch.ones(0, 3))
    result = runner.profile(function, (a, b, *others), num_iterations=1)
    (matmul,) = (row for row in result.dispatches if row.category == "matmul")
    assert (matmul.author, matmul.flops, matmul.bytes) == ("iree", 2 * 6 * 5 * 7, 8 * (30 + 35 + 42))


def test_a_model_with_no_dispatch_has_an_empty_profile(known_peaks):
    result = runner.profile(lambda x: x.reshape(6), (torch.ones(2, 3),), num_iterations=2)
    assert (result.dispatches, result.outside_ms) == ((), result.call_ms)


def test_no_event_is_lost_when_there_are_more_than_irees_profiler_holds(tmp_path):
    model = unwrap(runner.compile(nn.Sequential(*(nn.Linear(4, 4) for _ in range(40))).eval(), (torch.ones(1, 4),)))
    replayer = replay.Replay.of(model.artifact, [np.ones((1, 4), "float32")], model.settings, tmp_path)
    assert [len(dispatches(call)) for call in replayer.record(300, warmup=1)] == [40] * 300


@pytest.mark.parametrize(
    ("name", "category"),
    [("main_dispatch_3_batch_matmul_2x4x8_f32", "matmul"), ("winograd_input_2", "convolution"), ("x_1", "other")],
)
def test_a_category_comes_from_the_heaviest_op(name, category):
    assert inventory.category_of(name) == category


def test_a_convolution_keeps_its_module_past_a_batch_norm_and_a_sort_is_not_counted(known_peaks):
    model = Lambda(lambda m, x: m.norm(m.conv(x)).sort()[0], conv=nn.Conv2d(3, 4, 1), norm=nn.BatchNorm2d(4))
    rows = {row.category: row for row in runner.profile(model, (torch.randn(1, 3, 5, 5),), num_iterations=1).dispatches}
    assert (rows["convolution"].modules, rows["sort"].flops, rows["sort"].roof_ms) == (("conv",), None, None)
