import numpy as np
import pytest

from runner.runtime.verify.compare import compare
from runner.runtime.verify.results import Check

EXPECTED = np.random.default_rng(0).standard_normal(1_000_000).astype(np.float32)


def changed(array, position, value):
    array = array.copy()
    array[position] = value
    return array


def test_rounding_passes():
    assert compare("y", EXPECTED * np.float32(1 + 1e-6), EXPECTED).passed


@pytest.mark.parametrize(
    ("actual", "problem"),
    [
        (EXPECTED * np.float32(1.0002), "relative error is 0.0002"),
        (changed(EXPECTED, 7, EXPECTED[7] + 0.01), "[7] is"),  # This is too small to show in the norm.
        (changed(EXPECTED, 9, np.nan), "[9] is nan"),
        (changed(EXPECTED, 9, np.inf), "[9] is inf"),
        (EXPECTED[:5], "float32[5]"),
        (EXPECTED.astype(np.float64), "float64"),
    ],
)
def test_faults_fail_and_are_located(actual, problem):
    assert problem in compare("y", actual, EXPECTED).problem


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf, np.finfo(np.float32).min])
def test_special_values_must_be_in_the_same_places_and_hide_nothing(special):
    expected = changed(EXPECTED[:100], 0, special)
    assert compare("y", expected.copy(), expected).passed
    assert not compare("y", EXPECTED[:100], expected).passed
    assert not compare("y", changed(expected, 1, 99), expected).passed


def test_small_outputs_are_held_to_their_own_scale():
    assert not compare("y", np.zeros(4, np.float32), np.full(4, 1e-20, np.float32)).passed
    assert not compare("y", np.ones((), np.float32), np.zeros((), np.float32)).passed


def test_integers_must_be_equal_whatever_the_tolerance():
    expected = np.array([2**60, 1])
    assert compare("y", expected.copy(), expected).passed
    assert not compare("y", expected + np.array([1, 0]), expected, rtol=1, atol=10).passed


def test_a_message_says_test_case_for_the_stored_word_draw():
    assert str(Check("y", "draw with drawers 3")) == "`y` on the test case with drawers 3, against the original: agrees"
