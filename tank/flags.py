"""Declares each flag once, as a field of a frozen dataclass, and reads it from keywords, argv or the environment.

This module lives in `tank` because the tank owns a group of flags and imports nothing from `runner`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import math
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

T = TypeVar("T")

Parse = Callable[[Any], Any]
"""A parser takes text or a typed value, and returns the value. It raises a ValueError that says what it expects."""


@dataclass(frozen=True)
class Flag:
    parse: Parse
    help: str
    group: str
    name: str = ""
    default: Any = None
    metavar: str = "VALUE"
    aliases: tuple[str, ...] = ()
    synonyms: tuple[str, ...] = ()
    """Other tools use these names for the flag. They are refused, with this flag as the suggestion."""
    variable: str | None = None
    """The flag reads this environment variable, before TANKRUN_<NAME>. An empty string means that it reads none."""
    words: str | None = None
    """For a flag that takes any number of values, this pattern tells them from the arguments that follow."""
    repeats: Literal["no", "append", "extend"] = "no"
    """A flag that may be repeated adds one item each time ("append") or several ("extend")."""
    shared: bool = False
    """A shared flag is also in the global namespace, `runner.parser.args`."""
    keyed: bool = False
    """A keyed flag changes the compiled program, and so is part of its cache key."""

    @property
    def is_switch(self) -> bool:
        return self.parse is boolean

    @property
    def variables(self) -> tuple[str, ...]:
        if self.variable == "":
            return ()
        names = [f"TANKRUN_{name.upper()}" for name in (self.name, *self.aliases)]
        return tuple(filter(None, (self.variable, *names)))

    def convert(self, value: Any) -> Any:
        """Parses one occurrence of the flag, such as a keyword's or an environment variable's value."""
        if self.repeats == "no":
            return self.parse(value)
        if self.repeats == "extend":
            return tuple(self.parse(value))
        is_several = isinstance(value, list | tuple) and not any(isinstance(item, int) for item in value)
        return tuple(map(self.parse, value if is_several else [value]))

    def combine(self, occurrences: Sequence[Any]) -> Any:
        """Parses and merges all occurrences of the flag. Raises ValueError if they conflict."""
        values = [self.convert(occurrence) for occurrence in occurrences]
        if self.repeats != "no":
            return tuple(item for value in values for item in value)
        if len(set(values)) > 1:
            raise ValueError(f"is given as both {values[0]} and {next(v for v in values if v != values[0])}")
        return values[0]


def flag(default: T, parse: Parse, help: str, group: str, **details: Any) -> T:
    """Returns a dataclass field that is also a flag."""
    field: T = dataclasses.field(default=default, metadata={"flag": Flag(parse, help, group, **details)})
    return field


def flags_of(options: type[Any]) -> dict[str, Flag]:
    return {
        field.name: dataclasses.replace(field.metadata["flag"], name=field.name, default=field.default)
        for field in dataclasses.fields(options)
        if "flag" in field.metadata
    }


class Occurrences(list[Any]):
    """Holds a flag's values as the user wrote them, not yet checked."""


def nearest_flag(spelling: str, flags: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(spelling.lstrip("-").replace("-", "_"), list(flags), n=1)
    return matches[0] if matches else None


def suggested_flag(spelling: str, flags: Iterable[Flag], others: Iterable[str] = ()) -> str | None:
    """Returns the flag that a user may have meant by an unknown one. `others` are more names to choose from."""
    meanings = {name: name for name in others}
    for flag in flags:
        meanings |= {name: name for name in (flag.name, *flag.aliases)} | dict.fromkeys(flag.synonyms, flag.name)
    return meanings.get(nearest_flag(spelling, meanings) or "")


def by_flag(keywords: Mapping[str, Any], flags: Iterable[Flag]) -> dict[str, Occurrences]:
    """Groups keywords under their flags' own names. Raises ValueError, with a message for the user, on unknown ones."""
    spellings = {spelling: flag for flag in flags for spelling in (flag.name, *flag.aliases)}
    result: dict[str, Occurrences] = {}
    for spelling, value in keywords.items():
        flag = spellings.get(spelling.removeprefix("no_"))
        if flag is None or (spelling not in spellings and not flag.is_switch):
            hint = f" Did you mean {nearest}?" if (nearest := suggested_flag(spelling, spellings.values())) else ""
            raise ValueError(f"There is no option {spelling!r}.{hint}")
        if value is not None:
            with contextlib.suppress(ValueError):
                value = value if spelling in spellings else not boolean(value)  # noqa: PLW2901
            result.setdefault(flag.name, Occurrences()).append(value)
    return result


def settings_of(
    flags: Iterable[Flag], keywords: Mapping[str, Occurrences], command_line: Mapping[str, Any]
) -> dict[str, Any]:
    """Parses each flag from the keywords, else the command line, else the environment. Raises as `by_flag` does."""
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
            raise ValueError(f"{origin} {error}.") from None
    return settings


def boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"must be true or false, not {value!r}")
    return word in ("true", "yes", "on", "1")


def text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("needs a value" if value == "" else f"must be text, not {value!r}")
    return os.fsdecode(value)


def integer(low: int, high: int) -> Parse:
    def parse(value: Any) -> int:
        if not re.fullmatch(r"\s*[+-]?[0-9]{1,30}\s*", str(value)) or not low <= int(value) <= high:
            raise ValueError(f"must be a whole number from {low} to {high}, not {value!r}")
        return int(value)

    return parse


def number(*, allow_zero: bool) -> Parse:
    def parse(value: Any) -> float:
        try:
            result = float(value)
        except (TypeError, ValueError):
            result = math.nan
        if not math.isfinite(result) or result < 0 or not (result or allow_zero):
            raise ValueError(f"must be a number {'from 0 up' if allow_zero else 'above 0'}, not {value!r}")
        return result

    return parse


def shell_words(value: Any) -> list[str]:
    """Splits text as a shell would. A list is taken to be split already."""
    if isinstance(value, list | tuple):
        return [text(item) for item in value]
    try:
        return shlex.split(value if value == "" else text(value))
    except ValueError as error:
        raise ValueError(f"cannot be split into words ({error}): {value!r}") from error
