"""Recompiles a bundle from its MLIR, if it is for another version of IREE or another Vulkan subgroup size."""

from __future__ import annotations

import logging
from dataclasses import replace

from runner.codegen import iree_compile, spirv
from runner.core import toolchain
from runner.core.options.table import Options
from runner.core.targets.target import Target
from runner.core.targets.vulkan import TARGET_FLAGS, VulkanTarget
from runner.errors import BuildError, UsageError
from runner.runtime.artifact import MLIR, PROGRAM, Artifact
from tank.documents import plain
from tank.manifest import Entry, Key
from tank.store import Store

_log = logging.getLogger("tankrun")


def for_installed_iree(artifact: Artifact, options: Options) -> Artifact:
    """Returns an artifact that can run here. The bundle stays as it is, and the new program is kept in the tank.

    The new program is verified against the bundle's expected outputs when it is loaded.
    """
    old, entry, version = artifact.description, artifact.entry, toolchain.iree_version()
    resized = old.target.resized(options.device_index) if isinstance(old.target, VulkanTarget) else None
    target = resized or old.target
    if old.iree_version != version:
        mismatch = f"The bundle is for IREE {old.iree_version}, {version} is installed"
    elif not resized:
        return artifact
    elif not spirv.has_subgroup_operations(artifact.path(PROGRAM)):
        return replace(artifact, description=replace(old, target=target))
    else:
        mismatch = f"The bundle is for {old.target.name}, this device's subgroups have {resized.lanes} lanes"
    store = Store(options.local_tank_cache, entry.manifest.provenance)
    parts = {"bundle": entry.manifest.digest, "iree": version} | ({"target": target.name} if resized else {})
    if not (program := store.get(key := Key("upgrade", parts))):
        _log.info("Compiling the bundle again for %s with IREE %s", target.name, version)
        try:
            if toolchain.version("iree-base-compiler") is None:
                raise BuildError("there is no compiler here")
            with store.staging() as folder, store.writing():
                mlir, flags = artifact.path(MLIR).read_text("utf-8"), _flags_for(target, old.compiler_flags)
                path = folder / PROGRAM
                iree_compile.compile_program(mlir, flags, path, options.compile_timeout, old.recipe.steering)
                program = store.put(key, {PROGRAM: path}, {"compiler_flags": flags})
        except BuildError as error:
            raise UsageError(
                f"{mismatch}, and it cannot be compiled again: {error}.\n"
                "Build it anew: tankrun compile MODEL -o FOLDER" + f" --target {target.name}" * bool(resized)
            ) from error
    flags = tuple(program.manifest.metadata.get("compiler_flags", old.compiler_flags))
    unverified = replace(old.verification, verified=None, reason="it has been compiled again since", device=None)
    description = replace(old, target=target, compiler_flags=flags, iree_version=version, verification=unverified)
    manifest = replace(entry.manifest, files=entry.manifest.files | program.manifest.files, metadata=plain(description))
    return Artifact(Entry(manifest, entry.paths | program.paths, program.hold), description)


def _flags_for(target: Target, stored: tuple[str, ...]) -> tuple[str, ...]:
    """Replaces a Vulkan target's flags, which hold its subgroup size and are written in one IREE version's syntax."""
    if not isinstance(target, VulkanTarget):
        return stored
    return *target.compiler_flags, *(flag for flag in stored if not flag.startswith(TARGET_FLAGS))
