"""Makes a tank's named entry a source that a model can be captured from."""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.builder.lookup import Lookup
from runner.core.options.table import Options
from runner.frontend.arguments import Arguments
from runner.frontend.mlir_program import MlirProgram
from runner.frontend.portable import PortableSource
from tank import names
from tank.errors import TankError
from tank.manifest import Entry, Manifest
from tank.store import Store

if TYPE_CHECKING:
    from runner.frontend.program import Program


class NamedSource:
    """Captures the portable program that a name links to."""

    is_live = False

    def __init__(self, lookup: Lookup, entry: Manifest) -> None:
        self.name, self._lookup, self._entry = lookup.name, lookup, entry

    @functools.cached_property
    def portable(self) -> Entry | None:
        """Fetches the portable program, or returns None if no tank has it."""
        return names.portable(self._lookup.store, self._lookup.remotes, self._entry)

    def identity(self, store: Store) -> dict[str, Any] | None:
        return {"portable": key.digest} if (key := names.linked(self._entry, "portable")) else None

    def capture(self, arguments: Arguments, options: Options) -> Program | MlirProgram:
        if not self.portable:
            raise TankError(f"No tank has the program of {self.name} any longer.\nPull or import it again.")
        # Readers go by a file's name and by what lies beside it, and blobs have neither. The entry and this folder of
        # links are kept, because the program reads its files for as long as it lives.
        self._links = tempfile.TemporaryDirectory()
        files = {name: Path(self._links.name, name) for name in self.portable.paths}
        for name, blob in self.portable.paths.items():
            files[name].symlink_to(blob)
        return PortableSource(self.name, files, self.portable.manifest.key.digest).capture(arguments, options)
