"""Uses a Google Cloud Storage bucket as a remote.

The client's own retries are off. They last minutes, and a download that they resume can end with wrong bytes. We retry
each request of an upload ourselves, so a failure costs one chunk and not the whole file.
"""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from google.api_core import exceptions
from google.auth import exceptions as auth_exceptions
from google.cloud import storage
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse

from tank import retries, watchdog
from tank.errors import TankError
from tank.transport import MissingError, Sink, TransientError, TransportError, error_for
from tank.transports import http

_TIMEOUT_S = 60
_UPLOAD_CHUNK_BYTES = 16 * 2**20
_LEAST_UPLOAD_BYTES_PER_S = 32 * 2**10


class GcsTransport:
    def __init__(self, url: str, credentials: str | None) -> None:
        self._bucket_name, _, folder = url.removeprefix("gs://").partition("/")
        self._folder, self._credentials = folder and f"{folder}/", credentials

    def read(self, address: str, sink: Sink, timeout_s: float) -> None:
        """Downloads a file. The client hides whether a range was honoured, but if not, the hash check restarts it."""
        options = {"raw_download": True, "checksum": None, "retry": None, "timeout": timeout_s}
        with self._explained():
            self._blob(address).download_to_file(sink, start=sink.size or None, **options)

    def size_of(self, address: str) -> int | None:
        with contextlib.suppress(MissingError), self._explained():
            (blob := self._blob(address)).reload(retry=None, timeout=_TIMEOUT_S)
            return int(blob.size)
        return None

    def write(self, address: str, source: Path | bytes, *, replace: bool) -> None:
        blob, size = self._blob(address), len(source) if isinstance(source, bytes) else source.stat().st_size
        blob.chunk_size = _UPLOAD_CHUNK_BYTES
        if address.endswith(".json"):
            blob.cache_control = "no-store"  # A public object is otherwise cached for an hour.
        precondition = None if replace else 0
        file = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
        seconds = watchdog.STALL_S + min(size, _UPLOAD_CHUNK_BYTES) / _LEAST_UPLOAD_BYTES_PER_S
        options = {"size": size, "if_generation_match": precondition, "timeout": 2 * seconds}
        with file, self._explained(is_write=True), contextlib.suppress(_AlreadyThereError):
            try:
                blob.upload_from_file(file, retry=lambda send: lambda: self._persist(send, seconds), **options)
            except ValueError:  # The client cannot go on when the server has kept only a part of a chunk.
                raise TransientError("it lost a part of an upload") from None

    def list(self, folder: str) -> Iterator[str]:
        with self._explained(is_write=True):
            blobs = self._bucket.list_blobs(prefix=f"{self._folder}{folder}/", retry=None, timeout=_TIMEOUT_S)
            yield from (blob.name.removeprefix(self._folder) for blob in blobs)

    def clear_leftovers(self) -> None:
        """Does nothing, because an unfinished upload leaves no object."""

    def _persist(self, send: Callable[[], object], seconds: float) -> object:
        """Sends one request of an upload, and retries it after a transient fault."""

        def attempt() -> object:
            with self._explained(is_write=True):
                return watchdog.within(seconds, send)

        try:
            return retries.persist(attempt)
        except TransientError as error:  # Starting the whole upload again would not help either.
            raise TransportError(str(error)) from None

    @contextlib.contextmanager
    def _explained(self, *, is_write: bool = False) -> Iterator[None]:
        """Turns the client's errors into a transport's. `is_write` is for the requests that only a push makes."""
        try:
            with http.explained():
                yield
        except (exceptions.GoogleAPICallError, InvalidResponse) as error:
            status = int(getattr(error, "code", None) or error.response.status_code)
            if status == 412:
                raise _AlreadyThereError("it has the file already") from None
            if status in (200, 206, 416):
                raise TransientError("it answered with another range than was asked for") from None
            needs = "storage.objects.get, list, create and delete" if is_write else "storage.objects.get"
            remedy = f"give --tank_credentials default, or a service account's key, that has {needs}"
            if self._credentials:
                remedy = f"the account of --tank_credentials needs {needs}"
            raise error_for(status, getattr(error.response, "headers", {}).get("Retry-After"), remedy) from None
        except (DataCorruption, ConnectionError):
            raise TransientError("the connection failed") from None
        except auth_exceptions.GoogleAuthError as error:
            raise _token_error(error) from None

    def _blob(self, address: str) -> Any:
        return self._bucket.blob(f"{self._folder}{address}")

    @functools.cached_property
    def _bucket(self) -> Any:
        """Returns the bucket, anonymously by default, because other clients query the cloud's metadata server."""
        try:
            if self._credentials is None:
                client = storage.Client.create_anonymous_client()
            elif self._credentials == "default":
                client = storage.Client(project=None)
            else:
                client = storage.Client.from_service_account_json(self._credentials)
        except (auth_exceptions.GoogleAuthError, OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise TankError(
                f"Cannot use the Google credentials {self._credentials!r}: {cause}.\nCheck --tank_credentials."
            ) from None
        client._http.auth = http.keep_authorization  # This is the client's requests session.
        try:
            return client.bucket(self._bucket_name)
        except ValueError:
            raise TankError(f"{self._bucket_name!r} is not a bucket's name.") from None


class _AlreadyThereError(TransportError):
    """An upload that was not to replace anything found an object of its name."""


def _token_error(error: auth_exceptions.GoogleAuthError) -> TransportError:
    """Tells a refusal from a fault of the network, which Compute Engine's credentials wrap in a RefreshError."""
    if any(isinstance(cause, auth_exceptions.TransportError) for cause in (error, error.__cause__)):
        return TransientError("the service that issues access tokens could not be reached")
    if error.retryable:
        return TransientError("the service that issues access tokens is unavailable")
    return TransportError(f"the credentials were refused ({type(error).__name__})")
