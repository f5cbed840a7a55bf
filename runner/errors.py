"""Defines the errors and warnings that a user can cause."""

from __future__ import annotations

import importlib
import shlex
import sys
import warnings
from types import ModuleType


class RunnerError(Exception):
    """Every error that a user can cause derives from this one. Its text names the cause and the remedy."""

    exit_status = 1


class UsageError(RunnerError):
    """A flag, a model name or an input is wrong."""

    exit_status = 2


class AssumptionError(UsageError):
    """A call has a shape or a value that the build does not cover, although the original model may accept it."""


class ModelError(RunnerError):
    """The model was found, but cannot be captured as a graph."""


class DeviceError(RunnerError):
    """A GPU or its driver is at fault, and not the model or its program. No other recipe would do better."""


class DeviceBusyError(DeviceError):
    """A GPU accepts no further process, as in the compute mode EXCLUSIVE_PROCESS."""


class OutOfDeviceMemoryError(DeviceError):
    """A GPU has too little free memory for the model."""


class BuildError(RunnerError):
    """The model could not be compiled, or the compiled program could not run."""

    @property
    def headline(self) -> str:
        """Returns the cause without the remedy, for use inside another sentence."""
        return str(self).partition("\n")[0].removesuffix(".")


class CompileTimeoutError(BuildError):
    """The compiler was killed because it ran past its time limit."""


class TrialError(BuildError):
    """The program compiled, and then failed on one of its test cases. `draw` names that test case."""

    def __init__(self, message: str, draw: str = "example") -> None:
        super().__init__(message)
        self.draw = draw


class VerificationError(TrialError):
    """The compiled program disagrees with the original."""


class RunnerWarning(UserWarning):
    """The work continues, but not as it was asked for or not as fast as it could."""


class NoiseWarning(RunnerWarning):
    """The machine was busy or unsteady while something was timed."""


def warn(message: str, category: type[RunnerWarning] = RunnerWarning) -> None:
    warnings.warn(message, category, stacklevel=2)


def summarize(error: BaseException) -> str:
    """Returns one line for an exception from another library, whose messages can fill a screen."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:400]}"


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{purpose} needs {module}, which cannot be imported ({error}).\nRun {install_command(extra)}"
        ) from error


def install_command(extra: str) -> str:
    """Returns the pip command for an extra. It adds to this interpreter's tankrun, wherever that came from."""
    return shlex.join([sys.executable, "-m", "pip", "install", f"tankrun[{extra}]"])


def exit_status_of(error: Exception) -> int:
    """Returns the exit status for an error. The tank's errors have none of their own, and count as bad usage."""
    return error.exit_status if isinstance(error, RunnerError) else UsageError.exit_status
