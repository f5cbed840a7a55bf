"""Google Cloud Storage.

The client's own retries are off. They last minutes, and a download that they resume can end with wrong bytes.
"""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.api_core import exceptions
from google.auth.exceptions import GoogleAuthError
from google.cloud import storage
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse

from tank.errors import TankError
from tank.transports import MissingError, Sink, TransientError, TransportError, error_for, http

_TIMEOUT_S = 60
_UPLOAD_CHUNK_BYTES = 16 * 2**20
_REMEDY = "give --tank_credentials default, or a service account's key"


class GcsTransport:
    def __init__(self, url: str, credentials: str | None) -> None:
        self._bucket_name, _, folder = url.removeprefix("gs://").partition("/")
        self._folder, self._credentials = folder and f"{folder}/", credentials

    def read(self, address: str, sink: Sink, timeout_s: float) -> None:
        """The client does not tell whether a range was honoured. If not, the hash fails and the download restarts."""
        options = {"raw_download": True, "checksum": None, "retry": None, "timeout": timeout_s}
        with _explained():
            self._blob(address).download_to_file(sink, start=sink.size or None, **options)

    def size_of(self, address: str) -> int | None:
        with contextlib.suppress(MissingError), _explained():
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
        with file, _explained(), contextlib.suppress(exceptions.PreconditionFailed):
            blob.upload_from_file(file, size=size, if_generation_match=precondition, retry=None, timeout=_TIMEOUT_S)

    def list(self, folder: str) -> Iterator[str]:
        with _explained():
            blobs = self._bucket.list_blobs(prefix=f"{self._folder}{folder}/", retry=None, timeout=_TIMEOUT_S)
            yield from (blob.name.removeprefix(self._folder) for blob in blobs)

    def _blob(self, address: str) -> Any:
        return self._bucket.blob(f"{self._folder}{address}")

    @functools.cached_property
    def _bucket(self) -> Any:
        """Any client but the anonymous one looks for credentials, and asks the cloud's metadata server."""
        try:
            if self._credentials is None:
                client = storage.Client.create_anonymous_client()
            elif self._credentials == "default":
                client = storage.Client(project=None)
            else:
                client = storage.Client.from_service_account_json(self._credentials)
        except (GoogleAuthError, OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise TankError(
                f"Cannot use the Google credentials {self._credentials!r}: {cause}.\nCheck --tank_credentials."
            ) from None
        try:
            return client.bucket(self._bucket_name)
        except ValueError:
            raise TankError(f"{self._bucket_name!r} is not a bucket's name.") from None


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        with http.explained():
            yield
    except (exceptions.GoogleAPICallError, InvalidResponse) as error:
        status = int(getattr(error, "code", None) or error.response.status_code)
        if status in (200, 206, 416):
            raise TransientError("it answered with another range than was asked for") from None
        raise error_for(status, getattr(error.response, "headers", {}).get("Retry-After"), _REMEDY) from None
    except (DataCorruption, ConnectionError):
        raise TransientError("the connection failed") from None
    except GoogleAuthError as error:
        raise TransportError(f"the credentials were refused ({type(error).__name__})") from None
