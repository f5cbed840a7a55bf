"""An artifact on this machine: checked against it, loaded if it can run here, and proved if it never has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from runner.errors import UsageError
from runner.interface.arrays import Array
from runner.options import Options
from runner.runtime.artifact import PROGRAM, WEIGHTS, Artifact
from runner.runtime.devices import DeviceSettings
from runner.runtime.session import Session
from runner.targets import cpu
from runner.verify.compare import compare
from runner.verify.records import EXAMPLE, Verification


class Loaded:
    def __init__(self, artifact: Artifact, options: Options) -> None:
        description = artifact.description
        self.artifact, self._options = artifact, options
        self.settings = DeviceSettings.choose(options, description.work)
        self.verification = description.verification
        self._session: Session | None = None
        if description.target.why_not_here():
            return
        self._session = Session(artifact.path(PROGRAM), artifact.path(WEIGHTS), description.signature, self.settings)
        if options.verify and self.verification.checks and self.verification.device != cpu.host_name():
            self.verification = self.check(self.run(artifact.example())).or_raise()

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        if self._session is None:
            raise UsageError(
                f"The model cannot run here: {self.artifact.description.target.why_not_here()}.\n"
                "Run it on such a machine, or compile it for this one."
            )
        return self._session.run(inputs)

    def check(self, outputs: Sequence[Array]) -> Verification:
        """Compares the outputs for the stored example with the goldens, within the bounds that the build set."""
        if (goldens := self.artifact.goldens()) is None:
            return self.verification
        bounds = [check for check in self.verification.checks if check.draw == EXAMPLE]
        checks = []
        for bound, actual, golden in zip(bounds, outputs, goldens, strict=True):
            rtol, atol = bound.overridden(self._options.rtol, self._options.atol)
            checks.append(replace(compare(bound.output, actual, golden, rtol, atol), against=bound.against))
        return Verification.of(checks, cpu.host_name())
