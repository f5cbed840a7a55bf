"""Defines the tank's public API, none of which needs a compiler."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tank import bundle, config, names, upkeep
from tank.config import Config
from tank.errors import TankError, UnreadableError, warn
from tank.files import is_absent
from tank.manifest import Entry, Manifest, digest_of_json
from tank.options import TankOptions, byte_count, duration, from_keywords
from tank.remote import Remote
from tank.remotes import Remotes
from tank.results import Audit, Details, KeyPair, Listing, Removal, Summary, Transfer
from tank.selection import is_called, is_id, select
from tank.store import Store
from tank.transport import TransportError

_log = logging.getLogger("tankrun")

Location = str | os.PathLike[str]


class Tank:
    """Manages a local tank and its remotes. The options are the command line's flags, with underscores."""

    def __init__(self, root: Location | None = None, remotes: Location | Sequence[Location] = (), **options: Any):
        self._options = from_keywords({"local_tank_cache": root, "tank_url": remotes or None} | options)

    @classmethod
    def _of(cls, options: TankOptions) -> Tank:
        tank = cls.__new__(cls)
        tank._options = options
        return tank

    @property
    def _store(self) -> Store:
        return Store(self._options.local_tank_cache)

    def ls(self, *selectors: str) -> Listing:
        """Lists the entries, most recently used first. A selector is a model's name or an entry's id."""
        store = self._store
        manifests = select(store, selectors, with_links=False)
        entries = sorted((upkeep.summary(store, item) for item in manifests), key=lambda item: item.last_used or "")
        size = sum(blob.size for blob in {blob for manifest in manifests for blob in manifest.files.values()})
        return Listing(str(store.root), tuple(reversed(entries)), size)

    def info(self, selector: str) -> Details:
        manifests = select(self._store, [selector], with_links=True)
        return Details(tuple(upkeep.summary(self._store, manifest) for manifest in manifests), tuple(manifests))

    def verify(self) -> Audit:
        """Hashes every file again, and sets damaged entries aside."""
        return upkeep.audit(self._store)

    def gc(self, *, max_size: int | str | None = None, max_age: str | None = None, dry_run: bool = False) -> Removal:
        """Evicts the least recently used entries, down to a size such as "20GB" or an age such as "30d"."""
        try:
            max_bytes = Config.of(self._options).max_bytes if max_size is None else byte_count(max_size)
            max_age_s = None if max_age is None else duration(max_age)
        except ValueError as error:
            raise TankError(f"The limit {error}.") from None
        return upkeep.collect(self._store, max_bytes=max_bytes, max_age_s=max_age_s, dry_run=dry_run)

    def rm(self, selector: str, *more: str, dry_run: bool = False) -> Removal:
        manifests = select(self._store, [selector, *more], with_links=False)
        return upkeep.remove(self._store, manifests, dry_run=dry_run)

    def push(self, url: Location | None = None, *selectors: str, force: bool = False) -> Transfer:
        """Sends the selected entries, or all, to `url` or else to the first remote."""
        from tank.push import push
        from tank.signing import Signer

        settings, store = self._config_for(url), self._store
        remote = Remote(settings.remotes[0], self._options.amdshark_prefix)
        if Path(remote.name).resolve() == store.root.resolve() or Store(remote.name).manifest_paths():
            raise TankError(f"{remote.name} is a local tank, and a remote has another layout.\nPush to another folder.")
        key = settings.signing_key or (None if is_absent(own := config.default_signing_key()) else own)
        manifests, signer = select(store, selectors, with_links=True), Signer.read(key) if key else None
        _log.info("Pushing to %s", remote.name)
        try:
            sent = push(store, remote, manifests, signer, force=force)
        except TransportError as error:
            return Transfer((), 0, 0, (f"The push to {remote.name} failed: {error}. It is safe to repeat.",))
        return replace(sent, failures=(*sent.failures, *_not_sent(store, manifests if selectors else None)))

    def pull(self, url: Location | None = None, *named: str) -> Transfer:
        """Fetches the named entries and all that they link to. With no names, it fetches every entry."""
        settings, store = self._config_for(url), self._store
        remotes = Remotes(store, settings, self._options, is_insistent=True)

        def newest(offers: Sequence[Manifest]) -> Sequence[Manifest]:
            return list({digest_of_json(offer.variant): offer for offer in reversed(offers)}.values())

        def choose(offers: Sequence[Manifest]) -> Sequence[Manifest]:
            try:
                local = names.stored(store, offers[0].key) if offers and offers[0].key.kind == "name" else None
            except UnreadableError as error:
                failures.append(str(error))
                return ()
            if local and local.digest != offers[0].digest and not (is_forced or names.is_outdated(local, offers[0])):
                kept.append(local.provenance.model)
                return ()
            links = [key for manifest in newest(offers) for key in manifest.links]
            arrived = [remotes.fetch(key, newest) or store.variants(key) for key in links]
            return newest(offers) if any(arrived) or not links else ()

        failures, kept, is_forced = list[str](), list[str](), self._options.force_update_tank
        for name in named:
            keys = [names.key_of(name, dynamic=d, random_weights=r) for d in (False, True) for r in (False, True)]
            fetched = [manifest for key in keys for manifest in remotes.fetch(key, choose)]
            if fetched or name.lower() in map(str.lower, kept):
                continue
            if not [
                manifest for address in _addresses_of(name, remotes) for manifest in remotes.fetch(address, choose)
            ]:
                failures.append(
                    f"No remote could give {name!r}. Push it, or for a catalogue's name: tankrun tank build {name}"
                )
        for address in [] if named else remotes.addresses():
            remotes.fetch(address, choose)
        entries = tuple({manifest.digest: Summary.of(manifest) for manifest in remotes.fetched}.values())
        for name in dict.fromkeys(kept):
            warn(f"{name} was built here after the remote's, and is kept. --force_update_tank replaces it.")
        upkeep.keep_within(store, settings.max_bytes, spared=remotes.fetched)
        size = sum(blob.size for blob in remotes.moved)
        return Transfer(entries, len(remotes.moved), size, (*remotes.problems, *failures))

    def import_(self, folder: Location | None = None) -> Transfer:
        """Imports a SHARK tank, or one model's folder in it. Each model is named after its folder."""
        from tank import legacy

        store, manifests, failures = self._store, list[Manifest](), []
        for entry in legacy.entries_in(Path(folder or legacy.DEFAULT_FOLDER).expanduser()):
            try:
                manifests += legacy.take_in(store, entry)
            except TankError as error:
                failures.append(str(error))
        linked = (variant for manifest in manifests for key in manifest.links for variant in store.variants(key))
        blobs = {blob for manifest in linked for blob in manifest.files.values()}
        size = sum(blob.size for blob in blobs)
        return Transfer(tuple(map(Summary.of, manifests)), len(blobs), size, tuple(failures))

    def keygen(self, path: Location | None = None) -> KeyPair:
        """Makes the key that pushes are signed with."""
        from tank.signing import Signer

        file = Path(path or self._options.signing_key or config.default_signing_key()).expanduser()
        return KeyPair(str(file), Signer.generate(file).public_key)

    def _config_for(self, url: Location | None) -> Config:
        if self._options.offline:
            raise TankError("Entries cannot be pushed or pulled with --offline.")
        options = self._options if url is None else replace(self._options, tank_url=(os.fspath(url),))
        settings = Config.of(options, only_given=url is not None)
        if not settings.remotes:
            raise TankError("No remote is configured.\nGive a gs:// or http(s):// URL, or a folder.")
        return settings


def download_model(
    name: str,
    dynamic: bool = False,
    tank_url: Location | Sequence[Location] | None = None,
    frontend: str | None = None,
    import_args: Mapping[str, Any] | None = None,
    *,
    random_weights: bool = False,
    **options: Any,
) -> tuple[str, str, tuple[Any, ...], tuple[Any, ...]]:
    """Returns the path of a named model's portable MLIR, its function's name, its inputs and its expected outputs.

    The weights are beside the MLIR. `frontend` and `import_args["batch_size"]` choose among entries imported from
    SHARK.
    """
    from tank.legacy import arrays_in

    settings = from_keywords({"tank_url": tank_url} | options)
    store, configured = Store(settings.local_tank_cache), Config.of(settings)
    remotes, batch = Remotes(store, configured, settings), int((import_args or {}).get("batch_size", 1))
    old_name = f"{name.replace('/', '_')}_{frontend or 'torch'}"
    spellings = [f"{old_name}_BS{batch}", *([name, old_name] if batch == 1 else [])]
    candidates = [(spelling, random_weights) for spelling in spellings] + [(name, True)] * (batch == 1)

    def bring(manifest: Manifest) -> Entry | None:
        return names.portable(store, remotes, manifest, force=settings.force_update_tank)

    keys = [names.key_of(spelling, dynamic=dynamic, random_weights=is_random) for spelling, is_random in candidates]
    for key in sorted(keys, key=lambda key: (key.parts["random_weights"] != random_weights, not store.variants(key))):
        manifest = names.resolve(store, remotes, key, settings, bring)
        if manifest and (entry := names.portable(store, remotes, manifest)):
            if key.parts["random_weights"] and not random_weights:
                warn(f"The only entry of {name} has random weights.")
            folder = _checkout(store, entry)
            upkeep.keep_within(store, configured.max_bytes if remotes.moved else None)
            inputs, goldens = (arrays_in(folder / file) for file in (names.INPUTS, names.GOLDENS))
            return str(folder / names.PROGRAM), str(entry.manifest.metadata.get("function")), inputs, goldens
    raise TankError(
        f"No tank has the {'dynamic ' * dynamic}model {name!r}.\n"
        f"Make it with: tankrun tank build {name}{' --dynamic' * dynamic}"
    )


def _addresses_of(selector: str, remotes: Remotes) -> list[str]:
    """Returns the remotes' builds that have this id or were made of a model of this name, and the links to them.

    A remote's index has no names, so this reads the manifest of every build there.
    """
    builds = [address for address in remotes.addresses() if address.startswith(("model/", "source/"))]
    if is_id(selector) and (found := [item for item in builds if item.partition("/")[2].startswith(selector.lower())]):
        return found
    return [item for item in builds if any(is_called(selector, offer) for offer in remotes.offers(item))]


def _not_sent(store: Store, selected: Sequence[Manifest] | None) -> list[str]:
    """Returns a failure for each manifest that a push of these entries (or of all, with None) could not read."""
    keys = {key.address: None for manifest in selected or () for key in (manifest.key, *manifest.links)}
    failures = []
    for survey in map(store.survey, [""] if selected is None else keys):
        failures += [f"{path} is damaged, and was not sent." for path in survey.damaged]
        failures += [f"{error.path} cannot be read ({error.cause}), and was not sent." for error in survey.unreadable]
    return failures


def _checkout(store: Store, entry: Entry) -> Path:
    """Copies an entry's files to a folder under their own names, so that the caller cannot damage the blobs."""
    folder = store.root / "checkouts" / entry.manifest.key.digest
    with contextlib.suppress(OSError):
        if all(store.hash(folder / name) == blob for name, blob in entry.manifest.files.items()):
            return folder
    with store.writing():
        bundle.copy_files(entry, folder)
    return folder
