"""Builds a command's argument parser, whose help lists either the everyday flags or all of them."""

from __future__ import annotations

import argparse
import functools
from typing import NoReturn

from runner.cli.command import Command
from runner.core.options.table import BENCH, CLUSTER, FLAGS, GENERATE, OUTPUT
from runner.errors import UsageError
from tank import argv as flag_syntax
from tank.flags import Flag

HELP_ALL = "--help-all"

_EVERYDAY_GROUPS = (BENCH, CLUSTER, GENERATE, OUTPUT)
# fmt: off
_EVERYDAY = (
    "input_shape", "inputs", "batch_size", "dynamic", "dtype", "target", "device", "task_topology_max_group_count",
    "verify", "num_iterations", "report", "local_tank_cache", "tank_url", "offline",
)
# fmt: on


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}.\nSee {self.prog} --help.")


def parser_for(name: str, command: Command, *, shows_all: bool) -> argparse.ArgumentParser:
    parser = _Parser(
        prog=f"tankrun {name}",
        usage=f"tankrun {name} {command.operands} [flags]".replace("  ", " "),
        description=command.summary,
        epilog=f"example:\n  {command.example}\n\nA flag is spelled with _ or -. A switch is turned off with --no-.",
        formatter_class=functools.partial(argparse.RawDescriptionHelpFormatter, max_help_position=30, width=120),
        allow_abbrev=False,
    )
    parser.add_argument(HELP_ALL, "--help_all", action="help", help="the same, with every flag")
    command.add_arguments(parser)
    parser.add_argument("--json", metavar="PATH", help="write the result as JSON; - for standard output")
    parser.add_argument("--debug", action="store_true", help="show tracebacks")
    titles = dict.fromkeys((*command.groups, *(flag.group for flag in FLAGS.values())))
    groups = {title: parser.add_argument_group(title) for title in titles}
    for flag in FLAGS.values():
        is_shown = command.takes(flag) and (shows_all or _is_everyday(flag, command))
        flag_syntax.declare(groups[flag.group], flag, hidden=not is_shown)
    return parser


def _is_everyday(flag: Flag, command: Command) -> bool:
    """Tells whether the short help lists a flag. It lists every flag of a command that has only one group."""
    if flag.name in command.rare:
        return False
    return flag.name in (*_EVERYDAY, *command.also) or flag.group in _EVERYDAY_GROUPS or command.groups == (flag.group,)
