"""Uses any static web server as a remote. It is only read, and never asked for a listing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote, urlsplit

import requests
import urllib3
from requests.utils import get_auth_from_url

from tank.config import TOKEN_VARIABLE
from tank.errors import TankError
from tank.transport import CHUNK_BYTES, Sink, SlowError, TransientError, TransportError, error_for


def keep_authorization(request: requests.PreparedRequest) -> requests.PreparedRequest:
    """Serves as a session's `auth` and changes nothing. Without one, requests would authorise from ~/.netrc."""
    return request


class _Session(requests.Session):
    def rebuild_auth(self, prepared_request: requests.PreparedRequest, response: requests.Response) -> None:
        """Keeps requests from reading ~/.netrc after a redirect, which it does even if the session has an `auth`."""
        if not self.auth:
            super().rebuild_auth(prepared_request, response)  # type: ignore[no-untyped-call]
        elif self.should_strip_auth(response.request.url, prepared_request.url):  # type: ignore[no-untyped-call]
            prepared_request.headers.pop("Authorization", None)


class HttpTransport:
    def __init__(self, url: str, token: str | None) -> None:
        self._url, self._session = urlsplit(url), _Session()
        self._session.headers["Accept-Encoding"] = "identity"
        if token and not (token.isascii() and token.strip().isprintable()):
            raise TankError("The bearer token has characters that no token has.\nCopy it again.")
        if self._url.password is not None:
            self._session.auth = get_auth_from_url(url)
        elif token:
            self._session.headers["Authorization"] = f"Bearer {token.strip()}"
            self._session.auth = keep_authorization

    def read(self, address: str, sink: Sink, timeout_s: float) -> None:
        url = self._url._replace(path=f"{self._url.path.rstrip('/')}/{quote(address)}").geturl()
        headers = {"Range": f"bytes={sink.size}-"} if sink.size else {}
        with explained(), self._session.get(url, headers=headers, stream=True, timeout=timeout_s) as response:
            status = response.status_code
            is_continuation = response.headers.get("Content-Range", "").startswith(f"bytes {sink.size}-")
            if status == 416 or (status == 206 and not is_continuation):
                sink.restart()
                raise TransientError("it answered with another range than was asked for")
            if status not in (200, 206):
                raise error_for(status, response.headers.get("Retry-After"), f"set {TOKEN_VARIABLE} to a valid token")
            if status == 200:
                sink.restart()
            if (encoding := response.headers.get("Content-Encoding", "identity")) != "identity":
                raise TransportError(f"it encodes files as {encoding[:20]!r}, though it is asked not to")
            # Whatever has come is passed on at once, so that a connection that breaks loses none of it.
            while chunk := response.raw.read1(CHUNK_BYTES, decode_content=False):
                sink.write(chunk)

    def size_of(self, address: str) -> NoReturn:
        _refuse_push()

    def write(self, address: str, source: Path | bytes, *, replace: bool) -> NoReturn:
        _refuse_push()

    def list(self, folder: str) -> NoReturn:
        _refuse_push()

    def clear_leftovers(self) -> NoReturn:
        _refuse_push()


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Replaces the libraries' errors with our own, because theirs quote URLs and headers that may hold credentials."""
    try:
        yield
    except (requests.exceptions.SSLError, urllib3.exceptions.SSLError):
        raise TransportError("its TLS certificate or handshake is not valid") from None
    except (requests.Timeout, urllib3.exceptions.TimeoutError):
        raise SlowError("it did not answer in time") from None
    except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError, urllib3.exceptions.HTTPError):
        raise TransientError("the connection failed") from None
    except requests.RequestException as error:
        raise TransportError(f"the request failed with {type(error).__name__}") from None


def _refuse_push() -> NoReturn:
    raise TankError("An http(s) remote can only be read.\nPush to the folder that it serves, or to a gs:// bucket.")
