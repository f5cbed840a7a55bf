"""Defines what a subcommand declares and what it returns."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

from runner.core.options.table import BUILD, MODEL, RECORDS, RUN, TRACE, VERIFY, Options
from runner.runtime.loaded import LoadedModel
from runner.runtime.verify.results import Verification
from tank.documents import plain
from tank.flags import Flag, Occurrences
from tank.options import TANK

BUILDING = (MODEL, BUILD, RECORDS, VERIFY, RUN, TANK)
"""Every command that takes a model accepts these groups of flags."""


@dataclass(frozen=True)
class Report:
    text: str
    data: dict[str, Any]
    status: int = 0


@dataclass(frozen=True)
class Command:
    summary: str
    example: str
    groups: tuple[str, ...]
    """These groups of flags apply to the command, and its help lists them."""
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace, Options], Report]
    operands: str = "[MODEL]"
    sweeps: tuple[str, ...] = ()
    """These flags may have several values. `args.cases` has the options for each combination of them."""
    writes: Callable[[argparse.Namespace], dict[str, str | None]] = lambda args: {}
    """This returns the files that the command's own arguments make it write, keyed by flag."""
    also: tuple[str, ...] = ()
    """These flags apply too, although they belong to other groups."""
    rare: Container[str] = ()
    """Only --help-all lists these flags."""
    default_device: Callable[[], str] = lambda: "cpu"
    implied: Callable[[Mapping[str, Occurrences]], Mapping[str, Occurrences]] = lambda given: {}
    """This returns more flags that follow from those that were given, before any are checked against each other."""

    def takes(self, flag: Flag) -> bool:
        return flag.group in (*self.groups, TRACE) or flag.name in self.also


def add_model(parser: argparse.ArgumentParser, count: str = "?") -> None:
    meaning = "a catalogue's name, a hub id, a model's file or folder, a bundle, or a tank entry"
    parser.add_argument("MODEL", nargs=count, help=meaning)


def describe(name: str, model: LoadedModel, verification: Verification) -> dict[str, Any]:
    return {
        "model": name,
        "verified": verification.verified,
        "reason": verification.reason,
        "relative_error": verification.relative_error,
        "quantization_error": verification.quantization_error,
        "kl_divergence": verification.kl_divergence,
        "cache": model.cache,
        "recipe": model.recipe.name,
        "tuned_sites": len(model.recipe.tuning),
        "target": model.description.target.name,
        "threads": model.settings.threads,
        "inputs": plain(model.signature.inputs),
        "outputs": plain(model.signature.outputs),
        "verification": verification.to_json(),
    }
