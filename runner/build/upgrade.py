"""A bundle from another version of IREE, compiled again from the MLIR that it keeps."""

from __future__ import annotations

import logging
from dataclasses import replace

from runner import toolchain
from runner.build import compiler
from runner.errors import BuildError, UsageError
from runner.options import Options
from runner.runtime.artifact import PROGRAM, SOURCE, Artifact
from tank.documents import plain
from tank.manifest import Entry, Key
from tank.store import Store

_log = logging.getLogger("tankrun")


def for_installed_iree(artifact: Artifact, options: Options) -> Artifact:
    """The new program is kept in the tank, and the bundle stays as it is. It checks itself when it loads."""
    old, entry, version = artifact.description, artifact.entry, toolchain.iree_version()
    if old.iree_version == version:
        return artifact
    store = Store(options.local_tank_cache, entry.manifest.provenance)
    key = Key("upgrade", {"bundle": entry.manifest.digest, "iree": version})
    if not (program := store.get(key)):
        _log.info("Compiling the bundle again for IREE %s", version)
        try:
            if toolchain.version("iree-base-compiler") is None:
                raise BuildError("there is no compiler here")
            with store.staging() as folder, store.writing():
                mlir, flags = artifact.path(SOURCE).read_text("utf-8"), old.compiler_flags
                compiler.compile_program(mlir, flags, folder / PROGRAM, options.compile_timeout, old.recipe.steering)
                program = store.put(key, {PROGRAM: folder / PROGRAM}, {})
        except BuildError as error:
            raise UsageError(
                f"The bundle is for IREE {old.iree_version}, {version} is installed, and it cannot be compiled again: "
                f"{error}.\nBuild it anew: tankrun compile MODEL -o FOLDER"
            ) from error
    unproved = replace(old.verification, verified=None, reason="it has been compiled again since", device=None)
    description = replace(old, iree_version=version, verification=unproved)
    manifest = replace(entry.manifest, files=entry.manifest.files | program.manifest.files, metadata=plain(description))
    return Artifact(Entry(manifest, entry.paths | program.paths, program.hold), description)
