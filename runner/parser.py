"""Holds the global namespace, and turns keywords, flags, environment variables and defaults into `Options`.

`args` and `unknown` are read from the host program's command line on first use. Nothing here ever exits the host
program, and the only flags taken from it are those that AMD SHARK defined.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from runner.core.options import rules
from runner.core.options.table import FLAGS, Options
from runner.errors import UsageError
from tank import argv as flag_syntax
from tank.flags import Occurrences, by_flag, settings_of

if TYPE_CHECKING:
    args: Namespace
    unknown: list[str]

_SHARED = {name: flag for name, flag in FLAGS.items() if flag.shared}
_first_use = threading.Lock()


class Namespace(argparse.Namespace):
    """Holds the flags that were given or assigned. Any other reads as its environment variable or its default."""

    def __getattr__(self, name: str) -> Any:
        if name not in _SHARED:
            raise AttributeError(f"the global namespace has no flag {name!r}")
        with contextlib.suppress(ValueError):
            return settings_of([_SHARED[name]], {}, {}).get(name, _SHARED[name].default)
        return _SHARED[name].default


def parse_known_args(argv: Sequence[str] | None = None) -> tuple[Namespace, list[str]]:
    """Splits a command line into our flags and the host's. A bad value is kept, and raises only if it is used."""
    values, rest = flag_syntax.split(sys.argv[1:] if argv is None else argv, list(_SHARED.values()))
    return Namespace(**values), rest


def __getattr__(name: str) -> Any:
    if name not in ("args", "unknown"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _first_use:
        for key, value in zip(("args", "unknown"), parse_known_args(), strict=True):
            globals().setdefault(key, value)
    return globals()[name]


def options_from_keywords(keywords: Mapping[str, Any], *, with_namespace: bool = True) -> Options:
    """Returns the options for a Python call. Keywords override the global namespace, which overrides variables."""
    namespace = sys.modules[__name__].args if with_namespace else Namespace()
    with _as_usage_error():
        given = by_flag(keywords, FLAGS.values())
    return resolve(given, {name: value for name, value in vars(namespace).items() if name in _SHARED})


def resolve(keywords: Mapping[str, Occurrences], command_line: Mapping[str, Any], device: str = "cpu") -> Options:
    """Returns checked options from keywords, the command line and the environment. `device` is the default device."""
    with _as_usage_error():
        settings = settings_of(FLAGS.values(), keywords, command_line)
    if "quick_select" in keywords and settings["quick_select"] and "tuning_level" not in keywords:
        settings.pop("tuning_level", None)  # It came from a variable, and a flag wins over that.
    return rules.settled(Options(given=frozenset(settings), **{"device": device, **settings}))


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UsageError(str(error)) from None
