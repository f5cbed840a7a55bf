"""Every build's first run is in a child, whose imports take longer than most tests' programs. So here it is a fork of
a process that has made them. Tests that start Python themselves still have the real thing.
"""

import io
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from runner.builder import isolated_run
from runner.core import process

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload([isolated_run.__name__])
_spawn = process.run


def run(command, stdin, timeout_s, *rest):
    if command[:-1] != process.python(isolated_run.__name__)[:-1]:
        return _spawn(command, stdin, timeout_s, *rest)
    with tempfile.NamedTemporaryFile() as out, tempfile.NamedTemporaryFile() as err:
        fork = _forks.Process(target=_main, args=(stdin, dict(os.environ), out.name, err.name), daemon=True)
        fork.start()
        fork.join()
        return process.ProcessResult(
            fork.exitcode, *(Path(file.name).read_text(errors="replace") for file in (out, err))
        )


def _main(stdin, variables, *streams):
    os.environ.clear()
    os.environ.update(variables)
    for number, name in enumerate(streams, 1):
        os.dup2(os.open(name, os.O_WRONLY), number)
    sys.stdin = io.StringIO(stdin.decode())
    isolated_run.main()
