"""Runs tasks on a Dask cluster. Each task has a worker to itself, and a lost worker costs only its own task."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from runner.core import fingerprints
from runner.core.options.table import Options
from runner.errors import RunnerError, UsageError, import_extra, summarize, warn

T = TypeVar("T")
R = TypeVar("R")

_CONNECT_S = 10
_POLL_S = 0.05


class Cluster:
    def __init__(self, client: Any, address: str) -> None:
        self._client = client
        try:
            versions = client.run(fingerprints.of_builder, on_error="ignore")
        except Exception as error:
            message = f"The workers of {address} cannot run tankrun: {summarize(error)}\nInstall it there."
            raise UsageError(message) from error
        self.workers = [worker for worker, own in versions.items() if own == fingerprints.of_builder()]
        if not self.workers:
            raise UsageError(f"{address} has no worker with this version of tankrun.\nStart one: dask worker {address}")
        if unfit := len(self._alive()) - len(self.workers):
            warn(f"{unfit} of the workers are not used, because they lack this version of tankrun.")

    @classmethod
    @contextlib.contextmanager
    def at(cls, options: Options) -> Iterator[Cluster]:
        distributed, address = import_extra("distributed", "cluster", "--scheduler"), str(options.scheduler)
        try:
            client = distributed.Client(address, timeout=_CONNECT_S, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            message = f"There is no Dask scheduler at {address} ({summarize(error)}).\nCheck --scheduler."
            raise UsageError(message) from error
        with contextlib.closing(client):
            yield cls(client, address)

    def ask(self, question: Callable[..., R], *arguments: Any) -> dict[str, R]:
        """Calls a function on every worker, and returns the results by the workers' addresses."""
        answers: dict[str, R] = self._client.run(question, *arguments, workers=self.workers)
        return answers

    def map(self, work: Callable[[T], R], items: Iterable[T], workers: Sequence[str]) -> Iterator[tuple[int, R | None]]:
        """Yields each item's position and result as soon as it is done. The result is None if its worker was lost."""
        waiting, running = enumerate(items), dict[str, tuple[int, Any]]()
        item = next(waiting, None)
        while item or running:
            alive = self._alive()
            for worker, (position, future) in list(running.items()):
                if future.done() or worker not in alive:
                    del running[worker]
                    yield position, self._result(future, worker)
            idle = [worker for worker in workers if worker in alive and worker not in running]
            if item and not idle and not running:
                raise RunnerError("The cluster has lost all of its workers.\nWhat was done is kept: run this again.")
            while item and idle:
                with warnings.catch_warnings(action="ignore"):  # Dask warns that a task is large.
                    future = self._client.submit(work, item[1], workers=[worker := idle.pop()], pure=False)
                running[worker], item = (item[0], future), next(waiting, None)
            time.sleep(_POLL_S)

    def _alive(self) -> set[str]:
        try:
            return set(self._client.nthreads())
        except (OSError, RuntimeError, AttributeError) as error:
            raise RunnerError("The Dask scheduler is lost.\nWhat was done is kept: run this again.") from error

    def _result(self, future: Any, worker: str) -> Any:
        """Waits for a result while its worker lives. Dask itself would wait for ever for a lost worker's result."""
        while worker in self._alive():
            with contextlib.suppress(TimeoutError):
                return future.result(timeout=_CONNECT_S * 6)
        future.cancel()
        return None
