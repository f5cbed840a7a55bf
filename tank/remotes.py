"""Fetches entries from the remotes in order, and decides which of them to trust."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from tank.config import Config
from tank.download import download
from tank.errors import NewerFormatError, TankError, printable, warn
from tank.manifest import Blob, Key, Manifest, Origin
from tank.options import TankOptions
from tank.remote import Record, Remote
from tank.store import Store
from tank.transport import BadEntryError, TransportError

_log = logging.getLogger("tankrun")

# A remote that has failed is left alone for this long, so that a process with many builds waits for it once.
_COOLDOWN_S = 300
_failed_at: dict[str, float] = {}

Chooser = Callable[[Sequence[Manifest]], Sequence[Manifest]]
"""A chooser takes a key's manifests on one remote, newest first, and returns those to fetch."""


class Remotes:
    """Searches the remotes. A remote's fault is a warning and a miss, and only local faults are errors."""

    def __init__(self, store: Store, config: Config, options: TankOptions, *, is_insistent: bool = False) -> None:
        """With `is_insistent`, it also tries remotes that failed recently, and leaves the reporting to its caller.

        It then also checks each miss against the remote's index of keys, so that a lost entry is reported as lost.
        """
        self._store, self._config, self._options, self._is_insistent = store, config, options, is_insistent
        self._remotes = [] if options.offline else [Remote(item, options.amdshark_prefix) for item in config.remotes]
        self._is_prefix_checked = not options.amdshark_prefix
        self._broken: set[str] = set()
        self._indexes: dict[str, Collection[str]] = {}
        self.fetched: list[Manifest] = []
        self.moved: list[Blob] = []
        self.problems: list[str] = []

    @property
    def are_any(self) -> bool:
        return bool(self._remotes)

    def fetch(self, key: Key | str, choose: Chooser = lambda manifests: manifests[:1]) -> list[Manifest]:
        """Fetches the chosen entries of a key, or of its address, from the first remote that can supply any."""
        address = key if isinstance(key, str) else key.address
        for remote in self._usable():
            try:
                if chosen := choose(self._offers(remote, address)):
                    return [self._take(remote, manifest) for manifest in chosen]
            except (BadEntryError, NewerFormatError) as error:
                cause = printable(str(error).replace("\n", " ").removesuffix("."))
                entry_id = address[: address.index("/") + 13]
                self._report(f"The entry {entry_id} at {remote.name} cannot be used: {cause}.")
            except TransportError as error:
                self._give_up(remote, error)
        return []

    def offers(self, key: Key | str) -> list[Manifest]:
        """Returns the trusted manifests that the remotes have for a key, without fetching their files."""
        offered: list[Manifest] = []

        def note(offers: Sequence[Manifest]) -> Sequence[Manifest]:
            offered.extend(offers)
            return ()

        self.fetch(key, note)
        return offered

    def addresses(self) -> list[str]:
        """Returns the address of every key on any remote."""
        found: list[str] = []
        for remote in self._usable():
            try:
                if not remote.is_tank():
                    raise TransportError("it has no tank.json, so it seems that nothing has been pushed there")
                found += self._index_of(remote)
            except TransportError as error:
                self._give_up(remote, error)
        return list(dict.fromkeys(found))

    def _index_of(self, remote: Remote) -> Collection[str]:
        """Returns the addresses that the remote says it has. An index that is lost is reported, and lists none."""
        if remote.name not in self._indexes:
            self._indexes[remote.name] = {}
            try:
                self._indexes[remote.name] = dict.fromkeys(remote.addresses() if remote.is_tank() else ())
            except BadEntryError as error:
                self._report(f"The remote {remote.name} cannot list its entries: {printable(str(error))}.")
        return self._indexes[remote.name]

    def _usable(self) -> Iterator[Remote]:
        if not self._is_prefix_checked:
            self._is_prefix_checked = True
            self._check_prefix()
        for remote in self._remotes:
            is_cooling_down = (
                time.monotonic() - _failed_at.get(remote.name, -_COOLDOWN_S) < _COOLDOWN_S and not self._is_insistent
            )
            if remote.name not in self._broken and not is_cooling_down:
                yield remote

    def _check_prefix(self) -> None:
        """Raises if no remote has a tank under the prefix, since a typo would otherwise look like an empty remote."""
        lacking = []
        for remote in self._usable():
            try:
                if remote.is_tank():
                    return
                lacking.append(remote.name)
            except TransportError as error:
                self._give_up(remote, error)
        if lacking and len(lacking) == len(self._remotes):
            raise TankError(f"There is no tank at {' or '.join(lacking)}.\nCheck --amdshark_prefix.")

    def _offers(self, remote: Remote, address: str) -> list[Manifest]:
        """Returns a remote's trusted manifests for an address, each with its origin."""
        checked = [(record, self._why_untrusted(remote, record)) for record in remote.records(address)]
        if not checked and self._is_insistent and address in self._index_of(remote):
            raise BadEntryError(
                f"entries.json lists it, but entries/{address}.json is missing or private. Push it again"
            )
        trusted = [record for record, objection in checked if not objection]
        if checked and checked[0][1]:  # An older record may still be used, but the user should know why.
            self._report(
                f"Entries at {remote.name} are skipped, because {checked[0][1]}. They hold code that would run here.\n"
                "If you trust their source, give --trusted_key, or --tank_url with --trust_remote."
            )
        return [replace(record.manifest, origin=Origin(remote.name, record.signature)) for record in trusted]

    def _why_untrusted(self, remote: Remote, record: Record) -> str | None:
        if record.signature is None:
            return None if remote.settings.is_trusted else "they are not signed"
        from tank import signing

        if not signing.is_genuine(record.manifest, record.signature):
            return "their signature is not valid"
        is_trusted = remote.settings.is_trusted or record.signature.public_key in self._trusted_keys
        return None if is_trusted else f"they are signed by {record.signature.public_key[:72]}, which is not trusted"

    @functools.cached_property
    def _trusted_keys(self) -> set[str]:
        from tank import signing

        return set(map(signing.public_key, self._config.trusted_keys))

    def _take(self, remote: Remote, manifest: Manifest) -> Manifest:
        store, force = self._store, self._options.force_update_tank
        if manifest.files:
            _log.info("Fetching %s from %s", printable(manifest.provenance.model) or "an entry", remote.name)
        self.moved += download(store, remote.transport, manifest.files, force=force)
        with store.writing(), store.adding():
            self.moved += download(store, remote.transport, manifest.files)  # Some may have been evicted meanwhile.
            if all(own.digest != manifest.digest for own in store.variants(manifest.key)):
                store.record(manifest)
        self.fetched.append(manifest)
        return manifest

    def _give_up(self, remote: Remote, error: TransportError) -> None:
        self._broken.add(remote.name)
        if not self._is_insistent:
            _failed_at[remote.name] = time.monotonic()
        self._report(f"The remote {remote.name} cannot be used: {printable(str(error))}.")

    def _report(self, problem: str) -> None:
        if problem not in self.problems:
            self.problems.append(problem)
            if not self._is_insistent:
                warn(problem)
