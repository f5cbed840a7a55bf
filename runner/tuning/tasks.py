"""Profiles a model, and makes a tuning task of each site that takes enough of its time."""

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
from runner.perf.dispatches.events import dispatches, milliseconds_by_name
from runner.perf.dispatches.replay import recorder
from runner.tuning.microbenchmark import Microbenchmark
from runner.tuning.search import Search
from runner.tuning.trial_builder import TrialBuilder
from runner.tuning.trial_log import TrialLog
from runner.tuning.trials import Trial

_PROFILED_CALLS = 7
_MIN_KERNEL_SHARE = 0.005
# Other sites are timed in the whole model, where noise would hide the gain of a smaller part.
_MIN_END_TO_END_SHARE = 0.04
_MAX_DISPATCHES = 3

Kind = Literal["kernel", "algorithm", "program"]


@dataclass
class TuningTask:
    """A task searches one site. A kernel's gains are measured on the kernel alone, and others' on the whole model."""

    name: str
    kind: Kind
    op: str
    share: float
    search: Search
    log: TrialLog
    trial: Callable[[KernelConfig, float], Trial]
    """This builds the trial that times a config for a number of seconds."""
    code_key: Callable[[KernelConfig], Hashable] = tuple
    """This returns equal values for configs that generate the same code."""
    _canonical: dict[Hashable, KernelConfig] = field(default_factory=dict)

    @property
    def site(self) -> str:
        return site_of(self.op)

    def canonical(self, config: KernelConfig) -> KernelConfig:
        """Returns the first config seen that generates the same code, unless its trial was lost with a worker."""
        self._canonical = self._canonical or {self.code_key(()): ()}
        first = self._canonical.setdefault(self.code_key(config), config)
        is_lost = first in dict(self.log.this_run.trials) and first not in self.log.outcomes
        return config if is_lost else first

    def saving(self, gain: float) -> float:
        """Returns the fraction of the model's time that this speed-up of the task would save."""
        return (1 - 1 / gain) * (self.share if self.kind == "kernel" else 1)


def extract(builder: TrialBuilder) -> list[TuningTask]:
    """Returns the model's tasks, with the one that takes the most time first. It also sets `builder.call_s`."""
    with spans.step("Profiling"):
        seconds = _seconds_by_dispatch(builder)
    builder.call_s, rewritten = sum(seconds.values()), builder.default.rewritten
    if not builder.call_s:
        return []
    keys = generation.keys_in(rewritten.nodes, builder.target, rewritten.gemm_dtype)
    our_kernels = generation.names_of(keys.values()).values()
    iree_shares = {name: time / builder.call_s for name, time in seconds.items() if name not in our_kernels}
    tasks = (*_kernels(builder, keys, seconds), *_algorithms(builder, keys), *_program(builder, iree_shares))
    return sorted((task for task in tasks if len(task.search.configs) > 1), key=lambda task: -task.share)


def _kernels(builder: TrialBuilder, keys: dict[str, KernelKey], seconds: dict[str, float]) -> Iterator[TuningTask]:
    names, calls = generation.names_of(keys.values()), collections.Counter(keys.values())
    by_op = collections.defaultdict[str, list[tuple[float, Node]]](list)
    for node in builder.default.rewritten.nodes:
        if key := keys.get(node.name):
            by_op[key.text].append((seconds.get(names[key], 0) / calls[key], node))
    for op, timed_nodes in by_op.items():
        if (share := sum(time for time, _ in timed_nodes) / builder.call_s) >= _MIN_KERNEL_SHARE:
            time, node = max(timed_nodes, key=lambda pair: pair[0])
            key = keys[node.name]
            benchmark, knobs = Microbenchmark(builder, node, key, time), generation.knobs_of(key, builder.target)
            name, code_key = f"{names[key]} {'x'.join(map(str, shape(node)))}", partial(_code_key, key, builder.target)
            yield TuningTask(name, "kernel", op, share, Search(knobs), builder.trial_log(op), benchmark.trial, code_key)


def _algorithms(builder: TrialBuilder, keys: Mapping[str, KernelKey]) -> Iterator[TuningTask]:
    flops = sum(least(key.op.flops) for key in keys.values())
    repeats = collections.Counter(algorithm.text for algorithm in builder.default.rewritten.algorithms)
    for item in builder.default.sites.algorithms.values():
        if (share := min(1, repeats[item.text] * least(item.flops) / flops)) >= _MIN_END_TO_END_SHARE:
            yield _in_model(builder, item.label, "algorithm", item.text, share, item.knobs)


def _program(builder: TrialBuilder, shares: Mapping[str, float]) -> Iterator[TuningTask]:
    if (share := sum(shares.values())) >= _MIN_END_TO_END_SHARE:
        hottest = sorted(shares, key=lambda name: -shares[name])[:_MAX_DISPATCHES]
        knobs = program_knobs(builder.target, sorted(name for name in hottest if shares[name] >= _MIN_END_TO_END_SHARE))
        yield _in_model(builder, "IREE's flags and dispatches", "program", builder.default.sites.program, share, knobs)


def _in_model(builder: TrialBuilder, name: str, kind: Kind, op: str, share: float, knobs: Knobs) -> TuningTask:
    def trial(config: KernelConfig, seconds: float) -> Trial:
        return builder.model_trial([SiteConfig(site_of(op), config)], seconds)

    return TuningTask(name, kind, op, share, Search(knobs), builder.trial_log(op), trial)


def _code_key(key: KernelKey, target: Target, config: KernelConfig) -> Hashable:
    return site_of(generation.outline(key, target, Knobs(config)))


def _seconds_by_dispatch(builder: TrialBuilder) -> dict[str, float]:
    with recorder(builder.baseline.artifact, builder.inputs, builder.baseline.settings) as profiler:
        calls = profiler.record(_PROFILED_CALLS, warmup=2)
    times = [milliseconds_by_name(dispatches(call)) for call in calls]
    return {name: statistics.median(own[name] for own in times) / 1e3 for name in times[0]}
