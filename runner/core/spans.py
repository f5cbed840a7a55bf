"""Reports named spans of time to listeners such as the profiler. With no listener, nothing is recorded."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from runner.errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])

STEP, CALL, ANNOTATION = "tankrun", "call", "annotation"

_log = logging.getLogger("tankrun")


@dataclass
class Span:
    name: str
    category: str
    start_ns: int
    """The start is on the monotonic clock, which IREE's profiler reads too."""
    duration_ns: int = 0
    track: str = ""
    """This names the thread that the span ran on, or whatever a trace shows in place of one."""
    details: dict[str, Any] = field(default_factory=dict)


Listener = Callable[[Span, Any], None]
"""A listener gets each span as it ends. For a model's call it also gets the `Call`, whose arrays it must not keep."""

listeners: list[Listener] = []


@contextlib.contextmanager
def span(name: str, category: str = STEP, call: Any = None, **details: Any) -> Iterator[None]:
    start = time.monotonic_ns()
    try:
        yield
    finally:
        if listeners:
            track = threading.current_thread().name
            report([Span(name, category, start, time.monotonic_ns() - start, track, details)], call)


def report(ended: Iterable[Span], call: Any = None) -> None:
    for item, listener in itertools.product(ended, listeners):
        listener(item, call)


def step(message: str) -> contextlib.AbstractContextManager[None]:
    """Logs a step of tankrun's own work as progress, and returns a span for it."""
    _log.info("%s", message)
    return span(message)


def annotate(function: F, title: str) -> F:
    """Wraps a function so that each call is a named span in tankrun's traces and in torch.profiler's."""
    if not callable(function) or not isinstance(title, str):
        raise UsageError("annotate takes a function and then its title.\nWrite annotate(function, 'title').")
    if inspect.iscoroutinefunction(function):

        async def wrapper(*args: Any, **kwargs: Any) -> Any:
            with _annotation(title):
                return await function(*args, **kwargs)
    else:

        def wrapper(*args: Any, **kwargs: Any) -> Any:  # type: ignore[misc]
            with _annotation(title):
                return function(*args, **kwargs)

    return cast(F, functools.wraps(function, updated=())(wrapper))


def _annotation(title: str) -> contextlib.AbstractContextManager[Any]:
    torch = sys.modules.get("torch")
    if torch and torch.compiler.is_compiling():
        return contextlib.nullcontext()
    if listeners:
        return span(title, ANNOTATION)
    is_profiled = torch and torch.autograd._profiler_enabled()
    return torch.profiler.record_function(title) if torch and is_profiled else contextlib.nullcontext()
