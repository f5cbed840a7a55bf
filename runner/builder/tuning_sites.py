"""The sites of a plan, and the recipe that their records make of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from runner.builder.unit import CompilationUnit, RewrittenUnit
from runner.codegen import tile_overrides
from runner.codegen.kernels import generation
from runner.codegen.kernels.executable import KernelKey
from runner.core.recipes import EXTRA_FLAGS, Recipe
from runner.core.schedules import KernelConfig, Knobs, SiteConfig, describe_config, site_of
from runner.core.targets.target import Target
from runner.errors import warn
from runner.graph.passes.convolutions import Algorithm
from tank.errors import printable
from tank.manifest import Key

FLAGS = "flags"


@dataclass(frozen=True)
class TuningSites:
    """Each is under the name that `site_of` gives its text."""

    program: str
    """The text of the whole program's site, whose knobs are the compiler's flags and IREE's own dispatches."""
    algorithms: Mapping[str, Algorithm]
    kernels: Mapping[str, KernelKey]

    @classmethod
    def of(cls, plan: RewrittenUnit, program: Key, recipe: Recipe, target: Target) -> TuningSites:
        uses = generation.keys_in(plan.graph, target, plan.products).values() if plan.graph else ()
        parts = {name: program.parts[name] for name in ("graph", "signature", "options")}
        return cls(
            f"program {Key('program', parts).digest} by {recipe.name}",
            {site_of(algorithm.text): algorithm for algorithm in plan.algorithms},
            {site_of(use.text): use for use in uses},
        )

    @property
    def names(self) -> tuple[str, ...]:
        return site_of(self.program), *self.algorithms, *self.kernels

    def allow(self, tuned: SiteConfig, target: Target) -> bool:
        if use := self.kernels.get(tuned.site):
            return generation.knobs_of(use, target).allow(tuned.choice)
        if algorithm := self.algorithms.get(tuned.site):
            return algorithm.knobs.allow(tuned.choice)
        return program_knobs(target, (name for name, _ in tuned.choice if name != FLAGS)).allow(tuned.choice)


@dataclass(frozen=True)
class TunedUnit:
    recipe: Recipe
    plan: RewrittenUnit
    sites: TuningSites

    @property
    def algorithms(self) -> tuple[SiteConfig, ...]:
        return tuple(tuned for tuned in self.recipe.tuning if tuned.site in self.sites.algorithms)


def program_knobs(target: Target, dispatches: Iterable[str]) -> Knobs:
    knobs = Knobs()
    knobs(FLAGS, "usual", EXTRA_FLAGS[target.backend])
    for name in dispatches:
        knobs(name, "usual", tile_overrides.CHANGES)
    return knobs


def with_tuning(
    subject: CompilationUnit,
    usual: TunedUnit,
    target: Target,
    look_up: Callable[[Sequence[str]], Sequence[SiteConfig]],
) -> TunedUnit:
    """Algorithms come first, since they decide which kernels there are."""

    def allowed(sites: TuningSites, names: Iterable[str]) -> list[SiteConfig]:
        found = look_up(list(names))
        for refused in (tuned for tuned in found if not sites.allow(tuned, target)):
            warn(
                f"A tuning record is ignored. Its op has no such schedule: {printable(describe_config(refused.choice))}."
            )
        return [tuned for tuned in found if sites.allow(tuned, target)]

    plan, sites = usual.plan, usual.sites
    if algorithms := allowed(sites, sites.algorithms):
        plan = subject.plan(replace(usual.recipe, tuning=tuple(algorithms)))
        uses = generation.keys_in(plan.graph, target, plan.products).values() if plan.graph else ()
        sites = replace(sites, kernels={site_of(use.text): use for use in uses})
    tuning = (*algorithms, *allowed(sites, [site_of(sites.program), *sites.kernels]))
    whole: KernelConfig = next((tuned.choice for tuned in tuning if tuned.site == site_of(sites.program)), ())
    settings = {name: str(setting) for name, setting in whole}
    flags = EXTRA_FLAGS[target.backend][settings.pop(FLAGS, "usual")]
    recipe = replace(
        usual.recipe,
        tuning=tuple(sorted(tuning, key=lambda tuned: tuned.site)),
        compiler_flags=(*usual.recipe.compiler_flags, *flags),
        steering=tuple(settings.items()),
    )
    return TunedUnit(recipe, plan, sites)
