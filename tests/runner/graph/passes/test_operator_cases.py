"""Runs a seeded sample of the operators in PyTorch's own tests. scripts/operator_cases.py runs them all."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

from runner.graph.nodes import aten
from runner.graph.passes.decompositions.registry import LATE
from scripts import operator_cases
from scripts.operator_cases import CRASHED, DATA_DEPENDENT, LEFT_OUT, REFUSED, RIGHT, WRONG, Sample


def outcomes(*arguments):
    """Runs the script in its own process, because importing PyTorch's OpInfo database changes global settings."""
    subprocess.run([sys.executable, operator_cases.__file__, "--log", "log.jsonl", *arguments], check=True, timeout=900)
    return [json.loads(line)["outcome"] for line in Path("log.jsonl").read_text().splitlines()]


@pytest.mark.thorough
def test_a_sample_is_right_or_refused():
    tested = [outcome for outcome in outcomes("--sample", "15", "--calls", "3") if outcome != LEFT_OUT]
    assert {*tested} <= {RIGHT, REFUSED, DATA_DEPENDENT}
    assert tested.count(RIGHT) >= 0.85 * len(tested) > 0


def test_a_second_run_resumes_the_log():
    earlier = {"name": "abs", "dtype": "float32", "outcome": REFUSED}
    Path("log.jsonl").write_text(json.dumps(earlier) + "\n")
    assert outcomes("--dtype", "float32", "--name", "^(abs|neg|randn)$") == [REFUSED, RIGHT, LEFT_OUT]


def outcome_of(*functions):
    samples = [Sample(function, *pytree.tree_flatten(((torch.rand(4),), {}))) for function in functions]
    return operator_cases.outcome_of(samples, fall_back=False)[0]


def test_each_way_to_fail_is_told_apart(monkeypatch):
    assert outcome_of(lambda x: x * x.sum().item()) == DATA_DEPENDENT
    assert outcome_of(torch.special.bessel_y0) == REFUSED
    assert outcome_of(lambda x: torch.linalg.qr(x.view(2, 2))) == CRASHED
    monkeypatch.setitem(LATE, aten.exp.default, lambda x: x.exp() * 1.01)
    assert outcome_of(torch.nonzero, torch.exp) == WRONG


def test_an_error_that_verification_lets_through_is_counted(monkeypatch):
    monkeypatch.setattr(operator_cases.runner, "compile", lambda model, *_, **__: lambda x: model(x * 1.01))
    assert outcome_of(torch.neg) == WRONG
