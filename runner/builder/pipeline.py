"""Runs the main path of a build: capture, look up, rewrite, lower, compile, verify and store."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec

from runner.builder import keys, tuning_sites
from runner.builder.build_folder import BuildFolder, compiler_flags
from runner.builder.diagnosis.bisector import Bisector
from runner.builder.fallback import FallbackChain, recipes_for
from runner.builder.job import Job
from runner.builder.lookup import still_stand
from runner.builder.tuning_sites import TunedUnit
from runner.builder.unit import RewrittenUnit
from runner.builder.verifier import Verifier
from runner.codegen import iree_compile
from runner.core import spans, toolchain
from runner.core.interface.signature import Signature
from runner.core.recipes import Recipe, Rejection
from runner.core.targets import backends
from runner.core.targets.target import Target
from runner.errors import BuildError
from runner.runtime.artifact import CUT_POINTS, GOLDENS, INPUTS, MLIR, PROGRAM, WEIGHTS, Artifact, Description
from runner.runtime.devices import DeviceSettings
from runner.runtime.verify.comparator import compare_all
from runner.runtime.verify.results import Verification
from tank.documents import plain
from tank.manifest import Entry, Key, digest_of_json


def find_or_build(job: Job) -> Artifact:
    """Tries each recipe in turn, until one gives a program that agrees with the original model."""
    unit, build_keys = job.capture()
    with job.lookup.find_or_lock(build_keys) as found:
        if found:
            return found
        build = _Build(job)
        while recipe := build.chain.next():
            try:
                rewritten = unit.rewrite(recipe)
                if build.chain.is_repeat(rewritten):
                    continue
                tuned = build.apply_tuning_records(rewritten)
                recipe, rewritten = tuned.recipe, tuned.rewritten
                with build.folder_with_cached_files(tuned) as folder:
                    if PROGRAM not in folder.files:
                        with spans.step(f"Compiling for {build.target.name} with the recipe `{recipe.name}`"):
                            mlir = rewritten.lower(build.target)
                            folder.compile(mlir, recipe)
                    if WEIGHTS not in folder.files:
                        with spans.step("Packing the weights"):
                            folder.pack(rewritten)
                    signature, verification = build.verify(folder, rewritten)
                    return build.store(folder, tuned, signature, verification)
            except BuildError as error:
                build.chain.fall_back(recipe, error)
        raise build.chain.error()


@dataclass(frozen=True)
class _Variant:
    """Tells apart the stored programs that have one key."""

    target: Target
    recipe: Recipe


@dataclass(frozen=True)
class _ProgramNotes:
    rejected: tuple[Rejection, ...]


class _Build:
    """Holds what the steps of one build share. It stores nothing until the whole model has been verified."""

    def __init__(self, job: Job) -> None:
        self._job, self._options, self._store = job, job.options, job.lookup.store
        self._unit, self._keys = job.capture()
        self.target = iree_compile.target_for(job.options, self._unit.gemm_dtype)
        job.lookup.fetch_program(self._keys.program, self.target)
        self._start, self._has_made_files = time.perf_counter(), False
        self._verifier = Verifier.of(self._unit, job.options)
        bisector = Bisector(self._unit, self._verifier, self.target, self._store, job.options)
        self.chain = FallbackChain(*self._remaining_recipes(), bisector, job.options)

    def apply_tuning_records(self, rewritten: RewrittenUnit) -> TunedUnit:
        default = TunedUnit.default(rewritten, self._keys.program, self.target)
        tuned = tuning_sites.with_records(self._unit, default, self.target, self._job.lookup)
        # A build that had to drop its records still lists them, or else every lookup would find it stale.
        return tuned if self.chain.allows_tuning else replace(tuned, rewritten=rewritten)

    @contextlib.contextmanager
    def folder_with_cached_files(self, tuned: TunedUnit) -> Iterator[BuildFolder]:
        """Gives a new folder that starts with the program and the packed weights, if the tank has them."""
        with BuildFolder.in_tank(self._store, self.target, self._options) as folder:
            entries = self._stored_program(tuned.recipe), self._store.get(self._weights_key(tuned))
            for entry in filter(None, entries):
                folder.files |= entry.paths
            self._has_made_files |= not all(entries)
            yield folder

    def verify(self, folder: BuildFolder, rewritten: RewrittenUnit) -> tuple[Signature, Verification]:
        """Runs the program on each test case, and adds the example and its expected outputs to the folder."""
        verifier = self._verifier
        signature = verifier.narrowed(rewritten.signature) if verifier else rewritten.signature
        folder.save(INPUTS, [spec.name for spec in signature.inputs], self._unit.program.example)
        if not self._options.verify:
            return signature, Verification(None, "verification was turned off")
        if verifier is None:
            return signature, Verification(None, "the model has no reference to compare with")
        names = [spec.name for spec in signature.outputs]
        if reason := self.target.why_not_here(self._options.device_index):
            example = verifier.example.expected_outputs(names)
            verification = Verification(None, reason, checks=tuple(check for check, _ in example))
        else:
            settings = DeviceSettings.choose(self._options, rewritten.work)
            with spans.step("Verifying against the original"):
                comparators = verifier.comparators(signature)
                outputs = folder.run(signature, settings, [(item.case, item.inputs) for item in comparators])
                example, *_ = results = compare_all(comparators, names, outputs)
            verification = Verification.of((check for case in results for check, _ in case), settings.name).or_raise()
            verification = replace(verification, kl_divergence=verifier.kl_divergence(outputs))
        if example:
            folder.save(GOLDENS, [*names, *signature.cut_points], [golden for _, golden in example])
        if signature.cut_points:
            folder.save(CUT_POINTS, signature.cut_points, verifier.example.inputs[len(signature.inputs) :])
        return signature, verification

    def store(self, folder: BuildFolder, tuned: TunedUnit, signature: Signature, verified: Verification) -> Artifact:
        """Stores the program and the weights under their own keys too, so that other builds can reuse each."""
        files, recipe, rejected, store = folder.files, tuned.recipe, tuple(self.chain.rejected), self._store
        program = {name: files[name] for name in (PROGRAM, MLIR)}
        files |= store.put(self._keys.program, program, _ProgramNotes(rejected), self._variant(recipe)).paths
        files |= store.put(self._weights_key(tuned), {WEIGHTS: files[WEIGHTS]}, {}).paths
        flags = compiler_flags(self.target, recipe, self._options)
        description = Description(
            signature, self._unit.dtype, self.target, recipe, rejected, flags,
            toolchain.iree_version(), tuned.rewritten.work, verified, tuned.site_names, tuned.applied,
            getattr(self._unit.program, "checkpoint", None), tuned.rewritten.step_bytes,
        )  # fmt: skip
        variant = plain(self.target) | ({"tuning": digest_of_json(tuned.applied)} if tuned.applied else {})
        entry = store.put(self._keys.model, files, description, variant)
        if self._has_made_files:
            self._job.compile_s = time.perf_counter() - self._start
        return Artifact(entry, description)

    def _remaining_recipes(self) -> tuple[Sequence[Recipe], Sequence[Rejection]]:
        """Skips the recipes that failed on this program before, and keeps the workarounds that the next one needed."""
        recipes = recipes_for(self._unit, self._options, self.target)
        manifests = self._store.variants(self._keys.program)
        variants = (msgspec.convert(manifest.variant, _Variant, dec_hook=backends.decode) for manifest in manifests)
        stored = sorted((variant.recipe for variant in variants), key=lambda recipe: -len(recipe.decomposed))
        for position, base in enumerate(recipes):
            for recipe in stored:
                if recipe.comes_from(base) and (entry := self._stored_program(recipe)):
                    rejected = msgspec.convert(entry.manifest.metadata, _ProgramNotes).rejected
                    if still_stand(rejected, self._options):
                        return [recipe, *recipes[position + 1 :]], rejected
        return recipes, ()

    def _stored_program(self, recipe: Recipe) -> Entry | None:
        manifests = [item for item in self._store.variants(self._keys.program) if item.variant == self._variant(recipe)]
        return self._store.open(manifests[0]) if manifests else None

    def _variant(self, recipe: Recipe) -> object:
        return plain(_Variant(self.target, recipe))

    def _weights_key(self, tuned: TunedUnit) -> Key:
        """Returns the key of the packed weights. The only tuning that changes them is a convolution's algorithm."""
        packing = replace(tuned.recipe, tuning=tuned.algorithms, compiler_flags=(), steering=())
        return keys.weights_key(self._keys.program, packing, self._keys.weights_digest + tuned.rewritten.weights_digest)
