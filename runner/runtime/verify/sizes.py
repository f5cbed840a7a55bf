"""Chooses the sizes, other than the example's, at which a dynamic build is verified."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from runner.core.interface.sizes import Dimension, Sizes, evaluate, names_in

Values = dict[str, int]

# A dimension stays within _REACH of the size that it aims at, and at most _TRIES sizes are tested in one search.
_REACH = 64
_TRIES = 20_000
# Each side of a kernel's tile is a product of 2, 3 and 5, so a size with none of these factors leaves a partial tile.
_TILE_FACTORS = 2 * 3 * 5
_SMALLEST_WITHOUT_FACTORS = 7
# Each way to grow has a factor, a minimum size, and whether only the longest axis grows. The costliest comes first.
_GROWTHS = ((8, 131, False), (4, 37, False), (8, 131, True), (4, 11, True), (2, 7, True))


def smaller(example: Mapping[str, int]) -> Values:
    return {name: max(2, size * 2 // 3) for name, size in example.items()}


def larger(example: Mapping[str, int]) -> Values:
    return {name: size + max(size // 4, 3) for name, size in example.items()}


def each_larger(example: Mapping[str, int]) -> Iterator[Values]:
    """Yields sizes at which one dimension is larger and the others are small, for a model that is slow to verify."""
    small = {name: max(2, size // 4) for name, size in example.items()}
    return (small | {name: size} for name, size in larger(example).items())


def much_larger(example: Mapping[str, int]) -> Iterator[Values]:
    longest = max(example, key=example.__getitem__)
    for factor, minimum, is_alone in _GROWTHS:
        yield {name: max(factor * size, minimum) for name, size in example.items() if name == longest or not is_alone}


def near(sizes: Sizes, example: Mapping[str, int], aims: Mapping[str, int], attempt: int = 0) -> Values | None:
    """Returns allowed sizes that are close to `aims`, or None. A dimension with no aim keeps its size in the example.

    As far as the model allows, the sizes are above 1 and differ from each other and from the example's, because such
    coincidences hide a swap of axes. In the first attempt they leave partial tiles. Later attempts give other sizes.
    """
    tries = iter(range(_TRIES))

    def completed(values: Values, rest: Sequence[Dimension]) -> Values | None:
        known = (condition for condition in sizes.conditions if names_in(condition) <= values.keys())
        if next(tries, None) is None or not all(evaluate(condition, values) for condition in known):
            return None
        if not rest:
            return values
        name = rest[0].name
        candidates = _candidates(rest[0], example[name], aims[name], attempt)
        solutions = (
            completed({**values, name: size}, rest[1:])
            for size in sorted(candidates, key=lambda size: (size == example[name], size in values.values()))
        )
        return next(filter(None, solutions), None)

    kept = {name: size for name, size in example.items() if name not in aims}
    return completed(kept, [dimension for dimension in sizes.dimensions if dimension.name in aims])


def _candidates(dimension: Dimension, own: int, aim: int, attempt: int) -> list[int]:
    """Returns the sizes near `aim` that a dimension may take, with the most suitable first."""
    aim = max(dimension.low, min(aim + attempt, dimension.high or aim + attempt))
    nearby = {*range(max(2, aim - _REACH), aim + _REACH), 2 * own, own}
    wants_partial_tiles = not attempt and aim >= _SMALLEST_WITHOUT_FACTORS

    def rank(size: int) -> tuple[bool, int, int, int]:
        factors = math.gcd(size, _TILE_FACTORS) if wants_partial_tiles else 1
        return (size > own) != (aim > own), abs(size - aim) + max(3, aim // 4) * (factors > 1), factors, size

    return sorted(filter(dimension.allows, nearby), key=rank)
