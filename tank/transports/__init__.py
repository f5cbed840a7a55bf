"""Transports only move bytes. `tank.download` and `tank.remote` check that they are the right ones."""

from __future__ import annotations

from pathlib import Path

from tank import packages
from tank.config import RemoteSettings
from tank.transport import Transport


@packages.explained()
def transport_for(settings: RemoteSettings) -> Transport:
    if settings.url.startswith("gs://"):
        from tank.transports.gcs import GcsTransport

        return GcsTransport(settings.url, settings.credentials)
    if "://" in settings.url:
        from tank.transports.http import HttpTransport

        return HttpTransport(settings.url, settings.token)
    from tank.transports.folder import FolderTransport

    return FolderTransport(Path(settings.url))
