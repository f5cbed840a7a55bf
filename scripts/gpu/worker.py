"""Runs one job, as the process that the scheduler starts for it."""

from __future__ import annotations

import contextlib
import importlib
import logging
import signal
import sys
import tempfile
import traceback
from typing import NoReturn
from unittest import mock

import msgspec

from gpu.context import Context
from runner.perf.bench import timer


class _NotReady(BaseException):
    """Ends a job that took too long to get ready. A benchmark would take an `Exception` for its peer's failure."""


def main() -> None:
    context, name, arguments = msgspec.json.decode(sys.argv[1], type=tuple[Context, str, list[str | int]])
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("tankrun").setLevel(logging.INFO)

    def give_up(*_: object) -> NoReturn:
        raise _NotReady(f"it was not ready to be timed after {context.ready_s} s")

    context.share()
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(context.ready_s)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(sys.stderr),
        mock.patch.object(timer, "time_interleaved", context.alone()(timer.time_interleaved)),
    ):
        try:
            module, _, function = name.rpartition(".")
            getattr(importlib.import_module(f"gpu.{module}"), function)(context, *arguments)
        except (Exception, _NotReady) as error:  # noqa: BLE001
            traceback.print_exc()
            context.report(f"{type(error).__name__}: {str(error)[:600]}", ok=False)
    signal.alarm(0)


if __name__ == "__main__":
    main()
