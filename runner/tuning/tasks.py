"""Where a model's time goes, as sites with their shares of it."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from torch.fx import Node

from runner.builder.tuning_sites import program_knobs
from runner.codegen.kernels import generation
from runner.codegen.kernels.executable import KernelKey
from runner.core import spans
from runner.core.schedules import KernelConfig, Knobs, SiteConfig, site_of
from runner.core.targets.target import Target
from runner.graph.nodes import shape
from runner.graph.sizes import least
from runner.perf.dispatches.events import dispatches, exclusive_times
from runner.perf.dispatches.recorders import recorder
from runner.tuning.microbenchmark import Microbenchmark
from runner.tuning.search import Search
from runner.tuning.trial_builder import TrialBuilder
from runner.tuning.trial_log import TrialLog
from runner.tuning.trials import Trial

_CALLS = 7
# A whole model's timing cannot tell the gain of a smaller part.
_LEAST_SHARE_OF_WHOLE = 0.04
_LEAST_SHARE = 0.005
_MOST_DISPATCHES = 3

Kind = Literal["kernel", "algorithm", "program"]


@dataclass
class TuningTask:
    """A site that is worth a search. A kernel's gains are its own, and the others' are the whole model's."""

    name: str
    kind: Kind
    op: str
    share: float
    search: Search
    journal: TrialLog
    trial: Callable[[KernelConfig, float], Trial]
    """Takes the seconds to time it for."""
    identity: Callable[[KernelConfig], Hashable] = tuple
    """Equal for schedules that come to the same code."""
    _firsts: dict[Hashable, KernelConfig] = field(default_factory=dict)

    @property
    def site(self) -> str:
        return site_of(self.op)

    def twin_of(self, choice: KernelConfig) -> KernelConfig:
        """The first schedule to be asked about that has the same code."""
        self._firsts = self._firsts or {self.identity(()): ()}
        twin = self._firsts.setdefault(self.identity(choice), choice)
        is_lost = twin in dict(self.journal.own.trials) and twin not in self.journal.outcomes
        return choice if is_lost else twin

    def saving(self, gain: float) -> float:
        """As a share of the model's time."""
        return (1 - 1 / gain) * (self.share if self.kind == "kernel" else 1)


def of(shop: TrialBuilder) -> list[TuningTask]:
    """The hottest first."""
    with spans.step("Profiling"):
        seconds = _seconds_by_dispatch(shop)
    shop.call_s, plan = sum(seconds.values()), shop.default.rewritten
    if not shop.call_s:
        return []
    uses = generation.keys_in(plan.graph, shop.target, plan.gemm_dtype) if plan.graph else {}
    ours = generation.names_of(uses.values()).values()
    irees = {name: time / shop.call_s for name, time in seconds.items() if name not in ours}
    found = (*_kernels(shop, uses, seconds), *_algorithms(shop, uses), *_program(shop, irees))
    return sorted((spot for spot in found if len(spot.search.choices) > 1), key=lambda spot: -spot.share)


def _kernels(shop: TrialBuilder, uses: Mapping[str, KernelKey], seconds: Mapping[str, float]) -> Iterator[TuningTask]:
    names, calls = generation.names_of(uses.values()), collections.Counter(uses.values())
    by_site = collections.defaultdict[str, list[tuple[float, Node]]](list)
    for node in shop.default.rewritten.graph.nodes if shop.default.rewritten.graph else ():
        if use := uses.get(node.name):
            by_site[use.text].append((seconds.get(names[use], 0) / calls[use], node))
    for op, own in by_site.items():
        if (share := sum(time for time, _ in own) / shop.call_s) >= _LEAST_SHARE:
            time, node = max(own, key=lambda pair: pair[0])
            use = uses[node.name]
            chain, search = Microbenchmark(shop, node, use, time), Search(generation.knobs_of(use, shop.target))
            name, identity = f"{names[use]} {'x'.join(map(str, shape(node)))}", partial(_code, use, shop.target)
            yield TuningTask(name, "kernel", op, share, search, shop.journal(op), chain.trial, identity)


def _algorithms(shop: TrialBuilder, uses: Mapping[str, KernelKey]) -> Iterator[TuningTask]:
    flops = sum(least(use.op.flops) for use in uses.values())
    repeats = collections.Counter(algorithm.text for algorithm in shop.default.rewritten.algorithms)
    for item in shop.default.sites.algorithms.values():
        if (share := min(1, repeats[item.text] * least(item.flops) / flops)) >= _LEAST_SHARE_OF_WHOLE:
            yield _in_whole(shop, item.label, "algorithm", item.text, share, item.knobs)


def _program(shop: TrialBuilder, shares: Mapping[str, float]) -> Iterator[TuningTask]:
    if (share := sum(shares.values())) >= _LEAST_SHARE_OF_WHOLE:
        hottest = sorted(shares, key=lambda name: -shares[name])[:_MOST_DISPATCHES]
        knobs = program_knobs(shop.target, sorted(name for name in hottest if shares[name] >= _LEAST_SHARE_OF_WHOLE))
        yield _in_whole(shop, "IREE's flags and dispatches", "program", shop.default.sites.program, share, knobs)


def _in_whole(shop: TrialBuilder, name: str, kind: Kind, op: str, share: float, knobs: Knobs) -> TuningTask:
    def trial(choice: KernelConfig, seconds: float) -> Trial:
        return shop.whole([SiteConfig(site_of(op), choice)], seconds)

    return TuningTask(name, kind, op, share, Search(knobs), shop.journal(op), trial)


def _code(use: KernelKey, target: Target, choice: KernelConfig) -> Hashable:
    return site_of(generation.outline(use, target, Knobs(choice)))


def _seconds_by_dispatch(shop: TrialBuilder) -> Mapping[str, float]:
    with recorder(shop.loaded.artifact, shop.inputs, shop.loaded.settings) as again:
        calls = again.record(_CALLS, warmup=2)
    totals = collections.defaultdict[str, list[float]](lambda: [0.0] * _CALLS)
    for number, call in enumerate(calls):
        for event, nanoseconds in exclusive_times(dispatches(call)):
            totals[event.name][number] += nanoseconds / 1e9
    return {name: statistics.median(own) for name, own in totals.items()}
