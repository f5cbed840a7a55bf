import os
import select
import signal
import subprocess
import sys

import pytest

from runner.core import process

# The child and a grandchild of its own both hold a pipe open, so its reader sees the end only when both are gone.
FAMILY = "import os, time; pipe = os.open('pipe', os.O_WRONLY); os.fork() or os.write(pipe, b'!'); time.sleep(120)"

# It forks while the child runs, as a DataLoader does. That fork lives until its standard input ends.
PARENT = """
import os, sys, threading
from runner.core import process
threading.Thread(target=process.run, args=([sys.executable, "-c", sys.argv[1]], b"", 600)).start()
sys.stdin.readline()
if os.fork() == 0:
    print("forked", flush=True)
sys.stdin.read()
os._exit(0)
"""


@pytest.fixture
def read_pipe():
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    yield lambda: os.read(reader, 1) if select.select([reader], [], [], 60)[0] else "still open"
    os.close(reader)


def test_a_time_out_ends_the_childs_children_too(read_pipe):
    with pytest.raises(subprocess.TimeoutExpired):
        process.run([sys.executable, "-c", FAMILY], b"", timeout_s=3)
    assert (read_pipe(), read_pipe()) == (b"!", b"")


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_child_that_a_thread_started_and_its_own_children_end_with_the_parent(ending, read_pipe):
    command = [sys.executable, "-c", PARENT, FAMILY]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as parent:
        assert read_pipe() == b"!"
        parent.stdin.write(b"\n")
        assert parent.stdout.readline() == b"forked\n"
        parent.send_signal(ending)
        assert read_pipe() == b""


def test_no_process_or_descriptor_is_left_after_a_run_or_a_failure_to_start():
    def held():
        with open(f"/proc/self/task/{os.getpid()}/children") as children:
            return children.read(), len(os.listdir("/proc/self/fd"))

    before = held()
    assert process.run(["sh", "-c", "cat; exit 3"], b"text", 60) == process.ProcessResult(3, "text", "")
    with pytest.raises(FileNotFoundError):
        process.run(["no such program"], b"", 60)
    assert held() == before
