"""Runs trials on those workers of a Dask cluster that have the same device as this machine."""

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
from runner.tuning.results import TrialOutcome
from runner.tuning.trials import LocalRunner, Trial, TrialRunner
from tank.holds import Hold


def runner_for(
    options: Options, description: Description, scope: TuningScope
) -> contextlib.AbstractContextManager[TrialRunner]:
    """Returns what runs the trials, which is the cluster of --scheduler if there is one, and else this machine."""
    return connect(options, description, scope) if options.scheduler else contextlib.nullcontext(LocalRunner())


@contextlib.contextmanager
def connect(options: Options, description: Description, scope: TuningScope) -> Iterator[TrialRunner]:
    with Cluster.at(options) as cluster:
        scopes = cluster.ask(_worker_scope, options, description)
        if not (matching := [worker for worker in scopes if scopes[worker] == scope]):
            others = ", ".join(sorted({other.machine if other else "no such device" for other in scopes.values()}))
            raise UsageError(
                f"No worker has {scope.machine}, which this machine has. They have: {others}.\n"
                "Tune from a machine like theirs, or give --threads."
            )
        yield _ClusterRunner(cluster, matching)


class _ClusterRunner:
    def __init__(self, cluster: Cluster, workers: Sequence[str]) -> None:
        self._cluster, self._workers, self.batch_size = cluster, workers, len(workers)

    def run(self, trials: Sequence[Trial]) -> Iterator[tuple[int, TrialOutcome]]:
        for position, outcome in self._cluster.map(_run_on_worker, map(_with_contents, trials), self._workers):
            yield position, outcome or TrialOutcome("lost")


def _with_contents(trial: Trial) -> Trial:
    """Replaces each path by the file's bytes, since a worker may not share this machine's disk."""
    contents = {path: path.read_bytes() for path in trial.files.values() if isinstance(path, Path)}
    files = {name: contents[file] if isinstance(file, Path) else file for name, file in trial.files.items()}
    return replace(trial, files=files)


def _worker_scope(options: Options, description: Description) -> TuningScope | None:
    with contextlib.suppress(RunnerError):
        if not description.target.why_not_here(options.device_index):
            return TuningScope.of(description.target, DeviceSettings.choose(options, description.work))
    return None


def _run_on_worker(trial: Trial) -> TrialOutcome:
    """Compiles and times a trial. Workers on one host may compile at once, but each has the host to itself to time."""
    (lock := Path(tempfile.gettempdir(), f"tankrun-timing-{os.getuid()}")).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        with Hold(lock):
            failure = trial.compile(Path(folder))
        with Hold(lock, alone=True):
            return failure or trial.run(Path(folder))
