"""Finds the manifests of the entries that a user names."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence

from tank.errors import TankError, UnknownEntryError
from tank.manifest import Manifest
from tank.store import Store


def select(store: Store, selectors: Sequence[str], *, with_links: bool) -> list[Manifest]:
    """Returns the entries that match, or all with no selectors. Each is a model's name or 6 or more digits of an id."""
    manifests = store.manifests()
    chosen = [manifest for selector in selectors for manifest in _matching(store, manifests, selector)]
    if with_links:
        chosen += [variant for manifest in chosen for key in manifest.links for variant in store.variants(key)]
    return list({store.path_of(manifest): manifest for manifest in chosen}.values()) if selectors else manifests


def is_id(selector: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{6,64}", selector.lower()))


def is_called(name: str, manifest: Manifest) -> bool:
    return manifest.provenance.model.lower() == name.lower()


def _matching(store: Store, manifests: Sequence[Manifest], selector: str) -> list[Manifest]:
    if named := [manifest for manifest in manifests if is_called(selector, manifest)]:
        return named
    found = [manifest for manifest in manifests if is_id(selector) and manifest.key.digest.startswith(selector.lower())]
    if len({manifest.key.digest for manifest in found}) > 1:
        raise TankError(f"Several entries' ids start with {selector}.\nGive more digits.")
    if not found:
        if unreadable := store.survey().unreadable:  # It may be the entry that was meant.
            raise unreadable[0]
        nearest = difflib.get_close_matches(selector, {manifest.provenance.model for manifest in manifests}, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise UnknownEntryError(f"The tank has no entry {selector!r}.{hint}\nSee: tankrun tank ls")
    return found
