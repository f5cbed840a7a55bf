"""These tests use a simulated clock, so none depends on how fast the machine is."""

import itertools

import numpy as np
import pytest

from runner.perf.bench import timer
from runner.perf.bench.results import Speedup, Timing


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(timer, "_PAUSE_S", 0)


def simulate(costs, plan, slowdown=lambda now: 1):
    now, order = [0.0], []

    def engine(name):
        order.append(name)
        now[0] += costs[name] * slowdown(now[0])

    return timer.time_interleaved({name: lambda name=name: engine(name) for name in costs}, plan, lambda: now[0]), order


def test_engines_take_turns_and_get_just_the_samples_asked_for():
    rounds, order = simulate({"a": 0.001, "b": 0.003}, timer.TimingPlan(warmup=2, iterations=47))
    assert [Timing.of(rounds[name]).iterations for name in "ab"] == [47, 47]
    assert Timing.of(rounds["b"]).median_ms == pytest.approx(3)
    assert order[:4] == ["a", "a", "b", "b"]
    assert len(list(itertools.groupby(order))) > 20


def test_a_slow_model_stops_at_the_budget():
    rounds, _ = simulate({"a": 1.0}, timer.TimingPlan(5, 100, budget_s=40))
    assert 5 <= Timing.of(rounds["a"]).iterations <= 40


def test_a_machine_that_slows_down_does_not_move_the_ratio():
    rounds, _ = simulate({"a": 1.0, "b": 2.0}, timer.TimingPlan(1, 100), slowdown=lambda now: 1 if now < 150 else 3)
    assert Speedup.of(rounds["a"], rounds["b"]).ratio == pytest.approx(2)


def test_the_interval_tells_a_difference_from_noise():
    generator = np.random.default_rng(0)

    def verdicts(ratio):
        runs = (generator.lognormal(0, 0.05, (2, 20, 5)) for _ in range(100))
        return [str(Speedup.of(ours.tolist(), (theirs * ratio).tolist())) for ours, theirs in runs]

    assert sum(verdict.startswith("no difference") for verdict in verdicts(1.0)) >= 88
    assert not any(verdict.startswith("no difference") for verdict in verdicts(1.1))
    assert "too few rounds" in str(Speedup.of([[1.0]], [[2.0]]))
