"""Tuning records: what was found best for a site on one kind of device, in the tank and in users' files. No torch."""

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
_MOST_BYTES = 2**26

Word = Annotated[str, Meta(pattern=r"\A[\w$.*/-]{1,200}\Z")]
Settings = Annotated[dict[Word, Annotated[int, Meta(ge=0, le=2**31)] | Word], Meta(max_length=32)]


class TuningRecord(Struct, frozen=True, forbid_unknown_fields=True):
    op: str
    device: str
    target: str
    threads: Annotated[int, Meta(ge=0, le=1024)]
    generators: str
    choice: Settings
    """Empty where nothing beat the default."""
    gain: Annotated[float, Meta(gt=0, le=1e6)]
    """The site's speed-up over its default."""

    @property
    def scope(self) -> TuningScope:
        return TuningScope(self.device, self.target, self.threads, self.generators)


class _File(Struct, forbid_unknown_fields=True):
    format: str
    version: int
    records: list[TuningRecord]


@dataclass(frozen=True)
class TuningScope:
    """Where a timing holds."""

    device: str
    target: str
    threads: int
    """0 on a GPU."""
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

    def record(self, op: str, choice: KernelConfig, gain: float) -> TuningRecord:
        return TuningRecord(op, **asdict(self), choice=dict(choice), gain=gain)


class TuningDatabase:
    """The records that a request may use. Those of the user's files come before the tank's."""

    def __init__(self, store: Store, options: Options) -> None:
        self._store, self._options = store, options
        self.is_closed = options.disable_inductor_tuning_flags
        self._files = {path: read(path) for path in ([] if self.is_closed else _files_of(options))}
        if options.export_algo_file:
            _exported(output_files.checked(options.export_algo_file, "--export-algo-file"))

    @property
    def is_empty(self) -> bool:
        return self.is_closed or (not self._files and is_absent(self._store.root / "entries" / KIND))

    def scope(self, target: Target, work: int) -> TuningScope | None:
        if target.why_not_here(self._options.device_index):
            return None
        return TuningScope.of(target, DeviceSettings.choose(self._options, work))

    def best(self, scope: TuningScope | None, sites: Iterable[str]) -> dict[str, TuningRecord]:
        if scope is None or self.is_empty:
            return {}
        given, found = self.given(scope), {}
        for site in sites:
            records = given.get(site) or _decoded(self._store.variants(scope.key(KIND, site)))
            if records:
                found[site] = max(records, key=lambda record: (record.gain, digest_of_json(record)))
        return found

    def tuned(self, scope: TuningScope | None, sites: Iterable[str]) -> tuple[SiteConfig, ...]:
        best = sorted(self.best(scope, sites).items())
        return tuple(SiteConfig(site, config_of(record.choice)) for site, record in best if record.choice)

    def given(self, scope: TuningScope | None) -> Mapping[str, list[TuningRecord]]:
        """The files' records that hold here, by site."""
        by_site: dict[str, list[TuningRecord]] = {}
        for record in (record for records in self._files.values() for record in records if record.scope == scope):
            by_site.setdefault(site_of(record.op), []).append(record)
        return by_site

    def warn_of_ignored_records(self, target: Target, work: int) -> None:
        scope = self.scope(target, work) if self._files else None
        for path, records in self._files.items():
            if others := [record.scope for record in records if record.scope != scope]:
                is_here = scope and (others[0].machine, others[0].target) == (scope.machine, scope.target)
                whose = (
                    "another version of tankrun" if is_here else f"{printable(others[0].target)} on {others[0].machine}"
                )
                warn(f"{len(others)} of the {len(records)} records in {path} are ignored. The first is for {whose}.")

    def fetch(self, remotes: Remotes, scope: TuningScope | None, sites: Iterable[str]) -> None:
        for site in sites if scope and not self.is_closed else ():
            assert scope
            remotes.fetch(scope.key(KIND, site), lambda offers: offers)

    def keep(self, record: TuningRecord) -> None:
        """Beside any others for its site. Its gain is part of its name, so that no machine's replaces another's."""
        self._store.put(record.scope.key(KIND, site_of(record.op)), {}, record, {"record": digest_of_json(record)})

    def export(self, scope: TuningScope | None, sites: Iterable[str]) -> None:
        """Adds to what the file has."""
        flag, path = "--export-algo-file", Path(self._options.export_algo_file or "").expanduser()
        with self._store.lock(site_of(str(path.resolve()))):
            records = {digest_of_json(item): item for item in (*_exported(path), *self.best(scope, sites).values())}
            content = msgspec.json.encode(_File(_FORMAT, _VERSION, list(records.values())))
            output_files.write(path, msgspec.json.format(content) + b"\n", flag)


def read(path: Path) -> list[TuningRecord]:
    remedy = "Give one that tankrun wrote with --export-algo-file."
    try:
        content: Any = textfiles.parse_json(textfiles.read(path, "tuning file", _MOST_BYTES))
        if not isinstance(content, dict) or content.get("format") != _FORMAT:
            raise ValueError(f'it lacks "format": "{_FORMAT}", and may be another tool\'s')
        if content.get("version") != _VERSION:
            raise ValueError(f"its version is {content.get('version')!r}, and this tankrun reads {_VERSION}")
        return msgspec.convert(content, _File).records
    except ValueError as error:
        raise UsageError(f"{path} is no tuning file: {printable(str(error))[:400]}.\n{remedy}") from error


def _exported(path: Path) -> list[TuningRecord]:
    return read(path) if path.is_file() and path.stat().st_size else []


def _files_of(options: Options) -> list[Path]:
    paths = []
    if options.import_algo_file:
        path = Path(options.import_algo_file).expanduser()
        is_also_written = (
            options.export_algo_file and path.resolve() == Path(options.export_algo_file).expanduser().resolve()
        )
        paths += [] if is_also_written and not _exported(path) else [path]
    if options.model_config_path:
        path = Path(options.model_config_path).expanduser()
        is_listable = os.path.isdir(path) and os.access(path, os.R_OK)  # For any other, `read` says what is wrong.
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
