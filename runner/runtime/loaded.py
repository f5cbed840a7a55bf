"""Loads an artifact on this machine, and verifies it first if it has never run on this device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from runner.core import spans
from runner.core.interface.arrays import Array
from runner.core.interface.tree import Constructors
from runner.core.options.table import Options
from runner.core.targets.target import Target
from runner.errors import UsageError
from runner.runtime.artifact import ENTRY_POINT, PROGRAM, WEIGHTS, Artifact
from runner.runtime.devices import DeviceSettings
from runner.runtime.function import Shapes
from runner.runtime.session import Session
from runner.runtime.state import State
from runner.runtime.verify.compare import compare
from runner.runtime.verify.results import EXAMPLE, Verification

CacheOutcome = Literal["hit", "remote", "miss"]


@dataclass
class Call:
    """Describes one call of a model to the listeners in `spans`."""

    model: LoadedModel
    inputs: Sequence[Array]
    outputs: list[Array] | None = None
    """This stays None if the call fails."""


class LoadedModel:
    """Runs a compiled model on its device, with flat lists of arrays. Users get it wrapped in a `CompiledModel`.

    `cache` says where the artifact came from. `constructors` rebuild the result classes of the caller's own model.
    Weights in the tank are mapped by default, because only tankrun writes there, and never into an existing file.
    """

    def __init__(
        self,
        artifact: Artifact,
        options: Options,
        cache: CacheOutcome = "hit",
        constructors: Constructors | None = None,
        *,
        is_verified: bool = False,
        is_in_tank: bool = False,
    ) -> None:
        self.description = description = artifact.description
        self.signature, self.recipe = description.signature, description.recipe
        options = on_its_device(description.target, options)
        self.artifact, self._options, self.cache, self.constructors = artifact, options, cache, constructors
        self.why_not_here = description.target.why_not_here(options.device_index)
        self.settings = DeviceSettings.choose(options, description.work)
        self.verification = description.verification
        self._session: Session | None = None
        example = zip(self.signature.inputs, artifact.example(), strict=True) if self.signature.state else ()
        self.first_state = {spec.name: array for spec, array in example if spec.name in self.signature.state}
        """The state starts with these values. They are read now, since a bundle's files may change later."""
        if self.why_not_here:
            return
        with spans.span("Loading the program and its weights"):
            files = artifact.path(PROGRAM), artifact.path(WEIGHTS)
            maps = is_in_tank and self.settings.numa_node is None if options.mmap is None else options.mmap
            self._session = Session(*files, description.signature, self.settings, maps_weights=maps)
        is_new_here = self.verification.checks and self.verification.device != self.settings.name
        if options.verify and is_new_here and not is_verified:
            self.verification = self.check(self.run(artifact.test_case())).or_raise()

    @property
    def session(self) -> Session:
        if self._session is None:
            raise UsageError(
                f"The model cannot run here: {self.why_not_here}.\n"
                "Run it on such a machine, or compile it for this one."
            )
        return self._session

    def run(self, inputs: Sequence[Array], state: State | None = None) -> list[Array]:
        """Runs the model. Without `state`, any state is among the inputs and the outputs."""
        session = self.session
        if not spans.listeners:
            return session.run(inputs) if state is None else session.call(ENTRY_POINT, inputs, state)
        call = Call(self, inputs if state is None else [*inputs, *(held.numpy().copy() for held in state.values())])
        with spans.span(self.name, spans.CALL, call):
            call.outputs = session.run(inputs) if state is None else session.call(ENTRY_POINT, inputs, state)
        return call.outputs

    def accepts(self, shapes: Shapes) -> bool:
        """Tells whether inputs of these shapes fit the signature."""
        try:
            (self._session.functions[ENTRY_POINT].check_shapes if self._session else self.signature.dimensions_of)(
                shapes
            )
        except UsageError:
            return False
        return True

    @property
    def name(self) -> str:
        return self.artifact.entry.manifest.provenance.model or "model"

    def check(self, outputs: Sequence[Array]) -> Verification:
        """Compares the outputs for the stored example with the goldens, within the tolerances that the build set."""
        if (goldens := self.artifact.goldens()) is None:
            return self.verification
        bounds = [check for check in self.verification.checks if check.draw == EXAMPLE]
        checks = []
        for bound, actual, golden in zip(bounds, outputs, goldens, strict=True):
            rtol, atol = bound.overridden(self._options.rtol, self._options.atol)
            check = compare(bound.output, actual, golden, rtol, atol)
            checks.append(replace(check, against=bound.against, quantization_error=bound.quantization_error))
        return replace(Verification.of(checks, self.settings.name), kl_divergence=self.verification.kl_divergence)


def on_its_device(target: Target, options: Options) -> Options:
    """Returns the options with the device that the model was built for, so that a bundle needs no --device."""
    if target.backend == options.backend:
        return options
    if "device" in options.given:
        raise UsageError(
            f"The model is built for {target.backend}, and --device is {options.device}.\n"
            "Leave that out, or compile the model again."
        )
    return replace(options, device=target.backend)
