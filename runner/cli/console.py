"""Keeps standard output for a command's result, and sends everything else to standard error."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from runner.errors import RunnerWarning
from tank import progress
from tank.errors import TankWarning

_hooks: dict[str, Any] = {}
"""While a command works, this has the descriptor of the real standard output, and a way to stop any spinner."""


def stream(text: str, *, is_result: bool) -> None:
    """Writes text at once while a command works, to the real standard output if it is the command's result."""
    _hooks.pop("stop_spinner", lambda: None)()
    content = text.encode(sys.stdout.encoding or "utf-8", "backslashreplace")
    with open(_hooks["stdout"] if is_result else 2, "wb", closefd=False) as file:
        file.write(content)


def say(kind: str, message: object) -> None:
    print(f"tankrun: {kind}: {message}".replace("\n", "\n  "), file=sys.stderr)


@contextlib.contextmanager
def working() -> Iterator[None]:
    """Shows progress and warnings while a command works, and keeps whatever a model prints out of the result."""
    logger = logging.getLogger("tankrun")
    with _stdout_to_stderr(), warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.showwarning = _show_warning
        for category in (RunnerWarning, TankWarning):
            warnings.simplefilter("default", category)
        handler = _Progress(_spinner(stack) if progress.can_draw() else lambda line: print(line, file=sys.stderr))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        stack.callback(logger.removeHandler, handler)
        yield


class _Progress(logging.Handler):
    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say("warning", record.getMessage())
        else:
            self._show(record.getMessage())


def _spinner(stack: contextlib.ExitStack) -> Callable[[str], None]:
    """Returns a function that shows a status line. It imports rich when first called, so a cached run stays fast."""
    status = functools.cache(lambda: stack.enter_context(progress.console().status("", refresh_per_second=4)))

    def show(line: str) -> None:
        from rich.text import Text

        status().update(Text(line))
        _hooks["stop_spinner"] = status().stop

    return show


def _show_warning(message: Warning | str, *args: object, **kwargs: object) -> None:
    say("warning", message)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirects both `sys.stdout` and its file descriptor, so that native code is covered too."""
    sys.stdout.flush()
    saved = _hooks["stdout"] = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
