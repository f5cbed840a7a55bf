"""Makes trials for one model: of a kernel alone, or of the whole model with some choices made."""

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
from runner.tuning import ab_benchmark
from runner.tuning.trial_log import TrialLog
from runner.tuning.trials import Trial

_LEAST_TIMEOUT_S = 30


class TrialBuilder:
    def __init__(self, job: Job, default: LoadedModel, folder: Path) -> None:
        """`default` is the model as it is built with no records."""
        if default.why_not_here:
            raise UsageError(f"The model cannot be tuned here: {default.why_not_here}.\nTune it on such a machine.")
        self.job, self.loaded, self.folder, description = job, default, folder, default.artifact.description
        self.target, self.scope = description.target, TuningScope.of(description.target, default.settings)
        self.inputs = default.artifact.example()
        self._unit, keys = job.capture()
        self.default = TunedUnit.default(self._unit.rewrite(description.recipe), keys.program, self.target)
        self._weights: dict[tuple[SiteConfig, ...], Path] = {(): default.artifact.path(WEIGHTS)}
        self.call_s = 0.0
        """How long the model's call takes, once that is known."""

    def journal(self, op: str) -> TrialLog:
        return TrialLog(self.job.lookup.store, self.scope, op)

    def planned(self, tuning: Sequence[SiteConfig]) -> TunedUnit:
        return with_configs(self._unit, self.default, self.target, lambda sites: [t for t in tuning if t.site in sites])

    def whole(self, tuning: Sequence[SiteConfig], seconds: float) -> Trial:
        """Against the model with no records."""
        planned, artifact = self.planned(tuning), self.loaded.artifact
        if planned.algorithms not in self._weights:
            folder = BuildFolder(self.new_folder(), self.target, self.job.options)
            folder.pack(planned.rewritten)
            self._weights[planned.algorithms] = folder.files[WEIGHTS]
        files = dict(zip(ab_benchmark.HOLDER, map(artifact.path, (PROGRAM, WEIGHTS)), strict=True))
        files |= {ab_benchmark.CANDIDATE[1]: self._weights[planned.algorithms]}
        files |= {ab_benchmark.INPUTS: artifact.path(INPUTS), ab_benchmark.EXPECTED: self._goldens}
        rules = ab_benchmark.Rules(artifact.description.signature, self.loaded.settings, seconds)
        trial = self.trial(planned.rewritten.lower(self.target), files, rules)
        return replace(trial, flags=self.flags(planned.recipe), steering=planned.recipe.steering)

    def trial(self, mlir: str, files: dict[str, Path], rules: ab_benchmark.Rules) -> Trial:
        timeout_s = _LEAST_TIMEOUT_S + rules.seconds + 100 * self.call_s
        flags = self.flags(self.default.recipe)
        return Trial(mlir, flags, (), files, rules, self.job.options.compile_timeout, timeout_s)

    def flags(self, recipe: Recipe) -> tuple[str, ...]:
        return tuple(iree_compile.with_absolute_paths(compiler_flags(self.target, recipe, self.job.options)))

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    @functools.cached_property
    def _goldens(self) -> Path:
        """Where there is no original, the usual build stands for it."""
        outputs, path = (
            self.loaded.artifact.goldens() or self.loaded.run(self.inputs),
            self.new_folder() / ab_benchmark.EXPECTED,
        )
        tensorfile.save(path, {str(position): array for position, array in enumerate(outputs)})
        return path
