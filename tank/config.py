"""Reads the remotes, the trusted keys and the size limit from the options, the environment and a TOML file."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

import msgspec

from tank import documents
from tank.errors import TankError
from tank.files import is_absent
from tank.options import TankOptions, byte_count

URL_VARIABLE, TOKEN_VARIABLE = "TANKRUN_TANK_URL", "TANKRUN_TANK_TOKEN"


@dataclass(frozen=True)
class RemoteSettings:
    url: str = field(repr=False)
    is_trusted: bool = False
    token: str | None = field(default=None, repr=False)
    credentials: str | None = None
    """For GCS, this is `default` or the path of a service account's key. None means anonymous access."""

    @property
    def shown(self) -> str:
        """Returns the URL without any password or signed query, for messages and manifests."""
        return re.sub(r"(?<=://)[^/]*@|[?#].*", "", self.url) if "://" in self.url else self.url


@dataclass(frozen=True)
class Config:
    remotes: tuple[RemoteSettings, ...]
    trusted_keys: tuple[str, ...]
    """Each item is a public key, or the path of a file that holds one."""
    signing_key: Path | None
    max_bytes: int | None
    catalogues: tuple[Path, ...]

    @classmethod
    def of(cls, options: TankOptions, *, only_given: bool = False) -> Config:
        """Reads the configuration. With `only_given`, remotes that only the file names are left out."""
        path = Path(options.tank_config).expanduser() if options.tank_config else folder() / "tank.toml"
        is_wanted = options.tank_config or not is_absent(path)
        file = documents.read_toml(path, _ConfigFile, "configuration") if is_wanted else _ConfigFile()
        listed = {remote.url: remote for remote in (item.settings(path.parent) for item in file.remote)}
        given = {}
        for url in map(_normalized, options.tank_url or filter(None, os.environ.get(URL_VARIABLE, "").split(","))):
            known = listed.get(url, RemoteSettings(url))
            given[url] = replace(
                known,
                is_trusted=known.is_trusted or (options.trust_remote and bool(options.tank_url)),
                token=known.token or os.environ.get(TOKEN_VARIABLE),
            )
        remotes = [*given.values(), *(item for url, item in listed.items() if url not in given and not only_given)]
        try:
            max_bytes = None if file.max_size is None else byte_count(file.max_size)
        except ValueError as error:
            raise TankError(f"max_size in {path} {error}.") from None
        keys = (key if ":" in key else str(_beside(path.parent, key)) for key in file.trusted_keys)
        own_key = _beside(path.parent, file.signing_key) if file.signing_key else None
        return cls(
            remotes=tuple(replace(item, credentials=options.tank_credentials or item.credentials) for item in remotes),
            trusted_keys=(*options.trusted_key, *keys),
            signing_key=Path(options.signing_key).expanduser() if options.signing_key else own_key,
            max_bytes=max_bytes if options.max_tank_size is None else options.max_tank_size,
            catalogues=(
                *(_beside(path.parent, name) for name in file.catalogues),
                *(Path(name).expanduser() for name in options.catalogue),
            ),
        )


def folder() -> Path:
    """Returns the user's configuration folder. It is never the working folder, because its files grant trust."""
    import platformdirs

    return platformdirs.user_config_path("tankrun", appauthor=False)


def default_signing_key() -> Path:
    return folder() / "signing.key"


class _RemoteTable(msgspec.Struct, forbid_unknown_fields=True):
    url: str
    trusted: bool = False
    token_variable: str | None = None
    credentials: str | None = None

    def settings(self, base: Path) -> RemoteSettings:
        is_file = self.credentials not in (None, "default")
        credentials = str(_beside(base, self.credentials or "")) if is_file else self.credentials
        token = os.environ.get(self.token_variable) if self.token_variable else None
        return RemoteSettings(_normalized(self.url, base), self.trusted, token, credentials)


class _ConfigFile(msgspec.Struct, forbid_unknown_fields=True):
    remote: tuple[_RemoteTable, ...] = ()
    trusted_keys: tuple[str, ...] = ()
    signing_key: str | None = None
    max_size: str | int | None = None
    catalogues: tuple[str, ...] = ()


def _beside(base: Path, name: str) -> Path:
    return base / os.path.expanduser(name)


def _normalized(url: str, base: Path = Path()) -> str:
    """Returns the canonical spelling of a remote, so that trust in a URL does not depend on a trailing slash."""
    scheme, is_url, rest = url.strip().partition("://")
    if not url.strip() or "\0" in url:
        raise TankError(f"{url!r} is not a remote.\nGive a gs:// or http(s):// URL, or a folder.")
    if not is_url or scheme.lower() == "file":
        return os.path.abspath(_beside(base, unquote(rest) if is_url else url.strip()))
    try:
        is_valid = scheme.lower() in ("gs", "http", "https") and urlsplit(url.strip()).hostname
    except ValueError:
        is_valid = False
    if not is_valid:
        raise TankError(f"{RemoteSettings(url).shown} is not a remote.\nGive a gs:// or http(s):// URL, or a folder.")
    return f"{scheme.lower()}://{rest.rstrip('/')}"
