import ctypes
import os
import socket

import google.auth
import pytest

from tank import download, retries
from tests.tank.servers import BUCKET, serving


@pytest.fixture(autouse=True)
def no_credentials_and_short_waits(monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("looked for default credentials")

    def only_loopback(host, *rest, look_up=socket.getaddrinfo, **options):
        assert host in ("127.0.0.1", "localhost"), f"tried to reach {host}"
        return look_up(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setattr(google.auth, "default", refuse)
    monkeypatch.setattr(retries, "FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr(download, "STALL_S", 1.0)


@pytest.fixture
def forbid():
    """Returns a function that takes away all permissions of a path until the test ends.

    Root ignores permissions through two capabilities, so the test's thread and those that it starts go without them.
    """
    libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    effective, modes = sets[0], {}
    sets[0] &= ~0b110  # CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH
    assert libc.capset(header, sets) == 0

    def forbid(path):
        modes[os.path.abspath(path)] = os.stat(path).st_mode
        os.chmod(path, 0)

    yield forbid
    sets[0] = effective
    assert libc.capset(header, sets) == 0
    for path, mode in modes.items():
        if os.path.exists(path):
            os.chmod(path, mode)


@pytest.fixture
def server(tmp_path, monkeypatch):
    with serving(tmp_path / "remote") as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        yield server


@pytest.fixture(params=["http", "gs"])
def url(request, server):
    return server.url if request.param == "http" else f"gs://{BUCKET}"
