"""Makes a tank's named entry a source that a model can be captured from."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.builder.lookup import Lookup
from runner.core.options.table import Options
from runner.frontend.arguments import Arguments
from runner.frontend.mlir_program import MlirProgram
from runner.frontend.portable import PortableSource
from runner.frontend.source import Source
from tank import names
from tank.errors import TankError
from tank.manifest import Manifest
from tank.store import Store

if TYPE_CHECKING:
    from runner.frontend.program import Program


class NamedSource:
    """Captures the portable program that a name links to. If no tank has that any longer, it captures `listed`."""

    is_live = False

    def __init__(self, lookup: Lookup, entry: Manifest, listed: Source | None, uses_stored_example: bool) -> None:
        self.name, self._lookup, self._entry, self._listed = lookup.name, lookup, entry, listed
        self._uses_stored_example = uses_stored_example
        self._key = names.linked(entry, "portable")

    def identity(self, store: Store) -> dict[str, Any] | None:
        return {"portable": self._key.digest} if self._key else None

    def capture(self, arguments: Arguments, options: Options) -> Program | MlirProgram:
        # The entry and the folder of links are kept, because the program reads its files for as long as it lives.
        self._portable = names.portable(self._lookup.store, self._lookup.remotes, self._entry)
        if not (self._portable and self._key):
            if not self._listed:
                raise TankError(f"No tank has the program of {self.name} any longer.\nPull or import it again.")
            self._key = None
            return self._listed.capture(arguments, options)
        # Readers go by a file's name and by what lies beside it, and blobs have neither.
        self._links = tempfile.TemporaryDirectory()
        files = {name: Path(self._links.name, name) for name in self._portable.paths}
        for name, blob in self._portable.paths.items():
            files[name].symlink_to(blob)
        options = replace(options, input_shape=()) if self._uses_stored_example else options
        return PortableSource(self.name, files, self._key.digest).capture(arguments, options)
