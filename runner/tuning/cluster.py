"""Trials on a Dask cluster."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from runner.builder.cluster import Cluster
from runner.builder.tuning_records import TuningScope
from runner.core.options.table import Options
from runner.errors import RunnerError, UsageError
from runner.runtime.artifact import Description
from runner.runtime.devices import DeviceSettings
from runner.tuning.trials import Executor, Trial, TrialOutcome
from tank.holds import Hold


@contextlib.contextmanager
def for_trials(options: Options, description: Description, scope: TuningScope) -> Iterator[Executor]:
    with Cluster.at(options) as cluster:
        scopes = cluster.ask(_scope_here, options, description)
        if not (fit := [worker for worker, own in scopes.items() if own == scope]):
            others = ", ".join(sorted({own.machine if own else "no such device" for own in scopes.values()}))
            raise UsageError(
                f"No worker has {scope.machine}, which this machine has. They have: {others}.\n"
                "Tune from a machine like theirs, or give --threads."
            )
        yield _Workers(cluster, fit)


class _Workers:
    def __init__(self, cluster: Cluster, workers: Sequence[str]) -> None:
        self._cluster, self._workers = cluster, workers

    @property
    def width(self) -> int:
        return len(self._workers)

    def run(self, trials: Sequence[Trial]) -> Iterator[tuple[int, TrialOutcome]]:
        for position, outcome in self._cluster.map(_run_here, map(_with_contents, trials), self._workers):
            yield position, outcome or TrialOutcome("lost")


def _with_contents(trial: Trial) -> Trial:
    contents = {path: path.read_bytes() for path in trial.files.values() if isinstance(path, Path)}
    return replace(
        trial, files={name: contents[own] if isinstance(own, Path) else own for name, own in trial.files.items()}
    )


def _scope_here(options: Options, description: Description) -> TuningScope | None:
    with contextlib.suppress(RunnerError):
        if not description.target.why_not_here(options.device_index):
            return TuningScope.of(description.target, DeviceSettings.choose(options, description.work))
    return None


def _run_here(trial: Trial) -> TrialOutcome:
    """Workers that share a host may compile together, and each times alone."""
    (turns := Path(tempfile.gettempdir(), f"tankrun-timing-{os.getuid()}")).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        with Hold(turns):
            failure = trial.compile(Path(folder))
        with Hold(turns, alone=True):
            return failure or trial.run(Path(folder))
