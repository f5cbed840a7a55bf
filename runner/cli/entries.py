"""Formats the results of the tank's operations as plain text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from runner.perf.report.text import table
from tank.errors import printable
from tank.results import Audit, Details, Listing, Removal, Summary, Transfer


def listing(result: Listing, *, every_kind: bool) -> str:
    shown = [entry for entry in result.entries if every_kind or entry.kind in ("model", "name")]
    parts = len(result.entries) - len(shown)
    total = f"{_count(len(shown))} in {result.root}, {_size(result.size_bytes)}"
    return _table_and_total(shown, total + (f", with {parts} parts of them that --all lists" if parts else ""))


def details(result: Details) -> str:
    blocks = []
    for entry, manifest in zip(result.entries, result.manifests, strict=True):
        signature = manifest.origin and manifest.origin.signature
        rows = [
            (entry.kind, manifest.key.digest),
            ("of", entry.model),
            ("target", entry.target or "any"),
            ("created", entry.created),
            ("with", ", ".join(f"{name} {version}" for name, version in manifest.provenance.versions.items())),
            ("origin", (entry.origin or "built here") + (f", signed by {signature.public_key}" if signature else "")),
            *((f"key.{part}", str(value)) for part, value in manifest.key.flattened.items()),
            *(("links to", key.address) for key in manifest.links),
            *((name, f"{blob.sha256}  {_size(blob.size)}") for name, blob in manifest.files.items()),
        ]
        blocks.append(table(rows))
    return "\n\n".join(blocks)


def audit(result: Audit) -> str:
    lines = [f"{path}: {printable(problem)}" for path, problem in result.damaged.items()]
    whole = "those that can be read are whole" if result.unreadable else "all are whole"
    verdict = f"{len(lines)} damaged files are now in {result.set_aside_in}" if lines else whole
    total = f"Checked {_count(result.entries)} and {result.blobs} blobs: {verdict}."
    return "\n".join([*lines, *_unreadable(result.unreadable), total])


def removal(result: Removal) -> str:
    verb = "Would remove" if result.dry_run else "Removed"
    freed, remaining = _size(result.freed_bytes), _size(result.remaining_bytes)
    total = f"{verb} {_count(len(result.removed))} and {freed}; {remaining} remain."
    lines = [total + (f" In use, and kept: {_count(len(result.in_use))}." if result.in_use else "")]
    if result.unreadable:
        lines += [*_unreadable(result.unreadable), "Until then every blob stays, because such an entry may need any."]
    if result.damaged:
        lines += [f"{path}: {problem}, so its blobs stay." for path, problem in result.damaged.items()]
        lines += ["To set damaged manifests aside: tankrun tank verify"]
    return _table_and_total(result.removed, "\n".join(lines))


def _unreadable(causes: Mapping[str, str]) -> list[str]:
    return [f"Cannot read {path}: {cause}. Make it readable, or delete it." for path, cause in causes.items()]


def transfer(result: Transfer, verb: str) -> str:
    total = f"{verb} {_count(len(result.entries))}; {result.blobs} blobs moved, {_size(result.moved_bytes)}."
    return _table_and_total([entry for entry in result.entries if entry.kind in ("model", "name")], total)


def _table_and_total(entries: Sequence[Summary], total: str) -> str:
    rows = [
        (e.id, e.kind, e.model, e.target or "", _size(e.size_bytes), (e.last_used or "")[:16], e.origin or "here")
        for e in entries
    ]
    heading = ("id", "kind", "model", "target", "size", "last used", "from")
    return f"{table([heading, *rows])}\n\n{total}" if rows else total


def _count(entries: int) -> str:
    return "1 entry" if entries == 1 else f"{entries} entries"


def _size(count: int) -> str:
    unit, scale = next((pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if count >= pair[1]), ("B", 1))
    return f"{count / scale:.{int(scale > 1)}f} {unit}"
