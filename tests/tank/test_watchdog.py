"""Tests against servers that send a trickle of bytes, and so never trigger a socket's time limit."""

import threading
from itertools import repeat
from unittest import mock

import pytest

from tank import Tank, remote, watchdog
from tank.transport import SlowError, TransportError
from tests.tank.entries import content, put, stored
from tests.tank.servers import BUCKET


@pytest.fixture(autouse=True)
def pushed(server, monkeypatch, cache):
    put("source", big_bin=content(1))
    Tank("source").keygen()
    Tank("source").push(server.folder)
    monkeypatch.setattr(remote, "DEADLINE_S", 1.0)
    monkeypatch.setattr(watchdog, "STALL_S", 1.0)


@pytest.mark.parametrize("fault", ["slow body", "slow headers"])
@pytest.mark.parametrize("file", ["blobs/", "entries/"])
def test_a_pull_gives_up_and_says_why(file, fault, url, server):
    server.fail(f"GET {file}", repeat(fault))
    (failure,) = Tank("local", trust_remote=True).pull(url).failures
    # The GCS client passes nothing on until it has 8 KiB.
    assert ("too slow, and sent only" if (fault, url) == ("slow body", server.url) else "in time") in failure
    assert stored("local") == {}


def test_a_download_that_outlasts_the_limit_goes_on_while_it_advances(url, server):
    server.fail("GET blobs/", repeat("steady"))
    assert Tank("local", trust_remote=True).pull(url).failures == ()
    assert stored("local") == stored("source")
    assert sum("blobs/" in name for _, name, _ in server.requests) == 1


@pytest.mark.parametrize(
    ("asked", "fault"), [("HEAD blobs/", "slow body"), ("POST entries/", "slow headers"), ("LIST", "slow body")]
)
def test_a_push_gives_up_and_says_why(asked, fault, server):
    server.fail(asked, repeat(fault))
    (failure,) = Tank("source").push(f"gs://{BUCKET}").failures
    assert "did not answer in time" in failure


def test_a_reader_that_was_given_up_on_cannot_write_to_the_file_any_more():
    woken, sinks, file = threading.Event(), [], mock.Mock()
    transport = mock.Mock(read=lambda address, sink, timeout_s: sinks.append(sink) or woken.wait())
    with pytest.raises(SlowError):
        watchdog.read(transport, "address", file, 0.5)
    woken.set()
    for late in (sinks[0].restart, lambda: sinks[0].write(b"late")):
        with pytest.raises(TransportError):
            late()
    assert not file.mock_calls
