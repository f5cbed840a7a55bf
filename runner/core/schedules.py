"""What the tuner may choose. A site is one thing to tune: a kernel, a convolution's algorithm, or a whole program."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

Setting: TypeAlias = int | str
KernelConfig: TypeAlias = tuple[tuple[str, Setting], ...]
"""The knobs that are not at their usual settings, in the order of their names. The default is the empty one."""

S = TypeVar("S", int, str)


@dataclass(frozen=True)
class SiteConfig:
    site: str
    """See `site_of`."""
    choice: KernelConfig


def site_of(op: str) -> str:
    """A short name for the text that describes a site."""
    return hashlib.sha256(op.encode()).hexdigest()[:32]


def config_of(settings: Mapping[str, Setting]) -> KernelConfig:
    return tuple(sorted(settings.items()))


def describe_config(choice: KernelConfig) -> str:
    return ", ".join(f"{name} {setting}" for name, setting in choice) or "the default"


class Knobs:
    """A generator asks this for each thing that it could do in several ways, and so also tells what there is to tune.

    It is given only settings that it has offered, whatever a record says.
    """

    def __init__(self, choice: KernelConfig = ()) -> None:
        self._chosen = dict(choice)
        self.default: dict[str, Setting] = {}
        self.offered: dict[str, list[Setting]] = {}
        self.cost: Callable[[Mapping[str, Setting]], float] = lambda settings: 1.0
        """The generator's estimate of the time with these settings, in any unit."""

    def __call__(self, name: str, default: S, others: Iterable[S]) -> S:
        """`others` should be in an order where neighbours are alike. Numbers are sorted."""
        offered: list[S] = list(dict.fromkeys(itertools.chain(others, [default])))
        if isinstance(default, int):
            offered.sort()
        self.default[name], self.offered[name] = default, [*offered]
        chosen = [setting for setting in offered if setting == self._chosen.get(name)]
        return chosen[0] if chosen else default

    def allow(self, choice: KernelConfig) -> bool:
        return all(setting in self.offered.get(name, ()) for name, setting in choice)

    def choices(self) -> list[KernelConfig]:
        combinations = itertools.product(*self.offered.values())
        return [self.choice(dict(zip(self.offered, own, strict=True))) for own in combinations]

    def choice(self, settings: Mapping[str, Setting]) -> KernelConfig:
        return config_of({name: own for name, own in settings.items() if own != self.default[name]})

    def settings(self, choice: KernelConfig) -> dict[str, Setting]:
        return self.default | dict(choice)


def tile(knobs: Knobs, default: tuple[int, int], others: Iterable[tuple[int, int]]) -> tuple[int, int]:
    """A knob for two sizes that go together."""
    return sides(knobs("tile", "{}x{}".format(*default), [f"{down}x{across}" for down, across in others]))


def sides(setting: Setting) -> tuple[int, int]:
    down, across = map(int, str(setting).split("x"))
    return down, across
