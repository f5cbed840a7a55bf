import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import runner
from runner.core import spans
from runner.perf.dispatches import peaks
from runner.perf.dispatches.results import Peaks
from tests.support import mlp, tankrun

X = torch.ones(5, 8)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profiler")
    runner.compile(mlp(), (X,), dynamic=True, cache_dir=folder).save(folder / "net.tankrun")
    return folder / "net.tankrun"


@pytest.fixture
def model(bundle, monkeypatch):
    monkeypatch.setattr(peaks, "measure", lambda *_: Peaks(100, 20))
    return runner.load(bundle)


def window(**settings):
    return {"profile": {"enable": True, "static_param": {"start_step": 1, "end_step": 3, **settings}}}


def run(config, step, steps=4):
    with runner.Profiler(config) as profiler:
        for number in range(steps):
            step(number)
            profiler.step()
    assert not spans.listeners


def read(name):
    return json.loads(Path(name).read_text())


def events(category):
    return [event for event in read("profiling/rank0/trace.json")["traceEvents"] if event.get("cat") == category]


def test_only_the_window_is_recorded_and_each_shape_is_replayed(model):
    listening = []
    run(window(), lambda n: (listening.append(bool(spans.listeners)), model(torch.ones(n + 2, 8))))
    summary = read("profiling/rank0/summary.json")
    assert (listening, summary["steps"]) == ([False, True, True, False], [1, 2])
    assert [event["name"] for event in events("step")] == ["step 1", "step 2"]
    flops = [max(row["flops"] for row in calls["breakdown"]["dispatches"]) for calls in summary["models"]]
    assert flops == [2 * rows * 8 * 24 for rows in (3, 4)]
    assert [event["args"]["replay"] for event in events("dispatch")] == [True] * 4
    assert (events("allocation"), events("call")[0]["args"]) == ([], {})
    assert "linear_0" in Path("profiling/rank0/summary.txt").read_text()


def test_level_0_has_the_calls_with_the_details_that_are_switched_on(model):
    switches = dict.fromkeys(("with_stack", "with_memory", "record_shapes", "with_cpu"), True)
    run(window(level="level0", **switches), runner.annotate(lambda _: model(X).tanh(), "request"))
    details = events("call")[0]["args"]
    assert (details["shapes"], details["output_bytes"]) == (["input: float32[5, 8]"], 80)
    assert __file__ in details["stack"][-1]
    request, tanh = events("annotation")[0], next(e for e in events("torch") if e["name"] == "aten::tanh")
    assert tanh["args"]["shapes"] == [[5, 4]] and tanh["ts"] == pytest.approx(request["ts"], abs=1e6)
    assert not events("dispatch")


def test_a_window_is_analysed_later_without_its_model(model, capfd):
    settings = {"level": "level2", "data_simplification": True, "aic_metrics_type": "ArithmeticUtilization"}
    run(window(analyse_flag=False, **settings), lambda _: model(X))
    assert not Path("profiling/rank0/summary.json").exists()
    shutil.move("profiling", "moved")
    status, summary, _ = tankrun(capfd, "profile", "moved")
    (calls,) = summary["models"]
    row = calls["breakdown"]["dispatches"][0]
    assert (status, calls["calls"], row["compute_share"] > 0, row["bandwidth_share"]) == (0, 2, True, None)
    assert "allocation" in [total["category"] for total in calls["queue"]]
    assert sorted(path.name for path in Path("moved/rank0").iterdir()) == ["summary.json", "summary.txt"]
    assert tankrun(capfd, "profile", "moved/rank0")[1] == summary


def test_a_run_that_ends_early_is_reported_and_never_replaces_a_profile(model):
    with pytest.warns(runner.RunnerWarning, match="after 1 steps.*nothing is saved"):
        run(window(level="level0"), lambda _: model(X), steps=1)
    assert not list(Path("profiling").iterdir())
    for _ in range(2):
        with pytest.warns(runner.RunnerWarning, match="only 1 of them are saved"):
            run(window(level="level0"), lambda _: model(X), steps=2)
    assert len(list(Path("profiling").glob("rank0*/summary.json"))) == 2


def test_with_no_config_it_does_nothing(model):
    run(None, lambda _: model(X))
    assert not list(Path().glob("*profil*"))
    with pytest.raises(runner.RunnerError, match="not been started"):
        runner.Profiler().step()


def test_a_snapshot_has_each_buffer_with_its_stack(model, capsys):
    kept, unaligned = [], np.ones(41, np.float32)[1:].reshape(5, 8)
    memory = {"enable": True, "stacks": "python", "mem_info": True}
    run({"memory_profile": memory}, lambda _: (model(X), kept.append(model(unaligned))), steps=3)
    snapshot = read("memory_snapshot/rank0.json")
    assert [(entry["action"], entry["kind"], entry["bytes"]) for entry in snapshot["entries"]] == [
        ("alloc", "output", 80),
        ("alloc", "input copy", 160),
        ("free", "input copy", 160),
        ("alloc", "output", 80),
        ("free", "output", 80),
    ]
    frames = snapshot["entries"][0]["frames"]
    assert __file__ in frames[-1] and not any("_pytest" in frame for frame in frames)
    assert sum(snapshot["models"][0]["replayed_allocations_bytes"]) >= 4 * 5 * (24 + 4)
    assert [step["step"] for step in snapshot["steps"]] == [1]
    assert capsys.readouterr().out.count("peak memory") == 3

    run({"memory_profile": {"enable": True, "max_entries": 1}}, lambda _: kept.extend([model(X), model(X)]))
    snapshot = read("memory_snapshot/rank0-2.json")
    assert (len(snapshot["entries"]), snapshot["dropped_entries"]) == (1, 1)
    assert any("_pytest" in frame for frame in snapshot["entries"][0]["frames"])


def test_the_command_line_runs_a_model_through_the_windows(bundle, capfd, monkeypatch):
    Path("profile.yaml").write_text("profile: {enable: true, ranks: [3], static_param: {level: level0}}")
    monkeypatch.setenv("RANK", "3")
    assert tankrun(capfd, "run", bundle, "--profile-config", "profile.yaml")[0] == 0
    assert read("profiling/rank3/summary.json")["steps"] == [10]


@pytest.mark.thorough
def test_two_real_ranks_each_save_their_own(bundle):
    script = """if True:
        import json, sys, torch, torch.distributed as distributed, runner
        rank, model = int(sys.argv[1]), runner.load(sys.argv[2])
        distributed.init_process_group("gloo", init_method=sys.argv[3], rank=rank, world_size=2)
        with runner.Profiler(json.loads(sys.argv[4])) as profiler:
            for _ in range(3):
                distributed.all_reduce(model(torch.ones(rank + 2, 8)).sum())
                profiler.step()
        distributed.destroy_process_group()
    """
    config = {"profile": window()["profile"] | {"ranks": [-1]}, "memory_profile": {"enable": True, "dump_ranks": [1]}}
    arguments = (bundle, Path("meeting").absolute().as_uri(), json.dumps(config))
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "RANK": "7"}
    ranks = [subprocess.Popen([sys.executable, "-c", script, rank, *arguments], env=variables) for rank in "01"]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in (0, 1):
        (calls,) = read(f"profiling/rank{rank}/summary.json")["models"]
        assert (calls["inputs"], len(calls["breakdown"]["dispatches"])) == ([f"input: float32[{rank + 2}, 8]"], 2)
    assert [path.name for path in Path("memory_snapshot").iterdir()] == ["rank1.json"]
