import google.auth
import pytest

from tank import download, retries
from tests.tank.servers import BUCKET, serving


@pytest.fixture(autouse=True)
def no_credentials_and_short_waits(monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("looked for default credentials")

    monkeypatch.setattr(google.auth, "default", refuse)
    monkeypatch.setattr(retries, "FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr(download, "STALL_S", 1.0)


@pytest.fixture
def server(tmp_path, monkeypatch):
    with serving(tmp_path / "remote") as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        yield server


@pytest.fixture(params=["http", "gs"])
def url(request, server):
    return server.url if request.param == "http" else f"gs://{BUCKET}"
