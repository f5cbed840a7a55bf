"""Keeps the best config found for each site and device, in the tank and in tuning files. It does not import torch."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from runner.core import fingerprints
from runner.core.interface import output_files, textfiles
from runner.core.options.table import Options
from runner.core.schedules import KernelConfig, SiteConfig, config_of, site_of
from runner.core.targets.target import Target
from runner.errors import UsageError, warn
from runner.runtime.devices import DeviceSettings
from tank.errors import printable
from tank.files import is_absent
from tank.manifest import Key, Manifest, digest_of_json
from tank.remotes import Remotes
from tank.store import Store

KIND = "tuning"

_FORMAT, _VERSION = "tankrun-tuning", 1
_MAX_BYTES = 2**26

Word = Annotated[str, Meta(pattern=r"\A[\w$.*/-]{1,200}\Z")]
Settings = Annotated[dict[Word, Annotated[int, Meta(ge=0, le=2**31)] | Word], Meta(max_length=32)]


class TuningRecord(Struct, frozen=True, forbid_unknown_fields=True):
    op: str
    device: str
    target: str
    threads: Annotated[int, Meta(ge=0, le=1024)]
    generators: str
    choice: Settings
    """The config has these settings. There are none if no config beat the default."""
    gain: Annotated[float, Meta(gt=0, le=1e6)]
    """The site is this many times faster with the config than with the default."""

    @property
    def scope(self) -> TuningScope:
        return TuningScope(self.device, self.target, self.threads, self.generators)


class _TuningFile(Struct, forbid_unknown_fields=True):
    format: str
    version: int
    records: list[TuningRecord]


@dataclass(frozen=True)
class TuningScope:
    """A timing is valid only for this device, target, thread count and version of the code generators."""

    device: str
    target: str
    threads: int
    """The thread count is 0 on a GPU."""
    generators: str

    @classmethod
    def of(cls, target: Target, settings: DeviceSettings) -> TuningScope:
        threads = settings.threads if settings.index is None else 0
        return cls(settings.name, target.name, threads, fingerprints.of_code_generators())

    @property
    def machine(self) -> str:
        return printable(self.device + f" with {self.threads} threads" * bool(self.threads))

    def key(self, kind: str, site: str) -> Key:
        return Key(kind, {"site": site, **asdict(self)})

    def record(self, op: str, config: KernelConfig, gain: float) -> TuningRecord:
        return TuningRecord(op, **asdict(self), choice=dict(config), gain=gain)


class TuningDatabase:
    """Gives a build its tuning records. A site's records in the user's files take precedence over the tank's."""

    def __init__(self, store: Store, options: Options) -> None:
        self._store, self._options = store, options
        self.is_disabled = options.disable_inductor_tuning_flags
        self._files = {path: read(path) for path in ([] if self.is_disabled else _files_to_import(options))}
        if options.export_algo_file:
            _read_if_present(output_files.checked(options.export_algo_file, "--export-algo-file"))

    @property
    def is_empty(self) -> bool:
        return self.is_disabled or (not self._files and is_absent(self._store.root / "entries" / KIND))

    def scope(self, target: Target, work: int) -> TuningScope | None:
        if target.why_not_here(self._options.device_index):
            return None
        return TuningScope.of(target, DeviceSettings.choose(self._options, work))

    def best(self, scope: TuningScope | None, sites: Iterable[str]) -> dict[str, TuningRecord]:
        if scope is None or self.is_empty:
            return {}
        from_files, best = self.from_files(scope), {}
        for site in sites:
            if records := from_files.get(site) or _decoded(self._store.variants(scope.key(KIND, site))):
                best[site] = max(records, key=lambda record: (record.gain, digest_of_json(record)))
        return best

    def configs(self, scope: TuningScope | None, sites: Iterable[str]) -> tuple[SiteConfig, ...]:
        best = sorted(self.best(scope, sites).items())
        return tuple(SiteConfig(site, config_of(record.choice)) for site, record in best if record.choice)

    def from_files(self, scope: TuningScope | None) -> Mapping[str, list[TuningRecord]]:
        """Returns the records in the user's files that have this scope, grouped by site."""
        by_site: dict[str, list[TuningRecord]] = {}
        for record in (record for records in self._files.values() for record in records if record.scope == scope):
            by_site.setdefault(site_of(record.op), []).append(record)
        return by_site

    def warn_of_ignored_records(self, target: Target, work: int) -> None:
        scope = self.scope(target, work) if self._files else None
        for path, records in self._files.items():
            if others := [record.scope for record in records if record.scope != scope]:
                origin = f"{printable(others[0].target)} on {others[0].machine}"
                if scope and (others[0].machine, others[0].target) == (scope.machine, scope.target):
                    origin = "another version of tankrun"
                warn(f"{len(others)} of the {len(records)} records in {path} are ignored. The first is for {origin}.")

    def fetch(self, remotes: Remotes, scope: TuningScope | None, sites: Iterable[str]) -> None:
        if scope and not self.is_disabled:
            for site in sites:
                remotes.fetch(scope.key(KIND, site), lambda offers: offers)

    def add(self, record: TuningRecord) -> None:
        """Stores a record under the digest of its content, so that it never replaces another machine's record."""
        self._store.put(record.scope.key(KIND, site_of(record.op)), {}, record, {"record": digest_of_json(record)})

    def export(self, scope: TuningScope | None, sites: Iterable[str]) -> None:
        """Adds each site's best record to those that the file of --export-algo-file already has."""
        flag, path = "--export-algo-file", Path(self._options.export_algo_file or "").expanduser()
        with self._store.lock(site_of(str(path.resolve()))):
            records = (*_read_if_present(path), *self.best(scope, sites).values())
            distinct = {digest_of_json(record): record for record in records}
            content = msgspec.json.encode(_TuningFile(_FORMAT, _VERSION, list(distinct.values())))
            output_files.write(path, msgspec.json.format(content) + b"\n", flag)


def read(path: Path) -> list[TuningRecord]:
    remedy = "Give one that tankrun wrote with --export-algo-file."
    try:
        content: Any = textfiles.parse_json(textfiles.read(path, "tuning file", _MAX_BYTES))
        if not isinstance(content, dict) or content.get("format") != _FORMAT:
            raise ValueError(f'it lacks "format": "{_FORMAT}", and may be another tool\'s')
        if content.get("version") != _VERSION:
            raise ValueError(f"its version is {content.get('version')!r}, and this tankrun reads {_VERSION}")
        return msgspec.convert(content, _TuningFile).records
    except ValueError as error:
        raise UsageError(f"{path} is not a tuning file: {printable(str(error))[:400]}.\n{remedy}") from error


def _read_if_present(path: Path) -> list[TuningRecord]:
    return read(path) if path.is_file() and path.stat().st_size else []


def _files_to_import(options: Options) -> list[Path]:
    paths = []
    if options.import_algo_file:
        path = Path(options.import_algo_file).expanduser()
        exported = options.export_algo_file and Path(options.export_algo_file).expanduser().resolve()
        # A file that is also exported to need not exist yet.
        if not exported or path.resolve() != exported or _read_if_present(path):
            paths.append(path)
    if options.model_config_path:
        path = Path(options.model_config_path).expanduser()
        is_listable = os.path.isdir(path) and os.access(path, os.R_OK)  # If not, `read` reports the problem.
        if not (found := sorted(path.glob("*.json")) if is_listable else [path]):
            raise UsageError(f"The folder {path} has no .json file.\nGive --model_config_path a tuning file.")
        paths += found
    return paths


def _decoded(manifests: Sequence[Manifest]) -> list[TuningRecord]:
    records = []
    for manifest in manifests:
        with contextlib.suppress(msgspec.ValidationError):
            records.append(msgspec.convert(manifest.metadata, TuningRecord))
    return records
