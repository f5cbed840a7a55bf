"""Resolves named entries. A name links to a portable program, and usually to a model that was built from it.

A portable program is target-independent MLIR with its weights, an example, and the expected outputs for that example.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tank.manifest import Entry, Key, Manifest
from tank.options import TankOptions
from tank.store import Store

if TYPE_CHECKING:
    from tank.remotes import Remotes

PROGRAM, WEIGHTS, INPUTS, GOLDENS = "program.mlir", "weights.safetensors", "inputs.npz", "goldens.npz"

PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,127}")


def key_of(name: str, *, dynamic: bool = False, random_weights: bool = False) -> Key:
    return Key("name", {"name": name.lower(), "dynamic": dynamic, "random_weights": random_weights})


def linked(name: Manifest, kind: str) -> Key | None:
    return next((key for key in name.links if key.kind == kind), None)


def stored(store: Store, key: Key) -> Manifest | None:
    """Returns the name's local manifest.

    One that cannot be read is an error. It may be a build that was never pushed, which a remote's must not replace.
    """
    survey = store.survey(key.address)
    if survey.unreadable:
        raise survey.unreadable[0]
    return next(iter(survey.manifests), None)


def resolve(
    store: Store, remotes: Remotes | None, key: Key, options: TankOptions, bring: Callable[[Manifest], object]
) -> Manifest | None:
    """Returns the name's manifest, after refreshing it from the remotes if the options ask for that.

    `bring` fetches what the caller needs of a remote's manifest, and returns whether it could. The local name changes
    only after it has.
    """
    local = stored(store, key)

    def choose(offers: Sequence[Manifest]) -> Sequence[Manifest]:
        if offers and local and not options.force_update_tank and not is_outdated(local, offers[0]):
            raise _UpToDateError
        return offers[:1] if offers and bring(offers[0]) else ()

    if remotes and (not local or options.update_tank):
        with contextlib.suppress(_UpToDateError):
            remotes.fetch(key, choose)
    entry = store.get(key)
    return entry.manifest if entry else None


def portable(store: Store, remotes: Remotes | None, name: Manifest, *, force: bool = False) -> Entry | None:
    if not (key := linked(name, "portable")):
        return None
    if remotes and (force or not store.get(key)):
        remotes.fetch(key)
    return store.get(key)


class _UpToDateError(Exception):
    """Ends the search, since a later remote must not overrule an earlier one."""


def is_outdated(local: Manifest, offer: Manifest) -> bool:
    """Returns whether the remote's manifest should replace the local one. A newer local build may be unpushed."""
    is_built_here = local.origin is None or local.origin.is_derived
    is_newer_here = is_built_here and local.provenance.created > offer.provenance.created
    return local.digest != offer.digest and not is_newer_here
