"""Holds the example call that a model is compiled for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from runner.core.options.table import Options
from runner.errors import UsageError


@dataclass(frozen=True)
class Arguments:
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    fills: Mapping[str, int] = field(default_factory=dict)
    """Later calls may leave out these keywords. See `Signature.fills`."""
    fixed: frozenset[str] = frozenset()
    """The model is valid only for the example's values of these tensors. See `TensorSpec.fixed`."""
    dynamic_shapes: Any = None
    """The dynamic axes are given in the form that torch.export takes."""
    accepts_any_example: bool = False
    """If this is set, a build that was verified on other input values is accepted."""
    optional: frozenset[str] = frozenset()
    """Later calls may leave out these keywords if they are constants, which then have the example's values."""
    varying: frozenset[tuple[str, int]] = frozenset()
    """These axes, each given with its tensor's name, are dynamic as well as the ones that --dynamic chooses."""
    used_by: str = ""
    """If an error limit applies to what another object makes of the results, this is that object's class."""

    @classmethod
    def of(cls, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any) -> Arguments:
        """Checks and normalises what a caller passed. A single argument needs no tuple."""
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise UsageError(
                f"kwargs must be a dict, not {type(kwargs).__name__}.\nPass several arguments as one tuple: (x, y)."
            )
        if isinstance(args, Mapping):
            raise UsageError(
                "args must be a tuple, not a dict.\nPass keywords as kwargs, or one dict argument as (the_dict,)."
            )
        positional = tuple(args) if isinstance(args, tuple | list) else () if args is None else (args,)
        return cls(positional, dict(kwargs or {}), dynamic_shapes=dynamic_shapes)

    @property
    def is_empty(self) -> bool:
        return not self.args and not self.kwargs

    def give_inputs(self, options: Options) -> bool:
        """Returns whether there are any arguments. Raises if the options also specify inputs."""
        if not self.is_empty and (options.inputs or options.input_shape):
            raise UsageError(
                "The inputs are given twice: as arguments, and by inputs or input_shape.\nGive only one of them."
            )
        return not self.is_empty
