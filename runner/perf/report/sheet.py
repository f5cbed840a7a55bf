"""Appends a row for each engine to bench_results.csv, in the encoding and dialect that the file was last saved in."""

from __future__ import annotations

import contextlib
import csv
import fcntl
import io
import os
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from runner.core.interface import output_files, textfiles
from runner.errors import UsageError, warn
from runner.perf.bench.results import Benchmark, Engine, Speedup
from tank.errors import TankError, printable, writing_to

NAME = "bench_results.csv"

# fmt: off
SHARK_COLUMNS = (
    "model", "batch_size", "engine", "dialect", "device", "shape_type", "data_type", "iter/sec", "ms/iter",
    "vs. PyTorch/TF", "iterations", "param_count", "tags", "notes", "datetime", "host_memory_mb", "device_memory_mb",
    "measured_host_memory_mb", "measured_device_memory_mb",
)
COLUMNS = (
    *SHARK_COLUMNS, "p10_ms", "p90_ms", "p99_ms", "throughput_per_s", "tankrun_speedup", "tankrun_speedup_low",
    "tankrun_speedup_high", "relative_error", "correct", "compile_s", "load_s", "inputs", "threads", "processor",
    "versions",
)
# fmt: on

Cell = str | int | float | None

_REQUIRED = {"model", "engine", "ms/iter"}
_REMEDY = "give --csv another file"


@dataclass(frozen=True)
class _CsvFormat:
    columns: tuple[str, ...] = COLUMNS
    encoding: str = "utf-8"
    delimiter: str = ","
    newline: str = "\r\n"
    decimal: str = "."


def checked(name: str | os.PathLike[str]) -> Path:
    """Returns the table's path. It raises if rows could not be added there, so call it before anything is timed."""
    path = output_files.checked(name, "--csv")
    if path.is_file():
        with _locked(path) as file:
            columns = _format_of(file.read(), path).columns
        if missing := [column for column in SHARK_COLUMNS if column not in columns]:
            warn(f"{path} has no column for {', '.join(missing)}, so the new rows leave that out.")
    return path


def append(path: Path, result: Benchmark) -> None:
    """Adds the rows under a lock. Whatever fails, the bytes that were already in the file stay as they are."""
    with _locked(path) as file:
        old = file.read() if path.is_file() else b""
        form, text = _format_of(old, path), io.StringIO()
        writer = csv.writer(text, delimiter=form.delimiter, lineterminator=form.newline)
        if not (existing := old.decode(form.encoding).removeprefix("\ufeff")):
            writer.writerow(form.columns)
        elif not existing.endswith(("\n", "\r")):
            text.write(form.newline)
        writer.writerows([_cell_text(row.get(column), form) for column in form.columns] for row in _rows(result))
        try:
            pending = memoryview(text.getvalue().encode(form.encoding, "backslashreplace"))
            while pending:
                pending = pending[file.write(pending) :]
        except BaseException:
            with contextlib.suppress(OSError):
                file.truncate(len(old))
            raise


def append_or_divert(path: Path, result: Benchmark) -> None:
    """Adds the rows, or writes them to a new file if the table was changed or locked during the run."""
    try:
        append(path, result)
    except (UsageError, TankError) as error:
        spare = path.with_name(f"{path.stem}-{uuid.uuid4().hex[:8]}.csv")
        try:
            append(spare, result)
        except TankError:
            warn(str(error))
        else:
            warn(f"{str(error).splitlines()[0]}\nThe rows are in {spare}.")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[io.FileIO]:
    with writing_to(path, _REMEDY):
        path.parent.mkdir(parents=True, exist_ok=True)
        with io.FileIO(path, "a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if file.seekable():
                file.seek(0)
            yield file


def _format_of(content: bytes, path: Path) -> _CsvFormat:
    encoding = textfiles.marked_encoding(content) or _unmarked_encoding(content)
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
        if not text:
            return _CsvFormat(encoding=encoding)
        if content.startswith(b"PK\x03\x04"):
            raise csv.Error("it is a workbook")
        table = re.sub(r"\A(sep=.)?\s*", "", text)
        delimiter = max(",;\t|", key=table.partition("\n")[0].count)
        header, *rows = [*csv.reader(io.StringIO(table, newline=""), delimiter=delimiter, strict=True)] or [[]]
        known = {column.lower(): column for column in COLUMNS}
        columns = tuple(known.get(cell.strip().lower(), cell) for cell in header)
        if missing := _REQUIRED - {*columns}:
            raise csv.Error(f"its first line has no column `{min(missing)}`")
    except (csv.Error, UnicodeError) as error:
        raise UsageError(
            f"{path} is not a table that results can be added to: {error}.\nMove it, or {_REMEDY}."
        ) from error
    numbers = [cell for row in rows for column, cell in zip(columns, row, strict=False) if column == "ms/iter"]
    marks = [match[1] for cell in numbers if (match := re.search(r"([.,])\d+(E[-+]?\d+)?\s*$", cell, re.IGNORECASE))]
    newline = match[0] if (match := re.search(r"\r\n|\n|\r", text)) else _CsvFormat.newline
    return _CsvFormat(columns, encoding, delimiter, newline, marks[-1] if marks else ".")


def _unmarked_encoding(content: bytes) -> str:
    """Guesses the encoding of a file with no BOM. Latin-1 stands for any of Excel's code pages, which share ASCII."""
    try:
        content.decode()
    except UnicodeError:
        return "latin-1"
    return "utf-8"


def _cell_text(cell: Cell, form: _CsvFormat) -> str:
    if isinstance(cell, float):
        return f"{cell:.6g}".replace(".", form.decimal)
    text = "" if cell is None else printable(str(cell))
    text = text.encode("ascii", "backslashreplace").decode() if form.encoding == "latin-1" else text
    # A spreadsheet runs a cell that starts like a formula, also one that it finds by splitting at another delimiter.
    return re.sub(r"(^|[,;|])(?=[\s\"]*[-=+@])", r"\1'", text)


def _rows(result: Benchmark) -> Iterator[dict[str, Cell]]:
    shared: dict[str, Cell] = {
        "model": result.model,
        "batch_size": result.batch_size,
        "dialect": result.framework,
        "device": result.device,
        "shape_type": "dynamic" if result.dynamic else "static",
        "data_type": result.dtype,
        "param_count": result.parameters,
        "tags": " ".join(result.tags),
        "datetime": result.datetime,
        "inputs": " ".join(result.inputs),
        "threads": result.threads,
        "processor": result.processor,
        "versions": " ".join(f"{name}=={version}" for name, version in result.machine.versions.items()),
    }
    for engine in result.engines:
        yield shared | _measured(engine, result)
    for step in result.ablation:
        yield shared | _measured(step.engine, result) | {"engine": f"ablation: {step.engine.name}"}


def _measured(engine: Engine, result: Benchmark) -> dict[str, Cell]:
    if (timing := engine.timing) is None:
        return {"engine": engine.name, "notes": f"failed: {engine.failure}"}
    notes = ["INCORRECT"] * (engine.correct is False) + [result.noise.warning or ""]
    speedup = engine.speedup
    return {
        "engine": engine.name,
        "data_type": engine.dtype or result.dtype,
        "iter/sec": 1e3 / timing.median_ms,
        "ms/iter": timing.median_ms,
        "vs. PyTorch/TF": _against_eager(engine, result),
        "iterations": timing.iterations,
        "notes": " ".join(notes).strip(),
        "device": engine.device or result.device,
        f"{'device' if result.machine.gpu and not engine.device else 'host'}_memory_mb": engine.weights_mb,
        "measured_device_memory_mb": engine.device_memory_mb,
        "measured_host_memory_mb": engine.peak_memory_mb,
        "p10_ms": timing.p10_ms,
        "p90_ms": timing.p90_ms,
        "p99_ms": timing.p99_ms,
        "throughput_per_s": engine.throughput_per_s,
        "tankrun_speedup": speedup.ratio if speedup else None,
        "tankrun_speedup_low": speedup.low if speedup else None,
        "tankrun_speedup_high": speedup.high if speedup else None,
        "relative_error": engine.relative_error,
        "correct": None if engine.correct is None else str(engine.correct).lower(),
        "compile_s": engine.compile_s,
        "load_s": engine.load_s,
    }


def _against_eager(engine: Engine, result: Benchmark) -> str | None:
    eager = next((other for other in result.engines if other.name == "eager" and other.timing), None)
    if engine is eager or not (eager and eager.timing and engine.timing):
        return "baseline" if engine is eager else None
    speedup = Speedup.between(engine.timing, eager.timing)
    if speedup.is_even:
        return "no difference"
    return f"{speedup.ratio:.2f}x faster" if speedup.ratio >= 1 else f"{1 / speedup.ratio:.2f}x slower"
