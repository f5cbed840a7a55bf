"""Parses a table of flags with argparse."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tank.flags import Flag, Occurrences, shell_words


def declare(parser: argparse._ActionsContainer, flag: Flag, *, hidden: bool = False) -> None:
    """Adds a flag that collects its values as text, so that only those that are used are ever checked."""
    parser.add_argument(
        f"--{flag.name}",
        action="append",
        default=argparse.SUPPRESS,
        nargs="?" if flag.is_switch else None,
        metavar="BOOL" if flag.is_switch else flag.metavar,
        help=argparse.SUPPRESS if hidden else flag.help.replace("%", "%%"),
    )


def split(argv: Sequence[str], flags: Sequence[Flag]) -> tuple[dict[str, Any], list[str]]:
    """Splits a command line into these flags' values and the other words. A bad value is kept as it was written."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in flags:
        declare(parser, flag)
    parsed, rest = parser.parse_known_args(normalize(argv, flags, aliases=False))
    values = {}
    for flag in flags:
        if occurrences := getattr(parsed, flag.name, None):
            try:
                values[flag.name] = flag.combine(occurrences)
            except ValueError:
                values[flag.name] = Occurrences(occurrences)
    return values, rest


def normalize(argv: Sequence[str], flags: Iterable[Flag], *, aliases: bool) -> list[str]:
    """Rewrites every use of these flags as `--name=value`, and leaves all else as it is.

    argparse alone would reject a value that starts with dashes, exit when one is missing, and let a
    flag with optional values swallow the positional argument after it.
    """
    known = {name: flag for flag in flags for name in (flag.name, *(flag.aliases if aliases else ()))}
    result, pending = list[str](), list(argv)
    while pending:
        word = pending.pop(0)
        if word == "--":
            return [*result, word, *pending]
        spelling, has_value, value = word.partition("=")
        name = spelling[2:].replace("-", "_") if spelling.startswith("--") else ""
        negated = known.get(name.removeprefix("no_")) if name.startswith("no_") else None
        if name in known:
            result.append(f"--{known[name].name}={value if has_value else _take_value(known[name], pending)}")
        elif negated and negated.is_switch and not has_value:
            result.append(f"--{negated.name}=false")
        else:
            result.append(word)
    return result


def _take_value(flag: Flag, pending: list[str]) -> str:
    if flag.is_switch:
        return pending.pop(0) if pending and pending[0].lower() in ("true", "false") else "true"
    if flag.words:
        words = []
        while pending and re.fullmatch(flag.words, pending[0], re.IGNORECASE):
            words.append(pending.pop(0))
        return " ".join(words)
    is_present = bool(pending) and (flag.parse is shell_words or not pending[0].startswith("--"))
    return pending.pop(0) if is_present else ""
