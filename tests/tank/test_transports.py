"""Tests what the HTTP and GCS clients do with credentials and with broken uploads."""

import base64
import socket
from itertools import repeat
from pathlib import Path

import pytest
from google.cloud import storage
from google.oauth2.credentials import Credentials

from tank import Tank
from tank.transports import gcs
from tests.tank.entries import content, put, stored
from tests.tank.servers import BUCKET, serving

GCS = f"gs://{BUCKET}"
CHUNK = 4 * 2**20


@pytest.fixture(autouse=True)
def pushed(server, cache):
    put("source", data_bin=b"data")
    Tank("source").keygen()
    Tank("source").push(server.folder)


@pytest.fixture
def netrc(monkeypatch):
    Path("netrc").write_text("default login anonymous password other\n")
    monkeypatch.setenv("NETRC", "netrc")


@pytest.fixture
def account(server, monkeypatch):
    """Makes options for an account whose tokens come from the test's server, or from another URL."""

    def options(token_url=server.url):
        def client(_):
            secrets = {"refresh_token": "r", "client_id": "i", "client_secret": "s"}
            return storage.Client("project", Credentials(None, token_uri=f"{token_url}/token", **secrets))

        monkeypatch.setattr(storage.Client, "from_service_account_json", client)
        return {"tank_credentials": "key.json", "trust_remote": True}

    return options


def pull(url):
    return Tank("local", trust_remote=True).pull(url).failures


def basic(login):
    return f"Basic {base64.b64encode(login).decode()}"


def test_netrc_never_replaces_a_token_and_a_redirect_keeps_it_only_on_the_same_server(server, netrc, monkeypatch):
    monkeypatch.setenv("TANKRUN_TANK_TOKEN", "token")
    with serving(server.folder) as other:
        server.fail("entries.json", server.url)
        server.fail("blobs/", other.url)
        assert pull(server.url) == ()
    assert (set(server.authorizations), other.authorizations) == ({"Bearer token"}, [None])


@pytest.mark.parametrize(("user", "login"), [("me:p%40ss@", b"me:p@ss"), ("", b"anonymous:other")])
def test_netrc_serves_only_where_nothing_else_is_given(user, login, server, netrc):
    assert pull(server.url.replace("//", f"//{user}")) == ()
    assert set(server.authorizations) == {basic(login)}


def test_netrc_never_replaces_googles_token(server, netrc, account):
    server.token = "issued"
    assert Tank("local", **account()).pull(GCS).failures == ()


def test_a_token_service_that_is_down_is_not_taken_for_a_refusal(server, account):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        (failure,) = Tank("local", **account(f"http://127.0.0.1:{closed.getsockname()[1]}")).pull(GCS).failures
    assert "could not be reached" in failure
    server.fail("POST token", repeat(400))
    (failure,) = Tank("local", **account()).pull(GCS).failures
    assert "credentials were refused" in failure


def test_a_push_survives_a_token_service_that_is_busy(server, account, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    server.fail("POST token", *[503] * 3)  # The client itself tries three times.
    assert Tank("source", **account()).push(GCS).failures == ()


def test_a_push_that_may_not_replace_an_index_names_the_permission(server, account):
    server.fail("POST entries", repeat(403))
    (failure,) = Tank("source", **account()).push(GCS).failures
    assert "needs storage.objects.get, list, create and delete" in failure


@pytest.mark.parametrize(
    ("faults", "starts"),
    [([503, "cut", 429], [0, 1, 1, 1, 1, 2]), (["half"], [0, 1, 0, 1, 2]), ([repeat(503)], [0, 1, 1, 1, 1, 1])],
)
def test_an_upload_goes_on_from_the_chunk_that_failed(faults, starts, server, monkeypatch):
    monkeypatch.setattr(gcs, "_UPLOAD_CHUNK_BYTES", CHUNK)
    put("big", "big", data_bin=content(1, 9_000_000))
    server.fail(f"PUT .*#{CHUNK}$", *faults)
    failures = Tank("big").push(GCS).failures
    assert [int(name.partition("#")[2]) // CHUNK for method, name, _ in server.requests if method == "PUT"] == starts
    assert pull(GCS) == ()
    if starts[-1] == 2:
        assert (failures, stored("local")["big"]) == ((), stored("big")["big"])
    else:
        assert "answered 503" in failures[0] and "big" not in stored("local")
