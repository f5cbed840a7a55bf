"""Finds what the local tank or a remote already has. Nothing here imports torch or the compiler."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from runner.builder.keys import BuildKeys
from runner.builder.tuning_records import TuningDatabase
from runner.core import toolchain
from runner.core.options.table import Options
from runner.core.recipes import Rejection
from runner.core.targets import backends
from runner.core.targets.target import Target
from runner.errors import RunnerError
from runner.runtime.artifact import Artifact, Description
from tank.config import Config
from tank.documents import plain
from tank.errors import TankError, printable
from tank.manifest import Key, Manifest, Provenance
from tank.remotes import Remotes
from tank.results import ID_LENGTH, Result
from tank.store import Store

# These describe the parts of a model's key whose names are not clear by themselves.
_PARTS = {
    "graph": "the model's graph",
    "signature": "its inputs and outputs",
    "weights": "the weights",
    "example": "the example's values",
    "generators": "tankrun's code",
    "iree": "IREE's version",
    "torch": "torch's version",
    "triton": "Triton's version",
}


@dataclass(frozen=True)
class Lookup:
    """Searches the local tank and the remotes for one model."""

    name: str
    store: Store
    remotes: Remotes
    options: Options
    tuning: TuningDatabase

    @classmethod
    def open(cls, name: str, options: Options, *, is_local: bool = False) -> Lookup:
        """Opens the tank that the options name. With `is_local`, no remote is asked."""
        if options.backend != "cpu" and not options.target:
            backends.find_gpu(options.backend, options.device_index)
        versions = {package: toolchain.version(package) for package in ("tankrun", "iree-base-compiler", "torch")}
        provenance = Provenance(name, versions=versions | {"python": platform.python_version()})
        store = Store(options.local_tank_cache, provenance)
        remotes = Remotes(store, Config.of(options), replace(options, offline=True) if is_local else options)
        return cls(name, store, remotes, options, TuningDatabase(store, options))

    @contextlib.contextmanager
    def find_or_lock(self, keys: BuildKeys) -> Iterator[Artifact | None]:
        """Gives the model if a tank has it. If not, it gives None and holds the lock that lets one process build it."""
        if artifact := self.find([keys.model]):
            yield artifact
        elif self.options.use_cached_model:
            why = self.explain(keys.model)
            raise RunnerError(f"{self.name} is in no tank, and --use-cached-model forbids a build.\n{why}")
        else:
            with self.store.lock(keys.program.digest):
                yield self.local([keys.model])  # Another process may have built it while this one waited.

    def fetch_program(self, key: Key, target: Target) -> None:
        """Fetches the compiled program if only a remote has it, since it serves any weights."""
        if Config.of(self.options).remotes and not self.store.variants(key):
            self.remotes.fetch(key, lambda offers: [m for m in offers if m.variant.get("target") == plain(target)][:1])

    def find(self, keys: Sequence[Key]) -> Artifact | None:
        """Returns the best usable build of these models, from the local tank or else from a remote."""
        if not self.options.force_update_tank and (artifact := self.local(keys)):
            return artifact
        self.fetch(keys)
        return self.local(keys)

    def local(self, keys: Sequence[Key]) -> Artifact | None:
        manifests = self._usable(manifest for key in keys for manifest in self.store.variants(key))
        entry = next(filter(None, map(self.store.open, manifests)), None)
        return Artifact.of(entry) if entry else None

    def fetch(self, keys: Sequence[Key]) -> bool:
        return any(self.remotes.fetch(key, lambda offers: self._usable(offers)[:1]) for key in keys)

    def by_source(self, source: Key | None, *, may_fetch: bool) -> Artifact | None:
        """Follows the link from a source key to the model that was built from it."""
        if source and may_fetch:
            self.remotes.fetch(source, lambda offers: offers[:1] if offers and self.fetch(offers[0].links) else ())
        link = self.store.get(source) if source else None
        return self.local(link.manifest.links) if link else None

    def remember_source(self, source: Key, artifact: Artifact) -> None:
        with contextlib.suppress(TankError):  # A read-only cache still serves, only more slowly.
            self.store.put(source, {}, {}, links=[artifact.entry.manifest.key])

    def explain(self, key: Key) -> Explanation:
        """Says why the local tank has or lacks a usable build for this key."""
        if self.local([key]):
            return Explanation(True, key.digest[:ID_LENGTH])
        if variants := self.store.variants(key):
            findings = map(self._description_if_usable, variants)
            reasons = [found if isinstance(found, str) else "its files are damaged or missing" for found in findings]
            return Explanation(False, key.digest[:ID_LENGTH], objections=tuple(dict.fromkeys(reasons)))

        def distance(other: Manifest) -> tuple[bool, int, float]:
            is_other_model = other.provenance.model != self.name and other.key.parts.get("graph") != key.parts["graph"]
            return is_other_model, len(key.differences(other.key)), -other.provenance.created

        if not (nearest := min(self.store.manifests(key.kind), key=distance, default=None)):
            return Explanation(False, None)
        differences = [Difference(part, *values) for part, values in key.differences(nearest.key).items()]
        return Explanation(False, nearest.key.digest[:ID_LENGTH], nearest.provenance.model, tuple(differences))

    def _usable(self, manifests: Iterable[Manifest]) -> list[Manifest]:
        """Returns the builds that can be used here. Those for the best target come first, then tuned ones, then new."""
        usable = []
        for manifest in manifests:
            if isinstance(found := self._description_if_usable(manifest), Description):
                usable.append(((found.target.rank, bool(found.tuning), manifest.provenance.created), manifest))
        return [manifest for _, manifest in sorted(usable, key=lambda pair: pair[0], reverse=True)]

    def _description_if_usable(self, manifest: Manifest) -> Description | str:
        """Returns the build's description if it can be used, and else the reason why not."""
        try:
            description = Description.of(manifest.metadata)
        except msgspec.ValidationError as error:
            return f"its description cannot be read ({error})"
        return self._objection(description) or self._staleness(description) or description

    def _objection(self, description: Description) -> str | None:
        """Says why a build cannot be used. If the user chose its target, it need not be able to run here."""
        options = self.options
        if description.iree_version != toolchain.iree_version():
            return f"it is built with IREE {description.iree_version}"
        if not still_stand(description.rejected, options):
            return "it is built with a slower recipe, for want of time, memory or a package that is here now"
        is_chosen = bool(options.target) or any("target-triple" in flag for flag in options.additional_compile_args)
        return None if is_chosen else description.target.why_not_here(options.device_index)

    def _staleness(self, description: Description) -> str | None:
        """Says why a build's tuning is out of date. One from a remote may have records that the local tank lacks."""
        database, tuning = self.tuning, description.tuning
        if not tuning and database.is_empty:
            return None
        scope = database.scope(description.target, description.work)
        if tuning and (database.is_disabled or not scope or tuning.machine != scope.machine):
            return f"it is tuned for {printable(tuning.machine)}"
        wanted, applied = {*database.configs(scope, description.sites)}, {*(tuning.records if tuning else ())}
        is_exact = (tuning and tuning.is_from_files) or database.from_files(scope).keys() & {*description.sites}
        is_current = wanted == applied if is_exact else wanted <= applied
        return None if is_current else "it is built with other tuning records"


@dataclass(frozen=True)
class Difference:
    part: str
    wanted: Any
    stored: Any

    def __str__(self) -> str:
        flag = self.part.startswith(("options.", "bounds.")) and f"--{self.part.partition('.')[2]}"
        wanted, stored = (str(value)[:12] if len(str(value)) == 64 else value for value in (self.wanted, self.stored))
        return f"{flag or _PARTS.get(self.part, self.part)} ({self.part}): {wanted} now, and {stored} there"


@dataclass(frozen=True)
class Explanation(Result):
    hit: bool
    nearest: str | None
    """This is the id of the entry that would be used, or else of the one that comes nearest."""
    nearest_model: str | None = None
    differences: tuple[Difference, ...] = ()
    objections: tuple[str, ...] = ()
    """These are the reasons why no build with exactly this key can be used."""

    def __str__(self) -> str:
        if self.hit or not self.nearest:
            return f"It is in the tank, as {self.nearest}." if self.hit else "The tank has no models."
        if self.objections:
            return f"The entry {self.nearest} has its key, but {'; and '.join(self.objections)}."
        head = f"The nearest entry, {self.nearest} of {self.nearest_model}, differs in:"
        return "\n".join([head, *(f"  {difference}" for difference in self.differences)])


def still_stand(rejections: Iterable[Rejection], options: Options) -> bool:
    """Tells whether these recipes would fail again. One that lacked only time, memory or a package might not.

    A program never causes SIGKILL itself. Linux sends it when memory runs out.
    """
    return not any(
        (item.timeout_s is not None and item.timeout_s < options.compile_timeout)
        or "SIGKILL" in item.reason
        or (item.missing and toolchain.version(item.missing))
        for item in rejections
    )
