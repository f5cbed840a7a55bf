import pytest
from hypothesis import given, settings, strategies

from runner.builder.diagnosis.search import smallest_failing

OPS = tuple(range(1000))


def search(*faults, suspects=()):
    """Each fault is a set of ops that fail together. Gives what was found, and what was compiled to find it."""
    asked = []

    def fails(ops):
        asked.append(ops)
        return any(set(fault) <= set(ops) for fault in faults)

    return smallest_failing(OPS, fails, suspects), asked


@settings(max_examples=200)
@given(strategies.sets(strategies.sampled_from(OPS), min_size=1, max_size=4))
def test_it_finds_exactly_the_ops_that_fail_together(fault):
    assert search(fault)[0] == tuple(sorted(fault))


@pytest.mark.parametrize("end", [1, 8, 40, 168, 584, 585, 900])
def test_a_fault_that_straddles_a_cut_comes_before_a_later_single_one(end):
    assert search((end - 1, end), (end + 50,))[0] == (end - 1, end)


def test_the_cost_is_a_few_compiles_of_the_whole():
    for op in range(0, 1000, 37):
        asked = search((op,))[1]
        assert len(asked) == len(set(asked)) <= 22
        assert sum(map(len, asked)) <= 4 * len(OPS)
    assert sum(map(len, search((5,))[1])) < 40


def test_a_guilty_suspect_ends_the_search_and_an_innocent_one_does_not():
    assert search((700,), suspects=[(3,), (700,)]) == ((700,), [(3,), (700,)])
    assert search((700,), suspects=[(3,)])[0] == (700,)


def test_nothing_is_blamed_that_was_not_seen_to_fail():
    assert smallest_failing(OPS[:20], lambda ops: False) is None
    assert smallest_failing((), lambda ops: True) is None
