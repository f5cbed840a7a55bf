import numpy as np
import pytest

from runner.runtime.verify.comparator import Comparator
from runner.runtime.verify.reference import Reference

EXACT = np.linspace(1, 2, 100, dtype=np.float32)


def off_by(error):
    return EXACT * np.float32(1 + error)


def check_of(actual, original, rounded, rtol=None):
    reference = Reference(lambda _: [original], lambda _: [EXACT], lambda _: [rounded], is_lowered=False)
    return Comparator(reference, "example", [], rtol, None).compare(["y"], [actual])[0][0]


def test_float64_decides_where_the_original_is_itself_far_from_it():
    check = check_of(off_by(-1e-3), original=off_by(1e-3), rounded=off_by(1e-3))
    assert (check.passed, check.against) == (True, "a float64 run")


@pytest.mark.parametrize(
    ("actual", "original", "rounded", "rtol"),
    [
        (off_by(3e-4), EXACT, EXACT, None),
        (off_by(1e-2), off_by(1e-3), off_by(1e-3), None),
        (EXACT, off_by(0.1), EXACT, None),  # The graph was traced wrongly, so its float64 run is no reference.
        (off_by(-0.5), off_by(0.19), off_by(5), None),  # PyTorch's own result is meaningless.
        (off_by(-1e-3), off_by(1e-3), off_by(1e-3), 1e-4),  # The user's bound is never widened.
    ],
)
def test_the_float64_check_passes_nothing_else(actual, original, rounded, rtol):
    assert not check_of(actual, original, rounded, rtol).passed


@pytest.mark.parametrize(
    ("size", "nearby_errors", "passed"),
    [(1, [1e-3] * 7, True), (1, [1e-5] * 6 + [1e-1], False), (100, [1e-3] * 7, False)],
)
def test_one_noisy_measurement_of_a_small_output_does_not_set_the_tolerance(size, nearby_errors, passed):
    def exact(_):
        return [EXACT[:size]]

    def nearby(_, steps):
        return exact(_), [off_by(nearby_errors[steps - 1])[:size]]

    comparator = Comparator(Reference(exact, exact, exact, is_lowered=True, nearby=nearby), "example", [], None, None)
    assert comparator.compare(["y"], [off_by(1e-3)[:size]])[0][0].passed == passed


@pytest.mark.parametrize(("nearby_error", "passed"), [(6e-3, True), (1e-3, False), (1e-4, False)])
def test_a_simulation_that_is_accurate_by_chance_is_measured_again(nearby_error, passed):
    reference = Reference(
        original=lambda _: [EXACT],
        rounded=lambda _: [EXACT],
        simulated=lambda _: [off_by(1e-3)],
        with_rounded_weights=lambda _: [EXACT],
        simulated_nearby=lambda _, steps: [off_by(nearby_error)],
    )
    ((check, _),) = Comparator(reference, "example", [], None, None).compare(["y"], [off_by(-8e-3)])
    assert check.passed == passed
