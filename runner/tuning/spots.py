"""Where a model's time goes, as sites with their shares of it."""

from __future__ import annotations

import collections
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from torch.fx import Node

from runner import spans
from runner.build.sites import program_knobs
from runner.graph.nodes import shape
from runner.graph.sizes import least
from runner.kernels import generation
from runner.ops.fused import FusedOp
from runner.profiling import replay
from runner.profiling.recorders import recorder
from runner.schedules import Choice, Knobs, Tuned, site_of
from runner.tuning.chain import Chain
from runner.tuning.journal import Journal
from runner.tuning.search import Search
from runner.tuning.trials import Trial
from runner.tuning.workshop import Workshop

_CALLS = 7
# A whole model's timing cannot tell the gain of a smaller part.
_LEAST_SHARE_OF_WHOLE = 0.04
_LEAST_SHARE = 0.005
_MOST_DISPATCHES = 3

Kind = Literal["kernel", "algorithm", "program"]


@dataclass
class Spot:
    """A site that is worth a search. A kernel's gains are its own, and the others' are the whole model's."""

    name: str
    kind: Kind
    op: str
    share: float
    search: Search
    journal: Journal
    trial: Callable[[Choice, float], Trial]
    """Takes the seconds to time it for."""

    @property
    def site(self) -> str:
        return site_of(self.op)

    def saving(self, gain: float) -> float:
        """As a share of the model's time."""
        return (1 - 1 / gain) * (self.share if self.kind == "kernel" else 1)


def of(shop: Workshop) -> list[Spot]:
    """The hottest first."""
    with spans.step("Profiling"):
        seconds = _seconds_by_dispatch(shop)
    shop.call_s, plan = sum(seconds.values()), shop.usual.plan
    uses = generation.uses_in(plan.graph, shop.target, plan.products) if plan.graph else {}
    names, nodes = (
        generation.names_of(uses.values()),
        {node.name: node for node in (plan.graph.nodes if plan.graph else ())},
    )
    calls = collections.Counter(uses.values())
    by_site = collections.defaultdict[str, list[tuple[float, Node]]](list)
    for name, use in uses.items():
        by_site[use.text].append((seconds.get(names[use], 0) / calls[use], nodes[name]))

    def spot(
        name: str, kind: Kind, op: str, share: float, knobs: Knobs, trial: Callable[[Choice, float], Trial]
    ) -> Spot:
        return Spot(name, kind, op, share, Search(knobs), Journal(shop.job.store, shop.scope, op), trial)

    def whole(op: str) -> Callable[[Choice, float], Trial]:
        return lambda choice, duration: shop.whole([Tuned(site_of(op), choice)], duration)

    def alone(node: Node, time: float) -> Callable[[Choice, float], Trial]:
        chain = functools.cache(functools.partial(Chain, shop, node, uses[node.name], time))
        return lambda choice, duration: chain().trial(choice, duration)

    def spots() -> Iterator[Spot]:
        for op, own in by_site.items():
            if (share := sum(time for time, _ in own) / shop.call_s) >= _LEAST_SHARE:
                time, node = max(own, key=lambda pair: pair[0])
                use = uses[node.name]
                knobs, label = generation.knobs_of(use, shop.target), f"{names[use]} {'x'.join(map(str, shape(node)))}"
                yield spot(label, "kernel", op, share, knobs, alone(node, time))

        flops = sum(least(node.target.flops) for node in nodes.values() if isinstance(node.target, FusedOp))
        repeats = collections.Counter(algorithm.text for algorithm in plan.algorithms)
        for item in shop.usual.sites.algorithms.values():
            if (share := min(1, repeats[item.text] * least(item.flops) / flops)) >= _LEAST_SHARE_OF_WHOLE:
                yield spot(item.label, "algorithm", item.text, share, item.knobs, whole(item.text))

        irees = {name: time / shop.call_s for name, time in seconds.items() if name not in names.values()}
        if (share := sum(irees.values())) >= _LEAST_SHARE_OF_WHOLE:
            hottest = sorted(irees, key=lambda name: -irees[name])[:_MOST_DISPATCHES]
            knobs = program_knobs(shop.target, sorted(name for name in hottest if irees[name] >= _LEAST_SHARE_OF_WHOLE))
            op = shop.usual.sites.program
            yield spot("IREE's flags and dispatches", "program", op, share, knobs, whole(op))

    found = spots() if shop.call_s else ()
    return sorted((item for item in found if len(item.search.choices) > 1), key=lambda item: -item.share)


def _seconds_by_dispatch(shop: Workshop) -> Mapping[str, float]:
    with recorder(shop.loaded.artifact, shop.inputs, shop.loaded.settings) as again:
        calls = again.record(_CALLS, warmup=2)
    totals = collections.defaultdict[str, list[float]](lambda: [0.0] * _CALLS)
    for number, call in enumerate(calls):
        for event, nanoseconds in replay.exclusive_times(replay.dispatches(call)):
            totals[event.name][number] += nanoseconds / 1e9
    return {name: statistics.median(own) for name, own in totals.items()}
