"""Opens a model that is already built, and whose original is not at hand."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.builder import entries, upgrade
from runner.core.options.table import Options
from runner.frontend import resolve
from runner.frontend.arguments import Arguments
from runner.runtime.artifact import Artifact
from runner.runtime.loaded import LoadedModel
from tank import bundle
from tank.errors import TankError, UnknownEntryError
from tank.manifest import Key
from tank.store import Store


@dataclass(frozen=True)
class Prebuilt:
    """Stands for a bundle, or for an entry of the local tank."""

    name: str
    builds: Sequence[Key] = ()
    """The tank has these builds under the name. Without any, the name is a bundle's path."""

    @classmethod
    def find(cls, model: Any, arguments: Arguments, options: Options) -> Prebuilt | None:
        """Returns what a MODEL argument stands for, or None if that is a model to compile."""
        if resolve.is_bundle(model):
            return cls(os.fspath(model))
        return cls(model, builds) if (builds := entries.builds_meant_by(model, arguments, options)) else None

    @classmethod
    def named(cls, name: str | os.PathLike[str], options: Options) -> Prebuilt:
        """Takes a name that cannot mean a model to compile. A bundle wins over an entry."""
        path = os.path.expanduser(name)
        if not isinstance(name, str) or resolve.is_bundle(path):
            return cls(path)
        try:
            return cls(name, entries.builds_named(name, Store(options.local_tank_cache)))
        except UnknownEntryError as error:
            if os.path.lexists(path) or os.path.isabs(path):
                return cls(path)
            raise TankError(f"{name} is not a bundle: it is not a folder.\n{error}") from None

    @property
    def kind(self) -> str:
        return "an entry of the tank" if self.builds else "a bundle"

    @contextlib.contextmanager
    def opened(self, options: Options) -> Iterator[Artifact]:
        """Gives the artifact, whose hashes have been checked. Its files are not replaced until the block ends."""
        if self.builds:
            yield upgrade.for_installed_iree(entries.open_one(self.name, self.builds, options), options)
        else:
            with bundle.reading(Path(self.name).expanduser()) as entry:
                yield upgrade.for_installed_iree(Artifact.of(entry), options)

    def load(self, options: Options) -> LoadedModel:
        with self.opened(options) as artifact:
            return LoadedModel(artifact, options, is_in_tank=bool(self.builds))
