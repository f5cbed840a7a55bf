import pytest

from runner.perf.dispatches import ranking
from runner.perf.dispatches.costs import Cost
from runner.perf.dispatches.events import Event
from runner.perf.dispatches.inventory import DispatchKernel, DispatchSite
from runner.perf.dispatches.results import Peaks

PEAKS = Peaks(compute_gflop_per_s=100, bandwidth_gb_per_s=10)


def call(*intervals):
    return [Event("dispatch", name, start * 10**6, length * 10**6, 0) for name, start, length in intervals]


def kernel(name, flops, size):
    return DispatchKernel(name, name, True, [DispatchSite("layer", (), (), Cost(flops, size))])


def test_rows_are_set_against_the_roof_that_bounds_them():
    kernels = [kernel("norm", 10**3, 10**7), kernel("linear", 3 * 10**8, 10**6), kernel("scan", None, 10)]
    result = ranking.breakdown(kernels, [call(("norm", 0, 2), ("linear", 3, 6), ("scan", 9, 1))], 12, PEAKS)
    linear, norm, scan = result.dispatches
    assert (linear.index, linear.bound, linear.compute_share, linear.share) == (1, "compute", 0.5, 0.5)
    assert (norm.bound, norm.bandwidth_share, scan.bound, scan.cumulative_share) == ("memory", 0.5, None, 0.75)
    assert (result.dispatch_ms, result.outside_ms, result.between_ms, result.accounted) == (9, 3, 1, 0.75)
    assert [(gain.top, gain.speedup) for gain in result.gains] == [(1, pytest.approx(12 / 9)), (3, 12 / 8)]


def test_dispatches_that_overlap_share_their_time_and_get_tracks_of_their_own():
    result = ranking.breakdown([], [overlapping := call(("a", 0, 4), ("b", 2, 4), ("a", 6, 1))], 7, PEAKS)
    assert [(row.name, row.calls, row.total_ms) for row in result.dispatches] == [("a", 2, 4), ("b", 1, 3)]
    assert [span.track[-1] for span in ranking.as_spans(overlapping, result)] == ["1", "2", "1"]


def test_a_replay_that_is_slower_than_the_call_is_not_hidden():
    result = ranking.breakdown([], [call(("a", 0, 10))], 8, PEAKS)
    assert (result.accounted, result.dispatches[0].share) == (1.25, 1)
