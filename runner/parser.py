"""The global namespace, and how keywords, flags, variables and defaults become `Options`.

`args` and `unknown` are read from the host program's command line on first use. Nothing here ever
exits the host, or takes a flag that is not SHARK's own.
"""

from __future__ import annotations

import argparse
import contextlib
import difflib
import os
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from runner import applicability
from runner.errors import UsageError
from runner.options import FLAGS, Options
from tank import argv as flag_syntax
from tank.flags import Flag, boolean

if TYPE_CHECKING:
    args: Namespace
    unknown: list[str]

_SHARED = {name: flag for name, flag in FLAGS.items() if flag.shared}
_SPELLINGS = {spelling: flag for flag in FLAGS.values() for spelling in (flag.name, *flag.aliases)}
_first_use = threading.Lock()


class Occurrences(list[Any]):
    """A flag's values as the user wrote them, not yet checked."""


class Namespace(argparse.Namespace):
    """Holds the flags that were given or assigned. Any other reads as its variable, or its default."""

    def __getattr__(self, name: str) -> Any:
        if name not in _SHARED:
            raise AttributeError(f"the global namespace has no flag {name!r}")
        with contextlib.suppress(UsageError):
            return _settings([_SHARED[name]], {}, {}).get(name, _SHARED[name].default)
        return _SHARED[name].default


def parse_known_args(argv: Sequence[str] | None = None) -> tuple[Namespace, list[str]]:
    """Splits a command line into our flags and the host's. A bad value is kept, and raises only if it is used."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in _SHARED.values():
        flag_syntax.declare(parser, flag)
    words = flag_syntax.normalize(sys.argv[1:] if argv is None else argv, _SHARED.values(), aliases=False)
    parsed, rest = parser.parse_known_args(words)
    namespace = Namespace()
    for name, occurrences in vars(parsed).items():
        try:
            setattr(namespace, name, FLAGS[name].combine(occurrences))
        except ValueError:
            setattr(namespace, name, Occurrences(occurrences))
    return namespace, rest


def __getattr__(name: str) -> Any:
    if name not in ("args", "unknown"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _first_use:
        for key, value in zip(("args", "unknown"), parse_known_args(), strict=True):
            globals().setdefault(key, value)
    return globals()[name]


def options_from_keywords(keywords: Mapping[str, Any]) -> Options:
    """For the Python API: keywords, over the global namespace, over variables."""
    namespace = sys.modules[__name__].args
    return resolve(_by_flag(keywords), {name: value for name, value in vars(namespace).items() if name in _SHARED})


def resolve(keywords: Mapping[str, Occurrences], command_line: Mapping[str, Any]) -> Options:
    settings = _settings(FLAGS.values(), keywords, command_line)
    options = Options(given=frozenset(settings), **settings)
    applicability.check(options)
    return options


def nearest_flag(spelling: str, flags: Iterable[str] = _SPELLINGS) -> str | None:
    matches = difflib.get_close_matches(spelling.lstrip("-").replace("-", "_"), list(flags), n=1)
    return matches[0] if matches else None


def _by_flag(keywords: Mapping[str, Any]) -> dict[str, Occurrences]:
    result: dict[str, Occurrences] = {}
    for spelling, value in keywords.items():
        flag = _SPELLINGS.get(spelling.removeprefix("no_"))
        if flag is None or (spelling not in _SPELLINGS and not flag.is_switch):
            hint = f" Did you mean {nearest}?" if (nearest := nearest_flag(spelling)) else ""
            raise UsageError(f"There is no option {spelling!r}.{hint}")
        if value is not None:
            with contextlib.suppress(ValueError):
                value = value if spelling in _SPELLINGS else not boolean(value)  # noqa: PLW2901
            result.setdefault(flag.name, Occurrences()).append(value)
    return result


def _settings(
    flags: Iterable[Flag], keywords: Mapping[str, Occurrences], command_line: Mapping[str, Any]
) -> dict[str, Any]:
    """Takes each flag from the first source that has it, and checks only that value."""
    settings = {}
    for flag in flags:
        variable = next((name for name in flag.variables if os.environ.get(name)), None)
        if flag.name in keywords:
            origin, value = f"The option {flag.name}", keywords[flag.name]
        elif command_line.get(flag.name) is not None:
            origin, value = f"--{flag.name}, from the command line,", command_line[flag.name]
        elif variable:
            origin, value = f"The environment variable {variable}", Occurrences([os.environ[variable]])
        else:
            continue
        try:
            settings[flag.name] = flag.combine(value if isinstance(value, Occurrences) else [value])
        except ValueError as error:
            raise UsageError(f"{origin} {error}.") from None
    return settings
