"""Finds a build in the local tank by the name or id that `tankrun tank ls` shows, for a model that is not here."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence

from runner.builder import keys
from runner.builder.catalogue.resolve import listings
from runner.builder.lookup import Lookup
from runner.core.options.table import Options
from runner.errors import UsageError
from runner.frontend import resolve
from runner.frontend.arguments import Arguments
from runner.frontend.hub import HUB_ID, downloaded_commit
from runner.runtime.artifact import Artifact, Description
from tank import selection
from tank.errors import NewerFormatError, TankError, printable
from tank.manifest import Key, Manifest
from tank.results import ID_LENGTH
from tank.store import Store


def builds_meant_by(model: object, arguments: Arguments, options: Options) -> list[Key]:
    """Returns the stored builds that MODEL stands for. There are none if the model can be had from its source.

    A file, a catalogue's name and a downloaded hub model all come first, because they may have changed since.
    """
    if not isinstance(model, str) or os.path.exists(os.path.expanduser(model)) or options.model or options.module:
        return []
    if model.lower() in listings(options) or downloaded_commit(model):
        return []
    store, manifests = Store(options.local_tank_cache), list[Manifest]()
    with contextlib.suppress(NewerFormatError):  # An entry that cannot be read must not stand in another model's way.
        manifests = store.survey().manifests
    is_known = any(manifest.key.digest.startswith(model.lower()) for manifest in manifests)
    if selection.is_id(model) and (is_known or len(model) == ID_LENGTH):
        return builds_named(model, store)
    named = [manifest for manifest in manifests if selection.is_called(model, manifest)]
    if any(manifest.key.kind == "name" for manifest in named):
        return []
    pulled = [manifest for manifest in named if manifest.origin]
    if resolve.is_file_name(model) or not HUB_ID.fullmatch(model):
        return _builds(pulled)  # If it was built here, the file is more likely mislaid than meant to be absent.
    if "/" in model or any(manifest.key.kind == "source" for manifest in named):
        is_plain = arguments.is_empty and arguments.dynamic_shapes is None
        return _builds([item for item in pulled if is_plain and _is_as_asked(item.key, options, store)])
    return _builds(named)


def builds_named(selector: str, store: Store) -> list[Key]:
    """Returns the builds that have this name or id, or that such an entry links to."""
    if not (builds := _builds(selection.select(store, [selector], with_links=False))):
        raise UsageError(f"The entry {selector} holds no compiled model.\nChoose a model from: tankrun tank ls")
    return builds


def open_one(name: str, builds: Sequence[Key], options: Options) -> Artifact:
    """Opens the only one of the builds, for a target that runs here if it has one. It never guesses among several."""
    lookup = Lookup.open(name, options, is_local=True)
    if len(builds) > 1:
        lines = (f"  {key.digest[:ID_LENGTH]}  {_summary(lookup.store, key)}" for key in builds)
        raise UsageError("\n".join([f"The tank has {len(builds)} builds of {name}. Name one by its id:", *lines]))
    if artifact := lookup.local(builds):
        return artifact
    if not (artifacts := [*map(Artifact.of, filter(None, map(lookup.store.open, lookup.store.variants(builds[0]))))]):
        raise TankError(f"The files of {name} are damaged or missing.\nPull or compile it again.")
    return min(artifacts, key=lambda item: bool(item.description.target.why_not_here(options.device_index)))


def _builds(manifests: Sequence[Manifest]) -> list[Key]:
    found = (key for manifest in manifests for key in (manifest.key, *manifest.links) if key.kind == "model")
    return list({key.digest: key for key in found}.values())


def _is_as_asked(key: Key, options: Options, store: Store) -> bool:
    """Tells whether the key is the source key of a hub model that was built with the flags that are given now.

    A hub id also names builds with random weights or at a lower precision, which nobody must get without asking.
    """
    if key.kind != "source":
        return False
    identity = {"class": options.class_name, "random_weights": options.random_weights}
    with contextlib.suppress(OSError):
        wanted = keys.source_key(identity, options, store).parts
        is_same_model = identity.items() <= key.parts["model"].items()
        has_same_flags = keys.keyed_options(Options()) | key.parts["options"] == wanted["options"]
        return (
            is_same_model and has_same_flags and all(key.parts[part] == wanted[part] for part in ("inputs", "bounds"))
        )
    return False


def _summary(store: Store, key: Key) -> str:
    """Describes a build by what may tell it from another of the same name."""
    for manifest in store.variants(key):
        description = Description.of(manifest.metadata)
        inputs = ", ".join(map(str, description.signature.inputs))
        built = time.strftime("%Y-%m-%d %H:%M", time.localtime(manifest.provenance.created))
        return printable(f"built {built} in {description.dtype} for {description.target.name}, taking {inputs}")
    return "not in this tank"
