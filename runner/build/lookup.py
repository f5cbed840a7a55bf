"""Finding what the tank already has. This path imports neither torch nor the compiler."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import msgspec

from runner.options import Options
from runner.recipes import Rejection
from runner.runtime.artifact import Artifact
from runner.targets.cpu import CpuTarget
from tank.errors import TankError
from tank.manifest import Key
from tank.store import Store


def find(store: Store, model: Key, options: Options) -> Artifact | None:
    """The best whole variant that this machine can run. Where the user chose the target, it need not run here."""
    is_chosen = bool(options.target) or any("target-triple" in flag for flag in options.additional_compile_args)
    variants = [(msgspec.convert(manifest.variant, CpuTarget), manifest) for manifest in store.variants(model)]
    for target, manifest in sorted(variants, key=lambda variant: -len(variant[0].features)):
        if (is_chosen or not target.why_not_here()) and (entry := store.open(manifest)):
            artifact = Artifact.of(entry)
            if still_stand(artifact.description.rejected, options):
                return artifact
    return None


def find_by_source(store: Store, source: Key, options: Options) -> Artifact | None:
    link = store.get(source)
    return find(store, msgspec.convert(link.manifest.metadata, Key), options) if link else None


def remember_source(store: Store, source: Key, artifact: Artifact) -> None:
    with contextlib.suppress(TankError):  # A read-only cache still serves, only more slowly.
        store.put(source, {}, artifact.entry.manifest.key)


def still_stand(rejections: Iterable[Rejection], options: Options) -> bool:
    """Whether these recipes would fail again. One that only ran out of time might not, given more."""
    return all(item.timeout_s is None or item.timeout_s >= options.compile_timeout for item in rejections)
