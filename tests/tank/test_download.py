"""Injects faults into downloads through both real clients. A pull must end with the right bytes or with none."""

import os
import random
import shutil
import signal
import subprocess
import sys
from itertools import repeat
from unittest import mock

import pytest

from tank import Tank
from tests.tank.entries import content, put, stored

BIG = content(1)
EXPECTED = {"model": {"big.bin": BIG, "small.bin": b"small"}}


@pytest.fixture
def blob(server):
    """Returns the big file's name on the remote."""
    manifest = put("source", big_bin=BIG, small_bin=b"small")
    Tank("source").keygen()
    Tank("source").push(server.folder)
    return manifest.files["big.bin"].address


def pull(url):
    return Tank("local", trust_remote=True).pull(url)


def ranges(server, blob):
    return [asked for method, name, asked in server.requests if (method, name) == ("GET", blob)]


@pytest.mark.parametrize(
    "faults",
    [["flip"], ["endless"], ["stall"], [429, 503, 500], ["cut", "no range"], ["cut", "wrong range"], ["cut", "flip"]],
    ids=str,
)
def test_a_transient_fault_is_retried(faults, url, server, blob):
    server.fail(blob, *faults)
    assert pull(url).failures == ()
    assert stored("local") == EXPECTED
    assert len(ranges(server, blob)) >= len(faults)
    assert not os.listdir("local/partial")


def test_a_download_that_keeps_breaking_resumes_each_time(url, server, blob):
    server.fail(blob, *["cut"] * 7)
    assert pull(url).failures == ()
    starts = [int(asked[6:-1]) if asked else 0 for asked in ranges(server, blob)]
    assert len(starts) == 8
    assert starts == sorted(set(starts))
    assert stored("local") == EXPECTED


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("flip", "its manifest says"),
        ("endless", "longer than the 3000000 bytes"),
        ("gzip", "gzip|longer than"),
        (404, "lacks the content of big.bin"),
        (403, "answered 403"),
        (503, "answered 503"),
    ],
)
def test_a_permanent_fault_is_named_and_leaves_no_entry(fault, cause, url, server, blob):
    server.fail(blob, repeat(fault))
    (failure,) = pull(url).failures
    assert any(part in failure for part in cause.split("|"))
    assert stored("local") == {}
    assert not Tank("local").verify().damaged


def test_a_later_pull_resumes_and_moves_only_what_is_missing(server, blob):
    server.fail(blob, "cut", *[503] * 5)
    assert pull(server.url).failures
    server.requests.clear()
    assert (pull(server.url).blobs, ranges(server, blob)) == (1, ["bytes=1500000-"])
    assert pull(server.url).blobs == 0
    assert stored("local") == EXPECTED


def test_a_full_disk_is_found_before_any_byte_moves(server, blob):
    usage = mock.patch.object(shutil, "disk_usage", return_value=mock.Mock(free=1000))
    with usage, pytest.raises(Exception, match=r"needs 3,000,005 bytes, and 1,000 are free.\nFree some space"):
        pull(server.url)
    assert ranges(server, blob) == []


PULL = "import tank, sys; print(tank.Tank('local', trust_remote=True).pull(sys.argv[1]).blobs)"


def test_a_disk_that_fills_on_the_way_is_explained_and_given_back(server, blob):
    code = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6)); " + PULL
    result = subprocess.run([sys.executable, "-c", code, server.url], capture_output=True, text=True, check=False)
    assert "Free some space" in result.stderr
    assert (stored("local"), os.listdir("local/partial")) == ({}, [])


def test_eight_processes_fetch_each_blob_once(server, blob):
    children = [subprocess.Popen([sys.executable, "-c", PULL, server.url], stdout=subprocess.PIPE) for _ in range(8)]
    assert sum(int(child.communicate()[0]) for child in children) == 2
    assert (stored("local"), len(ranges(server, blob))) == (EXPECTED, 1)


def test_eight_processes_agree_where_locks_do_nothing(server, blob):
    code = "import fcntl; fcntl.flock = lambda *_: None; " + PULL
    children = [subprocess.Popen([sys.executable, "-c", code, server.url], stdout=subprocess.PIPE) for _ in range(8)]
    assert [child.communicate() and child.returncode for child in children] == [0] * 8
    assert stored("local") == EXPECTED


# This counts the events that touch a file or a socket, and dies at the chosen one. Each try is a fork, to save imports.
KILLED = """
import os, signal, sys, tank.api, tank.signing, tank.transports.http, filelock
from tests.tank.entries import content, put, stored
def work(moment):
    events = iter(range(1, 10**9))
    def hook(event, _):
        if event.startswith(("open", "os.", "fcntl.", "socket.")) and event != "os.kill" and next(events) == moment:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)
    assert not tank.Tank("local", trust_remote=True).pull(sys.argv[1]).failures
    put("local", "built", big_bin=content(2))
    print(next(events), flush=True)
for moment in map(int, sys.argv[2:]):
    if (pid := os.fork()) == 0:
        work(moment)
        os._exit(0)
    print("status", os.waitpid(pid, 0)[1], flush=True)
    whole = {"model": {"big.bin": content(1), "small.bin": b"small"}, "built": {"big.bin": content(2)}}
    assert stored("local").items() <= whole.items() and not tank.Tank("local").verify().damaged
    assert not tank.Tank("local", trust_remote=True).pull(sys.argv[1]).failures
    assert stored("local")["model"] == whole["model"]
    __import__("shutil").rmtree("local")
"""


@pytest.mark.thorough
def test_a_kill_at_fifty_moments_of_a_pull_or_a_store_loses_nothing(server, blob, pytestconfig):
    def run(*moments):
        command, variables = (
            [sys.executable, "-c", KILLED, server.url, *map(str, moments)],
            {"PYTHONPATH": str(pytestconfig.rootpath)},
        )
        return subprocess.check_output(command, env=os.environ | variables, text=True, timeout=600).splitlines()

    events = int(run(0, 0)[2])
    assert run(*random.Random(0).sample(range(1, events - 5), 50)).count(f"status {signal.SIGKILL.value}") == 50
