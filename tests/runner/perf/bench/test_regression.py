"""These tests use simulated times, so none depends on how fast the machine is."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from runner.perf.bench import regression
from runner.perf.bench.saved import SavedRun
from tests.results import MACHINE, benchmark, saved, steady
from tests.support import tankrun, thorough

TRIALS = 300


def simulated(generator, noise):
    """Returns times whose noise carries over from round to round, and where one call in twenty stalls."""
    load = [generator.normal(0, noise)]
    while len(load) < 20:
        load.append(0.5 * load[-1] + generator.normal(0, noise * 0.75**0.5))
    stalls = generator.exponential(1, (20, 5)) * (generator.random((20, 5)) < 0.05)
    return np.exp(np.array(load)[:, None] + generator.normal(0, noise, (20, 5))) + stalls


def regression_rate(slowdown, noise, drift=0.0, peer=None):
    """Returns the fraction of pairs of runs that `compare` calls a regression at its default threshold."""
    generator, count = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        runs = []
        for factor in (1, 1 + slowdown):
            day = generator.lognormal(0, drift)
            ours, eager = ((simulated(generator, noise) * day * own).tolist() for own in (factor, 2))
            runs.append(SavedRun((benchmark(ours, eager if peer else None),)))
        count += regression.compare(*runs, 0.05, peer).regressed
    return count / TRIALS


@pytest.mark.parametrize("noise", [0.05, *thorough(0.02, 0.15)])
def test_equal_runs_are_rarely_a_regression(noise):
    assert regression_rate(0, noise) <= 0.04


def test_a_slowdown_of_a_tenth_is_a_regression():
    assert regression_rate(0.1, noise=0.02) >= 0.98
    assert regression_rate(0.1, noise=0.03) >= 0.9


@pytest.mark.thorough
def test_a_peer_cancels_the_machines_drift():
    assert regression_rate(0, 0.02, drift=0.1) > 0.2
    assert regression_rate(0, 0.02, drift=0.1, peer="eager") <= 0.02
    assert regression_rate(0.1, 0.02, drift=0.1, peer="eager") >= 0.95


def compare(capfd, after, *flags):
    before = benchmark(steady(10), steady(20))
    status, result, err = tankrun(capfd, "compare", saved("a.json", before), saved("b.json", after), *flags)
    return status, [case["verdict"] for case in result.get("cases", ())], err


def test_only_a_slowdown_beyond_the_threshold_exits_with_1(capfd):
    assert compare(capfd, benchmark(steady(10.3))) == (0, ["no change"], "")
    assert compare(capfd, benchmark(steady(10.3)), "--threshold", "2%")[:2] == (1, ["slower"])
    assert compare(capfd, benchmark(steady(11)))[:2] == (1, ["slower"])
    assert compare(capfd, benchmark(steady(8)))[:2] == (0, ["faster"])
    assert compare(capfd, benchmark(steady(8), verified=False))[:2] == (1, ["wrong"])
    assert compare(capfd, benchmark(), "--threshold", "5")[0] == 2


def test_it_warns_of_what_makes_a_verdict_doubtful(capfd):
    elsewhere = replace(MACHINE, processor="Xeon", versions={"torch": "2.14.0"})
    status, _, err = compare(capfd, benchmark(steady(12), steady(24), machine=elsewhere))
    assert status == 1
    assert "processor Zen and Xeon" in err and "torch 2.13.0 and 2.14.0" in err and "--relative-to eager" in err
    assert compare(capfd, benchmark(steady(12), steady(24)), "--relative-to", "eager") == (0, ["no change"], "")
    assert "too noisy to compare" in compare(capfd, benchmark(steady(12, rounds=2)))[2]
    status, _, err = compare(capfd, benchmark(inputs=("x: float32[8, 8]",)))
    assert (status, "nothing in common" in err) == (2, True)


def test_a_run_that_failed_is_a_regression(capfd):
    Path("failed.json").write_text(json.dumps({"schema_version": 1, "error": "It crashed.\nTry again."}))
    status, result, _ = tankrun(capfd, "compare", saved("a.json", benchmark()), "failed.json")
    assert (status, result["cases"][0]["reason"]) == (1, "It crashed.")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(encoding, capfd):
    Path("b.json").write_text(Path(saved("a.json", benchmark())).read_text(), encoding, newline="\r\n")
    assert tankrun(capfd, "compare", "a.json", "b.json")[1]["cases"][0]["change"]["ratio"] == 1


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: "model,engine,ms/iter\r\n", "CSV table"),
        (lambda text: text[:200], "not a benchmark's result"),
        (lambda text: "[]", "no schema_version"),
        (lambda text: '{"schema_version": 1}', "another command's"),
        (lambda text: text.replace('"schema_version": 1', '"schema_version": 9'), "Upgrade"),
        (lambda text: text.replace('"threads": 2', '"threads": "two"'), "threads"),
        (lambda text: text.replace('"median_ms": 2', '"median_ms": 7'), "not that of its samples"),
        (lambda text: text.replace('"samples_ms": [', '"samples_ms": [NaN,'), "positive times"),
    ],
)
def test_any_other_file_is_refused_by_cause(damage, cause, capfd):
    Path("b.json").write_text(damage(Path(saved("a.json", benchmark())).read_text()))
    status, _, err = tankrun(capfd, "compare", "a.json", "b.json")
    assert (status, cause in err) == (2, True), err


def test_cases_of_one_name_are_matched_in_order():
    before, after = (SavedRun((benchmark(steady(first)), benchmark(steady(5)))) for first in (1, 10))
    assert [case.verdict for case in regression.compare(before, after, 0.05).cases] == ["slower", "no change"]
