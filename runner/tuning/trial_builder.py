"""Builds the trials for one model. A trial times either one kernel or the whole model against its default."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from runner.builder.build_folder import BuildFolder, compiler_flags
from runner.builder.job import Job
from runner.builder.tuning_records import TuningScope
from runner.builder.tuning_sites import TunedUnit, with_configs
from runner.codegen import iree_compile
from runner.core.interface import tensorfile
from runner.core.recipes import Recipe
from runner.core.schedules import SiteConfig
from runner.errors import UsageError
from runner.runtime.artifact import INPUTS, PROGRAM, WEIGHTS
from runner.runtime.loaded import LoadedModel
from runner.tuning import ab_benchmark as ab
from runner.tuning.trial_log import TrialLog
from runner.tuning.trials import Trial

_MIN_TIMEOUT_S = 30


class TrialBuilder:
    def __init__(self, job: Job, baseline: LoadedModel, folder: Path) -> None:
        """Prepares for trials against `baseline`, which is the model as it is built without tuning records."""
        if baseline.why_not_here:
            raise UsageError(f"The model cannot be tuned here: {baseline.why_not_here}.\nTune it on such a machine.")
        self.job, self.baseline, self._folder, self.target = job, baseline, folder, baseline.description.target
        self.scope, self.inputs = TuningScope.of(self.target, baseline.settings), baseline.artifact.example()
        self._unit, keys = job.capture()
        self.default = TunedUnit.default(self._unit.rewrite(baseline.recipe), keys.program, self.target)
        self._weights: dict[tuple[SiteConfig, ...], Path] = {(): baseline.artifact.path(WEIGHTS)}
        self.call_s = 0.0
        """One call of the model takes this long. It is zero until the model has been profiled."""

    def trial_log(self, op: str) -> TrialLog:
        return TrialLog(self.job.lookup.store, self.scope, op)

    def model_trial(self, configs: Sequence[SiteConfig], seconds: float) -> Trial:
        """Returns a trial that times the whole model with these configs against the baseline."""
        tuned = with_configs(self._unit, self.default, self.target, lambda ids: [c for c in configs if c.site in ids])
        if tuned.algorithms not in self._weights:  # Each convolution algorithm packs its weights differently.
            folder = BuildFolder(self.new_folder(), self.target, self.job.options)
            folder.pack(tuned.rewritten)
            self._weights[tuned.algorithms] = folder.files[WEIGHTS]
        path = self.baseline.artifact.path
        files = {ab.BASELINE_PROGRAM: path(PROGRAM), ab.BASELINE_WEIGHTS: path(WEIGHTS), ab.INPUTS: path(INPUTS)}
        files |= {ab.CANDIDATE_WEIGHTS: self._weights[tuned.algorithms], ab.EXPECTED: self._goldens}
        settings = ab.ABSettings(self.baseline.signature, self.baseline.settings, seconds)
        trial = self.trial(tuned.rewritten.lower(self.target), files, settings)
        return replace(trial, flags=self._flags(tuned.recipe), tile_overrides=tuned.recipe.steering)

    def trial(self, mlir: str, files: dict[str, Path], settings: ab.ABSettings) -> Trial:
        flags, timeout_s = self._flags(self.default.recipe), _MIN_TIMEOUT_S + settings.seconds + 100 * self.call_s
        return Trial(mlir, flags, (), files, settings, self.job.options.compile_timeout, timeout_s)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))

    def _flags(self, recipe: Recipe) -> tuple[str, ...]:
        return tuple(iree_compile.with_absolute_paths(compiler_flags(self.target, recipe, self.job.options)))

    @functools.cached_property
    def _goldens(self) -> Path:
        """Writes the expected outputs to a file. If there is no original model to give them, the baseline does."""
        outputs = self.baseline.artifact.goldens() or self.baseline.run(self.inputs)
        path = self.new_folder() / ab.EXPECTED
        tensorfile.save(path, {str(position): array for position, array in enumerate(outputs)})
        return path
