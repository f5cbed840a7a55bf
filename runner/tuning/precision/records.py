"""Keeps the result of a search in the tank, and the measurements of one that is under way.

A result's key has nothing that depends on the version of tankrun or of PyTorch, so the result outlives an upgrade. It
is tied to its model by the weights, and by some of the original's outputs for a made-up example.
"""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import msgspec
import numpy as np
import torch

from runner.builder import keys
from runner.builder.job import Job
from runner.codegen import iree_compile
from runner.core.interface import tensorfile
from runner.core.interface.arrays import Array, to_numpy
from runner.errors import UsageError
from runner.frontend.program import Program
from runner.perf.bench.tradeoff import Tradeoff
from runner.runtime.verify.compare import compare
from tank.documents import plain
from tank.manifest import Entry, Key, Manifest, digest_of_json
from tank.store import Store

T = TypeVar("T")

KIND, QUANT_FILE, EXAMPLE = "precision", "quantization.json", "example.safetensors"

_PROBED_VALUES, _PROBE_RTOL = 64, 1e-3


@dataclass(frozen=True)
class _Notes:
    tradeoff: Tradeoff
    probe: list[list[float]]
    is_dynamic: bool
    varying: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class PrecisionRecord:
    entry: Entry
    tradeoff: Tradeoff
    probe: list[list[float]]
    """These are evenly spaced values from each of the original's outputs for the stored example."""
    is_dynamic: bool
    varying: tuple[tuple[str, int], ...]
    """See `Arguments.varying`."""

    @property
    def example(self) -> dict[str, Array]:
        return tensorfile.load(self.entry.paths[EXAMPLE])

    def is_for(self, program: Program) -> bool:
        """Tells whether the program takes the stored example, and computes the same from it."""
        if [*self.example] != [spec.name for spec in program.signature.inputs]:
            return False
        try:
            own = _probe(program, [*self.example.values()])
        except UsageError:
            return False
        pairs = zip(own, self.probe, strict=False)
        return len(own) == len(self.probe) and all(
            compare("", np.array(now), np.array(then), _PROBE_RTOL).passed for now, then in pairs
        )

    def applied_to(self, job: Job, example: list[Array] | None = None) -> Job:
        """Returns the job that builds the model with the stored precisions."""
        path = self.entry.paths.get(QUANT_FILE)
        return job.derived(example, dtype=self.tradeoff.dtype, quant_file=path and str(path))


class PrecisionRecords:
    """Finds and stores the results for one model, metric and limit on this kind of processor."""

    def __init__(self, job: Job, metric: str) -> None:
        self._job, self._store, options = job, job.lookup.store, job.options
        if options.dtype:
            raise UsageError("--max-error and --dtype contradict each other.\nGive only one of them.")
        program = job.trace_original()
        if not isinstance(program, Program):
            raise UsageError("The precision of an MLIR module cannot be changed.\nLeave out --max-error.")
        parts = {"metric": metric, "max_error": options.max_error, "task": options.task, "for": job.arguments.used_by}
        self.key = Key(KIND, {"weights": _digest_of_weights(program), **parts})
        self.target = iree_compile.target_for(options, "int8").name
        self.other_targets: set[str] = set()

    def find(self, samples: str | None = None) -> Iterator[PrecisionRecord]:
        """Yields the results in the local tank and then those of the remotes, the fastest first.

        With the digest of some `samples`, it yields only those that were found on them.
        """

        def usable(manifests: Any) -> list[Manifest]:
            self.other_targets |= {str(item.variant.get("target")) for item in manifests} - {self.target}
            on_target = (item for item in manifests if item.variant.get("target") == self.target)
            return [item for item in on_target if samples in (None, item.variant.get("samples"))]

        yield from self._opened(usable(self._store.variants(self.key)))
        yield from self._opened(self._job.lookup.remotes.fetch(self.key, usable))

    def add(self, tradeoff: Tradeoff, built: Job, quant_file: str | None) -> PrecisionRecord:
        """Stores a result, with a link to its build so that the two are pushed and pulled together."""
        program = built.trace()
        assert isinstance(program, Program)
        varying = tuple(sorted(built.arguments.varying))
        notes = _Notes(tradeoff, _probe(program, program.example), built.options.dynamic, varying)
        variant = {"target": self.target, "samples": tradeoff.samples_digest, "inputs": _inputs_of(program)}
        with self._store.staging() as folder, self._store.writing():
            names = (spec.name for spec in program.signature.inputs)
            tensorfile.save(folder / EXAMPLE, dict(zip(names, program.example, strict=True)))
            if quant_file:
                (folder / QUANT_FILE).write_text(quant_file, "utf-8")
            files = {path.name: path for path in folder.iterdir()}
            entry = self._store.put(self.key, files, notes, variant, links=[built.capture()[1].model])
        return PrecisionRecord(entry, **vars(notes))

    def _opened(self, manifests: list[Manifest]) -> list[PrecisionRecord]:
        records = []
        for entry in filter(None, map(self._store.open, manifests)):
            with contextlib.suppress(msgspec.ValidationError):
                notes = msgspec.convert(entry.manifest.metadata, _Notes)
                notes = replace(notes, tradeoff=replace(notes.tradeoff, is_from_tank=True))
                records += [PrecisionRecord(entry, **vars(notes))] * (EXAMPLE in entry.paths)
        return sorted(records, key=lambda own: -own.tradeoff.speedup.ratio if own.tradeoff.speedup else -1)


class SearchLog:
    """Stores each measurement as soon as it is made. A later search on the same samples reuses it, for any limit."""

    def __init__(self, store: Store, key: Key) -> None:
        self._store, self._key, self._run_id, self._own = store, key, uuid.uuid4().hex, dict[str, Any]()
        self._known = {name: value for manifest in store.variants(key) for name, value in manifest.metadata.items()}

    def get(self, name: object, kind: type[T]) -> T | None:
        with contextlib.suppress(KeyError, msgspec.ValidationError):
            return msgspec.convert(self._known[digest_of_json(name)[:16]], kind)
        return None

    def add(self, name: object, value: T) -> T:
        self._own[digest_of_json(name)[:16]] = plain(value)
        self._known |= self._own
        self._store.put(self._key, {}, self._own, {"run": self._run_id})
        return value

    def cached(self, name: object, kind: type[T], measure: Callable[[], T]) -> T:
        known = self.get(name, kind)
        return self.add(name, measure()) if known is None else known


def _inputs_of(program: Program) -> str:
    """Tells apart the results for models with the same weights, such as an encoder with and without its pooling."""
    signature = program.signature
    return digest_of_json(
        [[(spec.name, len(spec.shape)) for spec in own] for own in (signature.inputs, signature.outputs)]
    )


def _digest_of_weights(program: Program) -> str:
    """Hashes the matrices alone, in an order of their own, since tracing may find other small constants next time."""
    exported, tensors = program.exported, list[torch.Tensor]()
    for stored in (exported.state_dict, exported.constants):
        tensors = tensors or [x for x in stored.values() if isinstance(x, torch.Tensor) and x.dim() > 1]
    distinct = {x.data_ptr(): x for x in tensors}.values()
    return digest_of_json(sorted({keys.digest_of_arrays([to_numpy(x.detach().contiguous())]) for x in distinct}))


def _probe(program: Program, example: list[Array]) -> list[list[float]]:
    def spaced(array: Array) -> list[float]:
        flat = array.reshape(-1)
        values = flat[:: max(1, len(flat) // _PROBED_VALUES)][:_PROBED_VALUES].real.astype(np.float64)
        return [*map(float, np.nan_to_num(values, posinf=0, neginf=0))]

    return [*map(spaced, program.run_original(example))]
