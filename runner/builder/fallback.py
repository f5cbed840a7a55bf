"""The fallback chain decides what to try after a recipe has failed."""

from __future__ import annotations

import collections
import logging
from collections.abc import Iterable
from dataclasses import dataclass

from runner.builder.diagnosis.bisector import UNFAITHFUL, Bisector, Finding
from runner.builder.unit import CompilationUnit, RewrittenUnit
from runner.core.options.table import Options
from runner.core.recipes import Recipe, Rejection, fallback_order
from runner.core.targets.target import Target
from runner.errors import BuildError, CompileTimeoutError, VerificationError, warn

_log = logging.getLogger("tankrun")

_CAUSES_IN_CAPTURE = (
    "Either the model takes another path when it is traced, or rounding alone decides this output. "
    "If so, return the values before they cancel or are rounded."
)


def recipes_for(unit: CompilationUnit, options: Options, target: Target) -> list[Recipe]:
    """Returns the recipes that apply to the unit, with the fastest first."""
    return list(filter(unit.takes, fallback_order(options, target)))


@dataclass(frozen=True)
class _Failure:
    recipe: str
    error: BuildError
    finding: Finding | None
    """This is None after a time-out, since bisecting would only time out again."""


class FallbackChain:
    """Hands out recipes in order. One that fails is first retried with a workaround, if there is one for its error."""

    def __init__(
        self, recipes: Iterable[Recipe], rejected: Iterable[Rejection], bisector: Bisector, options: Options
    ) -> None:
        self._queue, self._bisector, self._options = collections.deque(recipes), bisector, options
        self.rejected = list(rejected)
        self._failures: list[_Failure] = []
        self._first_to_give: dict[tuple[str, tuple[str, ...]], str] = {}
        self._current: Recipe | None = None
        self._failed_with_tuning: Recipe | None = None

    def next(self) -> Recipe | None:
        while self._queue:
            self._current = recipe = self._queue.popleft()
            if not (reason := recipe.why_unavailable()):
                return recipe
            self.rejected.append(Rejection(recipe.name, reason, missing=recipe.needs))
        return None

    @property
    def allows_tuning(self) -> bool:
        return self._current != self._failed_with_tuning

    def is_repeat(self, rewritten: RewrittenUnit) -> bool:
        """Tells whether a faster recipe, which has failed, produced the same graph and compiler flags."""
        recipe = rewritten.recipe
        first = self._first_to_give.setdefault((rewritten.identity, recipe.compiler_flags), recipe.name)
        return first != recipe.name and not recipe.decomposed

    def fall_back(self, recipe: Recipe, error: BuildError) -> None:
        """Takes note of a failure. `recipe` is the last one handed out, with any tuning records that were applied."""
        if recipe.tuning and self._current:
            warn(f"The tuning records are not used, because with them {error.headline}.")
            self._failed_with_tuning = self._current
            self._queue.appendleft(self._current)
        elif (patched := recipe.with_workarounds(str(error))) != recipe:
            self._queue.appendleft(patched)
        else:
            # Python shows a logger's warning even where nobody has set logging up.
            _log.warning("The recipe `%s` failed: %s.", recipe.name, error.headline)
            self._decompose_or_reject(recipe, error)

    def error(self) -> BuildError:
        """Returns one error for the whole chain, after its last recipe has failed."""
        error = self._summary()
        error.__cause__ = self._failures[0].error
        return error

    def _decompose_or_reject(self, recipe: Recipe, error: BuildError) -> None:
        finding = None if isinstance(error, CompileTimeoutError) else self._bisector.locate(recipe, error)
        if finding and (op := finding.fault.decomposed):
            _log.warning("Trying it again with %s decomposed.", op)
            self._queue.appendleft(recipe.decomposing(op))
            return
        self._failures.append(_Failure(recipe.name, error, finding))
        blame = f"; the op at fault is {finding.fault.culprit.name}" if finding and finding.fault.culprit else ""
        timeout_s = None if finding else self._options.compile_timeout
        self.rejected.append(Rejection(recipe.name, error.headline + blame, timeout_s))
        if finding and finding.is_in_capture:
            self._queue.clear()

    def _summary(self) -> BuildError:
        """Reports a wrong answer if there was one, and else the fault that was found with the plainest recipe."""
        located = [(failure.error, failure.finding) for failure in self._failures if failure.finding]
        if not located:
            return CompileTimeoutError(f"With every recipe, {self._failures[0].error}.\nRaise --compile-timeout.")
        plainest = next((pair for pair in reversed(located) if pair[1].ops), located[-1])
        error, finding = next((pair for pair in located if isinstance(pair[0], VerificationError)), plainest)
        fault = self._bisector.report(finding)
        whereabouts = fault.whereabouts
        if finding.is_cut_short and self._options.bisect_timeout:
            whereabouts.insert(0, "There was too little time to find the op at fault. Raise --bisect-timeout for that.")
        if isinstance(error, VerificationError):
            others = "No other recipe did better"
            if finding.is_in_capture:
                others = f"{UNFAITHFUL}, so no recipe can do better"
            lines = [str(error), *whereabouts, f"{others}, and nothing was cached."]
            lines += [_CAUSES_IN_CAPTURE] if finding.is_in_capture else []
            return VerificationError("\n".join(lines), error.draw)
        reasons = {failure.error.headline: failure.recipe for failure in reversed(self._failures)}
        lines = [f"  {recipe}: {reason}" for reason, recipe in reversed(reasons.items())]
        remedy = ["Write that op another way, or report the fault."] if fault.culprit else []
        return BuildError("\n".join(["No recipe could build the model:", *lines, *whereabouts, *remedy]))
