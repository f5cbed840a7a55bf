import math

import pytest

from runner.core.interface.sizes import Dimension, Sizes
from runner.runtime.verify import sizes


def free(*names, conditions=()):
    return Sizes(tuple(map(Dimension, names)), conditions)


@pytest.mark.parametrize("side", [16, 48, 128, 224])
def test_sizes_are_unequal_and_leave_partial_tiles(side):
    example = {"height": side, "width": side}
    for aims, is_right_way in [(sizes.smaller(example), side.__gt__), (sizes.larger(example), side.__lt__)]:
        chosen = [*sizes.near(free(*example), example, aims).values()]
        assert len({*chosen}) == 2 and all(map(is_right_way, chosen))
        assert all(math.gcd(size, 30) == 1 for size in chosen)


def test_conditions_and_bounds_hold():
    allowed = Sizes((Dimension("a", high=100), Dimension("b")), ("a % 32 == 0", "b == a + 1"))
    assert sizes.near(allowed, {"a": 64, "b": 65}, {"a": 500, "b": 90}) == {"a": 96, "b": 97}
    assert sizes.near(free("a", conditions=("a < 0",)), {"a": 5}, {"a": 9}) is None


def test_many_dimensions_are_no_harder():
    example = {f"length{n}": 9 for n in range(48)}
    chosen = sizes.near(free(*example), example, sizes.larger(example))
    assert len({*chosen.values(), 9}) == 49
