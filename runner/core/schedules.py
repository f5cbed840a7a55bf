"""Describes what the tuner may choose. A site is one thing to tune: a kernel, a convolution algorithm or a program."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

Setting: TypeAlias = int | str
KernelConfig: TypeAlias = tuple[tuple[str, Setting], ...]
"""A config lists the knobs that differ from their defaults, sorted by name. The default config is empty."""

S = TypeVar("S", int, str)


@dataclass(frozen=True)
class SiteConfig:
    site: str
    """`site_of` makes this id."""
    choice: KernelConfig


def site_of(op: str) -> str:
    """Returns a short id for a site, hashed from the text that describes it."""
    return hashlib.sha256(op.encode()).hexdigest()[:32]


def config_of(settings: Mapping[str, Setting]) -> KernelConfig:
    return tuple(sorted(settings.items()))


def describe_config(config: KernelConfig) -> str:
    return ", ".join(f"{name} {setting}" for name, setting in config) or "the default"


class Knobs:
    """Gives a kernel generator the setting of each knob that it asks for, and so learns what there is to tune.

    A generator only ever gets a setting that it has offered, whatever a tuning record says.
    """

    def __init__(self, config: KernelConfig = ()) -> None:
        self._chosen = dict(config)
        self.default: dict[str, Setting] = {}
        self.offered: dict[str, list[Setting]] = {}
        self.cost: Callable[[Mapping[str, Setting]], float] = lambda settings: 1.0
        """The generator may replace this with a cost model, which estimates the time of settings in any unit."""

    def __call__(self, name: str, default: S, others: Iterable[S]) -> S:
        """Declares a knob and returns its setting. List similar `others` next to each other. Numbers are sorted."""
        offered: list[S] = list(dict.fromkeys(itertools.chain(others, [default])))
        if isinstance(default, int):
            offered.sort()
        self.default[name], self.offered[name] = default, [*offered]
        chosen = [setting for setting in offered if setting == self._chosen.get(name)]
        return chosen[0] if chosen else default

    def allow(self, config: KernelConfig) -> bool:
        return all(setting in self.offered.get(name, ()) for name, setting in config)

    def configs(self) -> list[KernelConfig]:
        combinations = itertools.product(*self.offered.values())
        return [self.config(dict(zip(self.offered, own, strict=True))) for own in combinations]

    def config(self, settings: Mapping[str, Setting]) -> KernelConfig:
        return config_of({name: own for name, own in settings.items() if own != self.default[name]})

    def settings(self, config: KernelConfig) -> dict[str, Setting]:
        return self.default | dict(config)


def tile(knobs: Knobs, default: tuple[int, int], others: Iterable[tuple[int, int]]) -> tuple[int, int]:
    """Declares a knob for a tile's rows and columns, which are tuned together, and returns its setting."""
    return sides(knobs("tile", "{}x{}".format(*default), [f"{rows}x{columns}" for rows, columns in others]))


def sides(setting: Setting) -> tuple[int, int]:
    rows, columns = map(int, str(setting).split("x"))
    return rows, columns
