"""Draws progress bars on standard error, if that is a terminal."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

Bar = Callable[[int], None]
"""A bar is called with the number of bytes that are done."""


def can_draw() -> bool:
    """Tells whether standard error is a terminal, and rich is there to draw on it. A runtime-only install has none."""
    return bool(sys.stderr and sys.stderr.isatty() and importlib.util.find_spec("rich"))


@functools.cache
def console() -> Console:
    """Returns the process's one console, so that displays which overlap in time share the screen."""
    from rich.console import Console

    return Console(stderr=True)


@contextlib.contextmanager
def bars() -> Iterator[Callable[[str, int], Bar]]:
    """Yields a function that adds a bar, given its label and its total."""
    if not can_draw():
        yield lambda label, total: lambda done: None
        return
    from rich import progress

    label = progress.TextColumn("{task.description}", markup=False)
    columns = (label, progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
    with progress.Progress(*columns, console=console(), transient=True) as display:

        def add(label: str, total: int) -> Bar:
            task = display.add_task(label, total=total)
            return lambda done: display.update(task, completed=done)

        yield add
