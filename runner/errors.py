"""The errors and warnings that a user can cause."""

from __future__ import annotations

import importlib
import shlex
import sys
import warnings
from types import ModuleType


class RunnerError(Exception):
    """The base of every error that a user can cause. Its text names the cause and the remedy."""

    exit_status = 1


class UsageError(RunnerError):
    """A flag, a model name or an input is wrong."""

    exit_status = 2


class ModelError(RunnerError):
    """The model is well named but cannot be captured as a graph."""


class DeviceError(RunnerError):
    """A GPU or its driver is at fault, and not the model or its program. No other recipe would do better."""


class DeviceBusyError(DeviceError):
    """A GPU admits no further process, as in the compute mode EXCLUSIVE_PROCESS."""


class OutOfDeviceMemoryError(DeviceError):
    """A GPU has too little free memory for the model."""


class BuildError(RunnerError):
    """The model could not be compiled, or the compiled program could not run."""

    @property
    def headline(self) -> str:
        """The cause without the remedy, to go inside another sentence."""
        return str(self).partition("\n")[0].removesuffix(".")


class CompileTimeoutError(BuildError):
    """The compiler was ended because it ran past its time limit."""


class TrialError(BuildError):
    """The program compiled, and then failed on one of the sets of inputs that it was tried with."""

    def __init__(self, message: str, draw: str = "example") -> None:
        super().__init__(message)
        self.draw = draw


class VerificationError(TrialError):
    """The compiled program disagrees with the original."""


class RunnerWarning(UserWarning):
    """The work goes on, but not as it was asked for or not as fast as it could."""


class NoiseWarning(RunnerWarning):
    """The machine was busy or unsteady while something was timed."""


def warn(message: str, category: type[RunnerWarning] = RunnerWarning) -> None:
    warnings.warn(message, category, stacklevel=2)


def summarize(error: BaseException) -> str:
    """One line for an exception from another library, whose messages can fill a screen."""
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
    """This interpreter's pip already has tankrun, wherever that came from, and so adds only what the extra needs."""
    return shlex.join([sys.executable, "-m", "pip", "install", f"tankrun[{extra}]"])


def exit_status_of(error: Exception) -> int:
    """The tank's errors have none of their own, and are all of bad input."""
    return error.exit_status if isinstance(error, RunnerError) else UsageError.exit_status
