import asyncio
import gzip
import json
from pathlib import Path

import pytest
import torch

import runner
from runner.core import spans
from runner.perf.bench import trace
from tests.support import mlp, python, tankrun


def events(content):
    return {event["name"]: event for event in json.loads(content)["traceEvents"] if event["ph"] == "X"}


def test_a_trace_has_the_build_the_calls_and_the_callers_own_spans(capfd):
    runner.compile(mlp(), (torch.randn(5, 8),)).save("net.tankrun")
    script = """
        import sys, numpy, runner
        model = runner.load("net.tankrun", trace_file="trace.json.gz")
        runner.annotate(lambda: model(numpy.ones((5, 8), "float32")), 'a "request"')()
        assert "torch" not in sys.modules
    """
    python(script)
    named = events(gzip.decompress(Path("trace.json.gz").read_bytes()))
    outer, (inner,) = named['a "request"'], [event for event in named.values() if event["cat"] == "call"]
    assert outer["ts"] < inner["ts"] < inner["ts"] + inner["dur"] < outer["ts"] + outer["dur"]
    assert "Loading the program and its weights" in named

    assert tankrun(capfd, "run", "net.tankrun", "--inputs", "nowhere.npy", "--trace-file", "failed.json")[0] == 2
    assert "Loading the program and its weights" in events(Path("failed.json").read_text())
    assert not spans.listeners


def test_a_path_that_cannot_be_written_is_refused_before_any_build(compiles):
    with pytest.raises(runner.RunnerError, match="--trace-file needs a file"):
        runner.compile(mlp(), (torch.randn(5, 8),), trace_file=".")
    assert not compiles


def test_annotate_keeps_the_function_and_spans_a_failure_and_an_await():
    async def wait():
        """Waits."""
        await asyncio.sleep(0.01)
        return 3

    with trace.recording("trace.json"):
        assert asyncio.run((annotated := runner.annotate(wait, "waiting"))()) == 3
        with pytest.raises(ZeroDivisionError):
            runner.annotate(divmod, "failing")(1, 0)
    named = events(Path("trace.json").read_text())
    assert (list(named), named["waiting"]["dur"] >= 1e4, annotated.__doc__) == (["waiting", "failing"], True, "Waits.")
    with pytest.raises(runner.RunnerError, match="a function and then its title"):
        runner.annotate("title", wait)


def test_an_annotation_shows_in_torchs_profiler_and_does_not_stop_an_export():
    model = mlp()
    model.forward = runner.annotate(model.forward, "mine")
    with torch.autograd.profiler.profile() as profiler:
        model(torch.randn(5, 8))
    assert "mine" in [event.name for event in profiler.function_events]
    with trace.recording("trace.json"):
        assert "linear" in str(torch.export.export(model, (torch.randn(5, 8),)).graph)
