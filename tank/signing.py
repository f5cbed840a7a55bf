"""Signs and checks manifests with Ed25519. A compiled model is native code, and a hash catches only accidents."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from tank import packages
from tank.errors import TankError, writing_to
from tank.manifest import Manifest, ManifestSignature

with packages.explained():
    from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

_PREFIX = "ed25519:"
_PUBLIC_KEY = re.compile(rf"{_PREFIX}[0-9a-f]{{64}}")


@dataclass(frozen=True)
class Signer:
    key: Ed25519PrivateKey

    @classmethod
    def read(cls, path: Path) -> Signer:
        try:
            key = serialization.load_pem_private_key(path.read_bytes(), password=None)
        except OSError as error:
            raise TankError(f"Cannot read the signing key {path}: {error.strerror}.") from error
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise TankError(f"{path} is not an Ed25519 private key.\nMake one with: tankrun tank keygen")
        return cls(key)

    @classmethod
    def generate(cls, path: Path) -> Signer:
        """Writes the private key for its owner alone, and the public one beside it. No key is ever replaced."""
        signer, public = cls(Ed25519PrivateKey.generate()), path.with_name(f"{path.name}.pub")
        if existing := next((file for file in (path, public) if os.path.lexists(file)), None):
            raise TankError(f"{existing} exists already.\nName another file, or remove it if it is no longer needed.")
        encoding = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        with writing_to(path, "name another file"):
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(signer.key.private_bytes(*encoding))
            public.write_text(f"{signer.public_key}\n")
        return signer

    @property
    def public_key(self) -> str:
        return _PREFIX + self.key.public_key().public_bytes_raw().hex()

    def sign(self, manifest: Manifest) -> ManifestSignature:
        return ManifestSignature(self.public_key, self.key.sign(_message(manifest)).hex())


def public_key(given: str) -> str:
    """Returns a public key, given either the key itself or the path of a file that holds it."""
    text = given
    try:
        with contextlib.suppress(ValueError), Path(given).expanduser().open("rb") as file:
            text = file.read(1000).decode("utf-8-sig")
    except OSError as error:
        if os.path.lexists(os.path.expanduser(given)) or (isinstance(error, PermissionError) and "/" in given):
            raise TankError(f"Cannot read the public key {given}: {error.strerror}.") from error
    if not _PUBLIC_KEY.fullmatch(text.strip().lower()):
        shown = "A private key" if "PRIVATE" in text else repr(given[:80])
        raise TankError(f"{shown} is not a public key.\nGive the ed25519:... that keygen printed, or its .pub file.")
    return text.strip().lower()


def is_genuine(manifest: Manifest, signature: ManifestSignature) -> bool:
    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(signature.public_key.removeprefix(_PREFIX)))
        key.verify(bytes.fromhex(signature.value), _message(manifest))
    except (InvalidSignature, ValueError):
        return False
    return True


def _message(manifest: Manifest) -> bytes:
    """Returns the bytes to sign. They cover the manifest's key, and so a named entry's name too."""
    return f"tankrun manifest {manifest.digest}".encode()
