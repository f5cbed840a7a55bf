"""Lists what can be tuned in a rewritten unit, and applies tuning records to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from runner.builder.lookup import Lookup
from runner.builder.unit import CompilationUnit, RewrittenUnit
from runner.codegen import tile_overrides
from runner.codegen.kernels import generation
from runner.codegen.kernels.executable import KernelKey
from runner.core.recipes import EXTRA_FLAGS, Recipe
from runner.core.schedules import Knobs, SiteConfig, describe_config, site_of
from runner.core.targets.target import Target
from runner.errors import warn
from runner.graph.passes.convolutions import Algorithm
from runner.runtime.artifact import AppliedTuning
from tank.errors import printable
from tank.manifest import Key

FLAGS = "flags"


@dataclass(frozen=True)
class TuningSites:
    """Holds the things in a program that can be tuned, each under the name that `site_of` derives from its text."""

    program: str
    """This text names the whole program. Its knobs are compiler flags and the tile sizes of IREE's own kernels."""
    algorithms: Mapping[str, Algorithm]
    kernels: Mapping[str, KernelKey]

    @property
    def names(self) -> tuple[str, ...]:
        return site_of(self.program), *self.algorithms, *self.kernels

    def allow(self, tuned: SiteConfig, target: Target) -> bool:
        if key := self.kernels.get(tuned.site):
            return generation.knobs_of(key, target).allow(tuned.choice)
        if algorithm := self.algorithms.get(tuned.site):
            return algorithm.knobs.allow(tuned.choice)
        return program_knobs(target, (name for name, _ in tuned.choice if name != FLAGS)).allow(tuned.choice)


@dataclass(frozen=True)
class TunedUnit:
    """Pairs a rewritten unit with its tuning sites. The unit's recipe has the configs that were chosen for them."""

    rewritten: RewrittenUnit
    sites: TuningSites
    site_names: tuple[str, ...]
    """The names cover `sites`, and also the default's kernels that a change of algorithm has replaced."""
    applied: AppliedTuning | None = None

    @classmethod
    def default(cls, rewritten: RewrittenUnit, program: Key, target: Target) -> TunedUnit:
        parts = {name: program.parts[name] for name in ("graph", "signature", "options")}
        text = f"program {Key('program', parts).digest} by {rewritten.recipe.name}"
        algorithms = {site_of(algorithm.text): algorithm for algorithm in rewritten.algorithms}
        sites = TuningSites(text, algorithms, _kernels(rewritten, target))
        return cls(rewritten, sites, sites.names)

    @property
    def recipe(self) -> Recipe:
        return self.rewritten.recipe

    @property
    def algorithms(self) -> tuple[SiteConfig, ...]:
        return tuple(tuned for tuned in self.recipe.tuning if tuned.site in self.sites.algorithms)


def program_knobs(target: Target, dispatches: Iterable[str]) -> Knobs:
    knobs = Knobs()
    knobs(FLAGS, "usual", EXTRA_FLAGS[target.backend])
    for name in dispatches:
        knobs(name, "usual", tile_overrides.CHANGES)
    return knobs


def with_records(unit: CompilationUnit, default: TunedUnit, target: Target, lookup: Lookup) -> TunedUnit:
    """Applies the records that the user's files, the tank and the remotes have for this device."""
    database = lookup.tuning
    if database.is_empty and not lookup.remotes.are_any:
        return default
    scope = database.scope(target, default.rewritten.work)

    def configs_for(sites: Sequence[str]) -> Sequence[SiteConfig]:
        database.fetch(lookup.remotes, scope, sites)
        return database.configs(scope, sites)

    tuned = with_configs(unit, default, target, configs_for)
    records = database.configs(scope, tuned.site_names)
    is_from_files = any(item.site in database.from_files(scope) for item in records)
    return replace(tuned, applied=AppliedTuning(scope.machine, records, is_from_files)) if scope and records else tuned


def with_configs(
    unit: CompilationUnit, default: TunedUnit, target: Target, look_up: Callable[[Sequence[str]], Sequence[SiteConfig]]
) -> TunedUnit:
    """Applies what `look_up` gives for each site. Algorithms come first, since they decide the kernels."""

    def allowed(sites: TuningSites, names: Iterable[str]) -> list[SiteConfig]:
        configs = look_up(list(names))
        for refused in (tuned for tuned in configs if not sites.allow(tuned, target)):
            config = printable(describe_config(refused.choice))
            warn(f"A tuning record is ignored. Its op has no such config: {config}.")
        return [tuned for tuned in configs if sites.allow(tuned, target)]

    rewritten, sites = default.rewritten, default.sites
    if algorithms := allowed(sites, sites.algorithms):
        rewritten = unit.rewrite(replace(default.recipe, tuning=tuple(algorithms)))
        sites = replace(sites, kernels=_kernels(rewritten, target))
    tuning = (*algorithms, *allowed(sites, [site_of(sites.program), *sites.kernels]))
    program_config = next((tuned.choice for tuned in tuning if tuned.site == site_of(sites.program)), ())
    settings = {name: str(setting) for name, setting in program_config}
    flags = EXTRA_FLAGS[target.backend][settings.pop(FLAGS, "usual")]
    recipe = replace(
        default.recipe,
        tuning=tuple(sorted(tuning, key=lambda tuned: tuned.site)),
        compiler_flags=(*default.recipe.compiler_flags, *flags),
        steering=tuple(settings.items()),
    )
    site_names = tuple(dict.fromkeys((*default.site_names, *sites.names)))
    return TunedUnit(replace(rewritten, recipe=recipe), sites, site_names)


def _kernels(rewritten: RewrittenUnit, target: Target) -> dict[str, KernelKey]:
    kernels = generation.keys_in(rewritten.nodes, target, rewritten.gemm_dtype).values()
    return {site_of(kernel.text): kernel for kernel in kernels}
