"""Runs `tankrun tank build` on a cluster. Each model is built in a worker's tank, and its entries are copied back."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from runner.builder.catalogue import publish
from runner.builder.cluster import Cluster
from runner.core.options.table import Options
from runner.core.targets import backends
from runner.errors import RunnerError, UsageError, summarize
from runner.runtime.artifact import Artifact
from runner.runtime.loaded import LoadedModel
from tank.catalogue import CatalogueModel
from tank.errors import TankError
from tank.files import hash_file
from tank.manifest import Blob, Manifest
from tank.store import Store


@dataclass(frozen=True)
class _BuildResult:
    manifests: list[Manifest]
    blobs: dict[Blob, bytes]
    model: Manifest


def build(listings: Mapping[str, CatalogueModel], options: Options) -> Iterator[tuple[str, LoadedModel | RunnerError]]:
    """Yields each model as soon as it is built. The cluster runs our own code, so its builds are trusted like ours."""
    names = list(listings)
    publish.refuse_unfit(names[0], options)
    with Cluster.at(options) as cluster:
        if not (workers := [worker for worker, has in cluster.ask(_has_device, options).items() if has]):
            raise UsageError(f"No worker has a {options.backend} device.\nGive --target, to build for one without it.")
        # Remotes and their credentials stay with this machine.
        tasks = ((name, listings[name], replace(options, offline=True)) for name in names)
        for position, result in cluster.map(_build_on_worker, tasks, workers):
            if isinstance(result, _BuildResult):
                yield names[position], _store_result(names[position], listings[names[position]], result, options)
            else:
                yield names[position], RunnerError(result or "Its worker was lost.\nBuild it again.")


def _has_device(options: Options) -> bool:
    return bool(options.target) or not backends.why_no_device(options.backend, options.device_index)


def _build_on_worker(task: tuple[str, CatalogueModel, Options]) -> _BuildResult | str:
    name, listing, options = task
    with tempfile.TemporaryDirectory() as root:
        try:
            model = publish.build(name, listing, replace(options, local_tank_cache=root))
        except Exception as error:  # noqa: BLE001  Whatever it is, the other models go on.
            return str(error) if isinstance(error, RunnerError | TankError) else summarize(error)
        manifests = [manifest for manifest in Store(root).manifests() if manifest.key.kind != "name"]
        blobs = {blob: Path(root, blob.address).read_bytes() for item in manifests for blob in item.files.values()}
        return _BuildResult(manifests, blobs, model.artifact.entry.manifest)


def _store_result(name: str, listing: CatalogueModel, result: _BuildResult, options: Options) -> LoadedModel:
    job = publish.job_for(name, listing, options)
    store = job.lookup.store
    with store.staging() as folder, store.writing(), store.adding():
        for blob, content in result.blobs.items():
            if not store.has(blob):
                (path := folder / blob.sha256).write_bytes(content)
                store.receive(path, hash_file(path))
        entries = {manifest.digest: store.record(manifest) for manifest in result.manifests}
    publish.link(job, listing, result.model.key)
    return LoadedModel(Artifact.of(entries[result.model.digest]), job.options, "miss", is_in_tank=True)
