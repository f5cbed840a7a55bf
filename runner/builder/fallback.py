"""The build: each recipe in turn, until one compiles, runs and agrees with the original."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec

from runner.builder import isolated_run, keys, lookup
from runner.builder.diagnosis.bisector import UNFAITHFUL, Bisector, Finding
from runner.builder.diagnosis.harness import ExperimentRunner
from runner.builder.tuning_sites import TunedUnit, TuningSites, with_tuning
from runner.builder.unit import CompilationUnit, RewrittenUnit
from runner.builder.verifier import Verifier
from runner.codegen import iree_compile
from runner.core import spans, toolchain
from runner.core.interface import tensorfile
from runner.core.interface.arrays import Array
from runner.core.interface.signature import Signature, TensorSpec
from runner.core.options.table import Options
from runner.core.recipes import Recipe, Rejection, fallback_order
from runner.core.schedules import SiteConfig
from runner.core.targets import backends
from runner.core.targets.target import Target
from runner.errors import BuildError, CompileTimeoutError, VerificationError, warn
from runner.runtime import devices
from runner.runtime.artifact import GOLDENS, INPUTS, MLIR, PROGRAM, WEIGHTS, AppliedTuning, Artifact, Description
from runner.runtime.verify.comparator import compare_all
from runner.runtime.verify.results import Verification
from tank.documents import plain
from tank.manifest import Entry, Key, digest_of_json

_log = logging.getLogger("tankrun")


@dataclass(frozen=True)
class BuildKeys:
    program_key: Key
    weights_digest: str
    model_key: Key


@dataclass(frozen=True)
class _Variant:
    target: Target
    recipe: Recipe


@dataclass(frozen=True)
class _ProgramNotes:
    rejected: tuple[Rejection, ...]


@dataclass(frozen=True)
class _Failure:
    recipe: str
    error: BuildError
    finding: Finding | None
    """None after a time-out, since a search would only time out again."""


class Build:
    """Reuses a stored program or stored weights wherever it can, and stores nothing until the whole is proved."""

    def __init__(self, subject: CompilationUnit, request: BuildKeys, found: lookup.Lookup, options: Options) -> None:
        self._subject, self._request, self._options, self._store = subject, request, options, found.store
        self._book, self._remotes = found.book, found.remotes
        self._target = iree_compile.target_for(options)
        subject.check()
        # Before any compile, because the original may reject the inputs.
        self._proof = Verifier(subject.reference, subject.program.example, options) if subject.reference else None
        self._investigator = Bisector(
            subject, self._proof, ExperimentRunner(self._target, options, found.store), options
        )
        self._tried: dict[tuple[str, tuple[str, ...]], str] = {}
        self.made_anything = False

    def run(self) -> Artifact:
        recipes, rejected = self._remaining_recipes()
        failures: list[_Failure] = []
        for recipe in recipes:
            if reason := recipe.why_unavailable():
                rejected.append(Rejection(recipe.name, reason, missing=recipe.needs))
                continue
            try:
                if artifact := self._investigator.persist(partial(self._attempt, rejected=tuple(rejected)), recipe):
                    return artifact
            except CompileTimeoutError as error:
                _log.warning("The recipe `%s` failed: %s.", recipe.name, error.headline)
                failures.append(_Failure(recipe.name, error, None))
                rejected.append(Rejection(recipe.name, error.headline, self._options.compile_timeout))
            except BuildError as error:
                finding = self._investigator.findings[-1]
                failures.append(_Failure(recipe.name, error, finding))
                if finding.is_in_capture:
                    break
                culprit = finding.fault.culprit
                blame = f"; the op at fault is {culprit.name}" if culprit else ""
                rejected.append(Rejection(recipe.name, error.headline + blame))
        raise self._error_for(failures) from failures[0].error

    def _remaining_recipes(self) -> tuple[list[Recipe], list[Rejection]]:
        """Starts from the best recipe that has served this program before, with the ops that it had to decompose."""
        recipes = list(filter(self._subject.takes, fallback_order(self._options)))
        manifests = self._store.variants(self._request.program_key)
        variants = (msgspec.convert(manifest.variant, _Variant, dec_hook=backends.decode) for manifest in manifests)
        stored = sorted((variant.recipe for variant in variants), key=lambda recipe: -len(recipe.decomposed))
        for position, rung in enumerate(recipes):
            for recipe in stored:
                if recipe.comes_from(rung) and (entry := self._stored_program(recipe)):
                    rejected = msgspec.convert(entry.manifest.metadata, _ProgramNotes).rejected
                    if lookup.still_stand(rejected, self._options):
                        return [recipe, *recipes[position + 1 :]], list(rejected)
        return recipes, []

    def _attempt(self, recipe: Recipe, rejected: tuple[Rejection, ...]) -> Artifact | None:
        """Gives None if the recipe comes to the same program as a faster one that has failed."""
        plan = self._subject.plan(recipe)
        first = self._tried.setdefault((plan.identity, self._flags(recipe)), recipe.name)
        if first != recipe.name and not recipe.decomposed:
            return None
        usual = TunedUnit(recipe, plan, TuningSites.of(plan, self._request.program_key, recipe, self._target))
        tuned, tuning = self._tuned(usual)
        sites = tuple(dict.fromkeys((*usual.sites.names, *tuned.sites.names)))
        if tuned.recipe != recipe:
            try:
                return self._make(tuned, rejected, sites, tuning)
            except BuildError as error:
                warn(f"The tuning records are not used, because with them {error.headline}.")
        return self._make(usual, rejected, sites, tuning)

    def _tuned(self, usual: TunedUnit) -> tuple[TunedUnit, AppliedTuning | None]:
        book = self._book
        if book.is_empty and not self._remotes.are_any:
            return usual, None
        scope = book.scope(self._target, usual.plan.work)

        def look_up(sites: Sequence[str]) -> Sequence[SiteConfig]:
            book.fetch(self._remotes, scope, sites)
            return book.tuned(scope, sites)

        tuned = with_tuning(self._subject, usual, self._target, look_up)
        records = book.tuned(scope, {*usual.sites.names, *tuned.sites.names})
        is_given = any(item.site in book.given(scope) for item in records)
        return tuned, AppliedTuning(scope.machine, records, is_given) if scope and records else None

    def _flags(self, recipe: Recipe) -> tuple[str, ...]:
        return *self._target.compiler_flags, *recipe.compiler_flags, *self._options.additional_compile_args

    def _make(
        self, planned: TunedUnit, rejected: tuple[Rejection, ...], sites: tuple[str, ...], tuning: AppliedTuning | None
    ) -> Artifact:
        recipe, plan, store, program_key = planned.recipe, planned.plan, self._store, self._request.program_key
        # Of all tuning, only a convolution's algorithm changes the weights.
        packing = replace(recipe, tuning=planned.algorithms, compiler_flags=(), steering=())
        weights_key = keys.weights_key(program_key, packing, self._request.weights_digest)
        with store.staging() as folder, store.writing():
            program_files = self._program_files(recipe, plan, folder)
            files = {**program_files, WEIGHTS: self._weights_file(weights_key, plan, folder), INPUTS: folder / INPUTS}
            signature = self._proof.narrowed(plan.signature) if self._proof else plan.signature
            tensorfile.save(files[INPUTS], _named(signature.inputs, self._subject.program.example))
            verification, goldens = self._verify(files, signature, plan.work, folder)
            if goldens:
                files[GOLDENS] = folder / GOLDENS
                tensorfile.save(files[GOLDENS], _named(signature.outputs, goldens))

            files |= store.put(program_key, program_files, _ProgramNotes(rejected), self._variant(recipe)).paths
            files |= store.put(weights_key, {WEIGHTS: files[WEIGHTS]}, {}).paths
            description = Description(
                signature, self._subject.dtype, self._target, recipe, rejected, self._flags(recipe),
                toolchain.iree_version(), plan.work, verification, sites, tuning,
            )  # fmt: skip
            variant = plain(self._target) | ({"tuning": digest_of_json(tuning)} if tuning else {})
            return Artifact(store.put(self._request.model_key, files, description, variant), description)

    def _variant(self, recipe: Recipe) -> object:
        return plain(_Variant(self._target, recipe))

    def _stored_program(self, recipe: Recipe) -> Entry | None:
        manifests = [
            item for item in self._store.variants(self._request.program_key) if item.variant == self._variant(recipe)
        ]
        return self._store.open(manifests[0]) if manifests else None

    def _program_files(self, recipe: Recipe, plan: RewrittenUnit, folder: Path) -> dict[str, Path]:
        if entry := self._stored_program(recipe):
            return entry.paths
        self.made_anything = True
        with spans.step(f"Compiling for {self._target.name} with the recipe `{recipe.name}`"):
            mlir = plan.mlir(self._target, recipe.tuning)
            (folder / MLIR).write_text(mlir, encoding="utf-8")
            flags = iree_compile.with_absolute_paths(self._flags(recipe))
            iree_compile.compile_program(mlir, flags, folder / PROGRAM, self._options.compile_timeout, recipe.steering)
        return {name: folder / name for name in (PROGRAM, MLIR)}

    def _weights_file(self, key: Key, plan: RewrittenUnit, folder: Path) -> Path:
        if entry := self._store.get(key):
            return entry.paths[WEIGHTS]
        self.made_anything = True
        with spans.step("Packing the weights"):
            tensorfile.write(folder / WEIGHTS, plan.weight_specs, plan.weights())
        return folder / WEIGHTS

    def _verify(
        self, files: dict[str, Path], signature: Signature, work: int, folder: Path
    ) -> tuple[Verification, list[Array]]:
        if not self._options.verify:
            return Verification(None, "verification was turned off"), []
        if self._proof is None:
            return Verification(None, "the model has no reference to compare with"), []
        names = [spec.name for spec in signature.outputs]
        if reason := self._target.why_not_here(self._options.device_index):
            checks, goldens = zip(*self._proof.example.standards(names), strict=True)
            return Verification(None, reason, checks=checks), list(goldens)

        settings = devices.DeviceSettings.choose(self._options, work)
        with spans.step("Verifying against the original"):
            judges = self._proof.judges(signature)
            draws = [(judge.draw, judge.inputs) for judge in judges]
            outputs = isolated_run.run(files[PROGRAM], files[WEIGHTS], signature, settings, draws, folder)
            verdicts = compare_all(judges, names, outputs)
        verification = Verification.of((check for draw in verdicts for check, _ in draw), settings.name)
        return verification.or_raise(), [golden for _, golden in verdicts[0]]

    def _error_for(self, failures: list[_Failure]) -> BuildError:
        """One error for the whole ladder. A wrong answer is the most telling, and then the plainest recipe's fault."""
        located = [(failure.error, failure.finding) for failure in failures if failure.finding]
        if not located:
            return CompileTimeoutError(f"With every recipe, {failures[0].error}.\nRaise --compile-timeout.")
        plainest = next((pair for pair in reversed(located) if pair[1].ops), located[-1])
        error, finding = next((pair for pair in located if isinstance(pair[0], VerificationError)), plainest)
        fault = self._investigator.report(finding)
        whereabouts = fault.whereabouts
        if finding.is_cut_short:
            whereabouts.insert(0, "There was too little time to find the op at fault. Raise --bisect-timeout for that.")
        if isinstance(error, VerificationError):
            others = (
                f"{UNFAITHFUL}, so no recipe can do better" if finding.is_in_capture else "No other recipe did better"
            )
            lines = [str(error), *whereabouts, f"{others}, and nothing was cached."]
            return VerificationError("\n".join(lines), error.draw)
        reasons = {failure.error.headline: failure.recipe for failure in reversed(failures)}
        lines = [f"  {recipe}: {reason}" for reason, recipe in reversed(reasons.items())]
        remedy = ["Write that op another way, or report the fault."] if fault.culprit else []
        lines = ["No recipe could build the model:", *lines, *whereabouts, *remedy]
        return BuildError("\n".join(lines))


def _named(specs: tuple[TensorSpec, ...], arrays: list[Array]) -> dict[str, Array]:
    return {spec.name: array for spec, array in zip(specs, arrays, strict=True)}
