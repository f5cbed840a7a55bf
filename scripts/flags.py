"""Prints the flag reference, which is generated from the flag table.

.venv/bin/python scripts/flags.py > docs/flags.md
"""

from __future__ import annotations

import itertools

from runner.cli.main import COMMANDS
from runner.core.options.table import FLAGS
from tank.flags import Flag

_HEAD = """# Flags

<!-- Made by scripts/flags.py from runner/core/options/table.py and tank/options.py. -->

[Commands](commands.md) says how flags are spelled and where else a setting may come from. One marked * is also in
[the global namespace](commands.md#where-a-setting-comes-from), and one marked † has no environment variable.
"""


def row(flag: Flag) -> str:
    spelling = f"`--{flag.name}{'' if flag.is_switch else f' {flag.metavar}'}`"
    marks = "\\*" * flag.shared + "†" * (not flag.variables)
    notes = [flag.help, *["May be repeated"] * (flag.repeats != "no")]
    notes += [f"Its environment variable is `{flag.variable}`"] * bool(flag.variable)
    aliases = "".join(f", `--{alias}`" for alias in flag.aliases)
    return f"| {spelling}{aliases}{f' {marks}'.rstrip()} | {default_of(flag)} | {'. '.join(notes)} |"


def default_of(flag: Flag) -> str:
    if flag.is_switch and flag.default is not None:
        return "on" if flag.default else "off"
    shown = " ".join(flag.default) if isinstance(flag.default, tuple) else flag.default
    return "" if shown in (None, "") else f"`{shown:g}`" if isinstance(shown, float) else f"`{shown}`"


def section(group: str, flags: list[Flag]) -> str:
    users = [f"`{name}`" for name, command in COMMANDS.items() if all(map(command.takes, flags))]
    scope = "every command" if len(users) == len(COMMANDS) else ", ".join(users)
    table = ["| flag | default | meaning |", "|---|---|---|", *map(row, flags)]
    return "\n".join([f"## {group.capitalize()}", "", f"For {scope}.", "", *table, ""])


def main() -> None:
    order = [*dict.fromkeys(flag.group for flag in FLAGS.values())]
    flags = sorted(FLAGS.values(), key=lambda flag: (order.index(flag.group) - 1) % len(order))
    sections = (section(group, [*own]) for group, own in itertools.groupby(flags, lambda flag: flag.group))
    print("\n".join([_HEAD, *sections]), end="")


if __name__ == "__main__":
    main()
