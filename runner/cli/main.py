"""Parses the command line, runs one command, and turns what happens into output and an exit status."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from runner.cli import bench, check, compare, compile, console, doctor, generate, profile, run, tune, usage, verbs
from runner.cli.command import Command, Report
from runner.core import toolchain
from runner.core.interface import output_files
from runner.core.options.table import FLAGS
from runner.errors import RunnerError, UsageError, VerificationError, exit_status_of, summarize, warn
from runner.parser import resolve
from runner.perf.bench import trace
from tank import argv as flag_syntax
from tank import packages
from tank.errors import TankError
from tank.flags import Occurrences, nearest_flag, suggested_flag
from tank.results import SCHEMA_VERSION

COMMANDS = {
    "compile": compile.COMMAND,
    "run": run.COMMAND,
    "bench": bench.COMMAND,
    "profile": profile.COMMAND,
    "tune": tune.COMMAND,
    "check": check.COMMAND,
    "generate": generate.COMMAND,
    "compare": compare.COMMAND,
    "doctor": doctor.COMMAND,
    **{f"tank {verb}": command for verb, command in verbs.COMMANDS.items()},
}

_INTERRUPTED = 130
_OUTPUT_FLAGS = ("report", "trace_file", "export_algo_file", "export_quant_file")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    destination = None
    try:
        command, args = parse(words)
        files = {f"--{name}": values[-1] for name in _OUTPUT_FLAGS if (values := getattr(args, name, None))}
        output_files.refuse_clashes(command.writes(args) | {"--json": args.json, **files})
        destination = args.json if args.json in (None, "-") else os.fspath(output_files.checked(args.json, "--json"))
        with console.working(), packages.explained(UsageError):
            report = _execute(command, args)
        _emit(report, destination)
    except KeyboardInterrupt:
        console.say("error", "Interrupted.")
        return _INTERRUPTED
    except Exception as error:
        if "--debug" in words:
            raise
        return _fail(error, destination)
    return report.status


def parse(words: list[str]) -> tuple[Command, argparse.Namespace]:
    length = 2 if words[:1] == ["tank"] else 1
    if (name := " ".join(words[:length])) not in COMMANDS:
        _without_command(words[length - 1 :], prefix="tank " * (length - 1))
    command = COMMANDS[name]
    parser = usage.parser_for(name, command, shows_all=usage.HELP_ALL in words)
    args, rest = parser.parse_known_args(flag_syntax.normalize(words[length:], FLAGS.values(), aliases=True))
    if stray := next((word for word in rest if word.startswith("-")), None):
        nearest = suggested_flag(stray.partition("=")[0], FLAGS.values(), ["no_verify", *vars(args)])
        parser.error(f"There is no flag {stray.partition('=')[0]}" + (f". Did you mean --{nearest}" if nearest else ""))
    operands: Any = getattr(args, "MODEL", getattr(args, "ENTRY", None))
    if rest and not isinstance(operands, list):
        parser.error(f"{rest[0]!r} is one argument too many")
    if rest:
        operands += rest
    return command, args


def _without_command(words: list[str], prefix: str) -> NoReturn:
    known = {name.removeprefix(prefix): command for name, command in COMMANDS.items() if name.startswith(prefix)}
    if words == ["--version"]:
        print(", ".join(f"{name} {toolchain.version(name)}" for name in ("tankrun", "iree-base-compiler", "torch")))
    elif words in (["-h"], ["--help"]):
        commands = "\n".join(f"  {name:<13}{command.summary}" for name, command in known.items())
        print(f"usage: tankrun {prefix}COMMAND [flags], or tankrun --version\n\n{commands}\n\nEach takes --help.")
    else:
        first_words = dict.fromkeys(name.split()[0] for name in known)
        nearest = words and nearest_flag(words[0], first_words)
        problem = f"There is no command {words[0]!r}." if words else "Name a command."
        raise UsageError(f"{problem}{f' Did you mean {nearest}?' if nearest else ''}\nUse {', '.join(first_words)}.")
    sys.exit(0)


def _execute(command: Command, args: argparse.Namespace) -> Report:
    given = {name: Occurrences(values) for name, values in vars(args).items() if name in FLAGS}
    for name in given:
        if not command.takes(FLAGS[name]):
            warn(f"--{name} has no effect on this command.")
    given = {**command.implied(given), **given}
    swept = {name: _values(given[name]) for name in command.sweeps if name in given}
    cases = (dict(zip(swept, values, strict=True)) for values in itertools.product(*swept.values()))
    args.cases = [resolve({}, given | case, command.default_device()) for case in cases]
    with trace.recording(args.cases[0].trace_file):
        return command.run(args, args.cases[0])


def _values(occurrences: Occurrences) -> list[str]:
    return list(dict.fromkeys(" ".join(occurrences).replace(",", " ").split())) or [""]


def _emit(report: Report, destination: str | None) -> None:
    if destination != "-" and report.text:
        sys.stdout.buffer.write(f"{report.text}\n".encode(sys.stdout.encoding or "utf-8", "backslashreplace"))
    if destination is None:
        return
    document = json.dumps({"schema_version": SCHEMA_VERSION, **report.data}, indent=2, allow_nan=False) + "\n"
    if destination == "-":
        sys.stdout.write(document)
    else:
        output_files.write(Path(destination), document.encode(), "--json")


def _fail(error: Exception, destination: str | None) -> int:
    if isinstance(error, RunnerError | TankError):
        message, status = str(error), exit_status_of(error)
    else:
        message = f"{summarize(error)}\nThis is a fault in tankrun. Run again with --debug for the traceback."
        status = 1
    console.say("error", message)
    data: dict[str, Any] = {"error": message, "exit_status": status}
    if isinstance(error, VerificationError):
        data |= {"verified": False, "reason": message}
    with contextlib.suppress(TankError):
        _emit(Report("", data), destination)
    return status
