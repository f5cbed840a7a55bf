"""Implements the `tankrun tank` subcommands, which manage the local tank and its remotes."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from typing import Any

from runner.builder.catalogue import resolve
from runner.builder.driver import explain
from runner.cli import console, entries
from runner.cli.command import BUILDING, Command, Report, add_model, describe
from runner.core.options.table import CLUSTER, Options
from runner.errors import RunnerError, UsageError
from runner.frontend.arguments import Arguments
from runner.perf.report import text
from tank.api import Tank
from tank.errors import TankError, UnreadableError
from tank.flags import nearest_flag
from tank.options import TANK
from tank.results import Transfer

Run = Callable[[argparse.Namespace, Options], Report]

_ENTRY = "what a model was called, or an entry's id"


def _ls(args: argparse.Namespace, options: Options) -> Report:
    if args.names:
        listings = {name: item.listing for name, item in resolve.listings(options).items()}
        rows = [(name, " ".join(listing.tags), listing.source) for name, listing in listings.items()]
        models = {name: {"source": listing.source, "tags": listing.tags} for name, listing in listings.items()}
        return Report(text.table(rows), {"models": models})
    result = Tank._of(options).ls(*args.ENTRY)
    return Report(entries.listing(result, every_kind=args.all), result.to_json())


def _info(args: argparse.Namespace, options: Options) -> Report:
    result = Tank._of(options).info(args.ENTRY)
    return Report(entries.details(result), result.to_json())


def _why(args: argparse.Namespace, options: Options) -> Report:
    result = explain(resolve.job_for(args.MODEL, Arguments(), options, is_local=True))
    return Report(str(result), result.to_json())


def _verify(args: argparse.Namespace, options: Options) -> Report:
    result = Tank._of(options).verify()
    return Report(entries.audit(result), result.to_json(), status=int(bool(result.damaged or result.unreadable)))


def _gc(args: argparse.Namespace, options: Options) -> Report:
    result = Tank._of(options).gc(max_size=args.max_size, max_age=args.max_age, dry_run=args.dry_run)
    return Report(entries.removal(result), result.to_json(), status=int(bool(result.unreadable or result.damaged)))


def _rm(args: argparse.Namespace, options: Options) -> Report:
    result = Tank._of(options).rm(*args.ENTRY, dry_run=args.dry_run)
    return Report(entries.removal(result), result.to_json(), status=int(bool(result.in_use or result.unreadable)))


def _build(args: argparse.Namespace, options: Options) -> Report:
    from runner.builder.catalogue import distributed, publish

    listings = resolve.listings(options)
    if unknown := [name for name in args.MODEL if name.lower() not in listings]:
        hint = f" Did you mean {nearest}?" if (nearest := nearest_flag(unknown[0].lower(), listings)) else ""
        raise UsageError(
            f"No catalogue has {unknown[0]!r}.{hint}\nSee tankrun tank ls --names, or add your own with --catalogue."
        )
    built, failures = [], {}
    chosen = {name: listings[name] for name in map(str.lower, args.MODEL or listings)}
    for name, model in (distributed.build if options.scheduler else publish.build_each)(chosen, options):
        if not isinstance(model, RunnerError):
            built.append(describe(name, model, model.verification))
        elif len(args.MODEL) == 1:
            raise model
        else:
            console.say("error", f"{name}: {model}")
            failures[name] = str(model)
    rows = [(item["model"], item["target"], item["cache"], item["reason"] or "verified") for item in built]
    rows += [(name, "", "", "failed") for name in failures]
    data = (built[0] if len(built) == 1 and not failures else {}) | {"models": built, "failures": failures}
    return Report(text.table(rows), data, status=int(bool(failures)))


def _pull(args: argparse.Namespace, options: Options) -> Report:
    return _transferred(Tank._of(options).pull(*_url_and_rest(args.ENTRY, options)), "Pulled")


def _push(args: argparse.Namespace, options: Options) -> Report:
    result = Tank._of(options).push(*_url_and_rest(args.ENTRY, options, is_new=True), force=args.force)
    return _transferred(result, "Pushed")


def _import(args: argparse.Namespace, options: Options) -> Report:
    return _transferred(Tank._of(options).import_(args.DIR), "Imported")


def _keygen(args: argparse.Namespace, options: Options) -> Report:
    result = Tank._of(options).keygen(args.FILE)
    return Report(text.table([("private key", result.path), ("public key", result.public_key)]), result.to_json())


def _url_and_rest(words: list[str], options: Options, *, is_new: bool = False) -> list[Any]:
    """Returns the remote, or None, and then the other words. With `is_new`, the remote may be a folder to create.

    The first word is the remote if it looks like a URL or a folder. A word that names an entry is not a new folder.
    """
    if not words or "://" in words[0]:
        return words or [None]
    is_folder = os.path.isdir(words[0]) or (not _is_entry(words[0], options) if is_new else "/" in words[0])
    return words if is_folder and not options.tank_url else [None, *words]


def _is_entry(word: str, options: Options) -> bool:
    try:
        return bool(Tank._of(options).ls(word).entries)
    except UnreadableError:
        raise
    except TankError:
        return False


def _transferred(result: Transfer, verb: str) -> Report:
    for failure in result.failures:
        console.say("error", failure)
    return Report(entries.transfer(result, verb), result.to_json(), status=int(bool(result.failures)))


def _verb(summary: str, example: str, operands: str, run: Run, **arguments: dict[str, Any]) -> Command:
    """Declares a tank subcommand. An argument whose name is in capitals is positional, and any other is a flag."""

    def add_arguments(parser: argparse.ArgumentParser) -> None:
        for name, details in arguments.items():
            spellings = [name] if name.isupper() else dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
            parser.add_argument(*spellings, **details)

    return Command(summary, f"tankrun tank {example}", (TANK,), add_arguments, run, operands)


def _switch(meaning: str) -> dict[str, Any]:
    return {"action": "store_true", "help": meaning}


_DRY_RUN = _switch("only say what would go")

# fmt: off
COMMANDS = {
    "ls": _verb(
        "list the local entries", "ls", "[ENTRY...]", _ls, ENTRY={"nargs": "*", "help": _ENTRY},
        all=_switch("list programs, weights and links too"), names=_switch("list the catalogue instead")),
    "info": _verb("show an entry's key, files and origin", "info minilm-l6", "ENTRY", _info, ENTRY={"help": _ENTRY}),
    "why": Command(
        "say which part of a model's key makes it miss", "tankrun tank why net.py --input-shape 8,3", BUILDING,
        add_model, _why),
    "verify": _verb("hash every file again, and set damaged entries aside", "verify", "", _verify),
    "gc": _verb(
        "evict the least recently used entries", "gc --max-size 20GB --max-age 30d", "", _gc, dry_run=_DRY_RUN,
        max_size={"metavar": "SIZE", "help": "keep this much, such as 20GB (default: the configured size)"},
        max_age={"metavar": "AGE", "help": "keep what was used this recently, such as 30d"}),
    "rm": _verb(
        "remove entries", "rm minilm-l6", "ENTRY...", _rm, ENTRY={"nargs": "+", "help": _ENTRY}, dry_run=_DRY_RUN),
    "build": Command(
        "build the catalogue's models, or all of them, under their names", "tankrun tank build minilm-l6 --dynamic",
        (*BUILDING, CLUSTER), lambda parser: add_model(parser, "*"), _build, "[NAME...]"),
    "pull": _verb(
        "fetch named entries, or all, from a remote", "pull gs://bucket minilm-l6 --trusted_key team.pub",
        "[URL] [NAME...]", _pull, ENTRY={"nargs": "*", "metavar": "URL NAME", "help": "the remote, and then names"}),
    "push": _verb(
        "send entries, or all, to a remote", "push gs://bucket --tank_credentials default", "[URL [ENTRY...]]", _push,
        ENTRY={"nargs": "*", "metavar": "URL ENTRY", "help": f"the remote, and then {_ENTRY}"},
        force=_switch("send blobs that the remote has, to mend damaged ones")),
    "import": _verb(
        "take in the folders of a SHARK tank", "import ~/.local/amdshark_tank", "[DIR]", _import,
        DIR={"nargs": "?", "help": "the tank, or one model's folder (default: ~/.local/amdshark_tank)"}),
    "keygen": _verb(
        "make the key that pushes are signed with", "keygen", "[FILE]", _keygen,
        FILE={"nargs": "?", "help": "for the private key (default: signing.key in the configuration's folder)"}),
}
# fmt: on
