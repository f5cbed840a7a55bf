"""Profiles the compiled models that a program calls, within a window of that program's steps."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from runner.core import spans
from runner.errors import UsageError, warn
from runner.parser import options_from_keywords
from runner.perf.profiler import config as configuration
from runner.perf.profiler.config import ALL_RANKS, ProfilerConfig
from runner.perf.profiler.snapshot import MemoryWindow
from runner.perf.profiler.timeline import TimeWindow
from runner.perf.profiler.window import ProfilerWindow


class Profiler:
    """Profiles the compiled models that your program calls during a window of its steps.

    Use it in a `with` statement, and call `step` at the end of each step. Steps count from 0, and a window is saved as
    soon as its last step ends.

    `config` is the path of a YAML, TOML or JSON file, or a dict. Its `profile` section records times, and its
    `memory_profile` section records allocations. docs/profiling.md lists their keys. This one saves steps 2 and 3 under
    ./profiling:

        {"profile": {"enable": True, "static_param": {"start_step": 2, "end_step": 4}}}

    Without `config`, TANKRUN_PROFILE_CONFIG names the file. With neither, the Profiler does nothing.
    """

    def __init__(self, config: str | os.PathLike[str] | Mapping[str, Any] | ProfilerConfig | None = None) -> None:
        config = options_from_keywords({}).profile_config or ProfilerConfig() if config is None else config
        self._config = config if isinstance(config, ProfilerConfig) else configuration.read(config)
        self._windows: list[ProfilerWindow] = []
        self._open: list[ProfilerWindow] = []
        self._step: int | None = None

    def start(self) -> None:
        """Begins step 0."""
        if self._step is not None:
            raise UsageError("The Profiler has been started already.\nCall stop() first.")
        time, memory, rank = self._config.profile, self._config.memory_profile, _rank()
        self._windows = []
        if memory.enable and {rank, ALL_RANKS} & {*memory.dump_ranks}:
            self._windows.append(MemoryWindow(memory, rank))
        if time.enable and {rank, ALL_RANKS} & {*time.ranks}:
            self._windows.append(TimeWindow(time.static_param, rank))
        self._begin(0)

    def step(self) -> None:
        """Ends the current step, saves any window that ends with it, and begins the next step."""
        if self._step is None:
            raise UsageError("The Profiler has not been started.\nCall start() first, or use it in a `with` statement.")
        for window in self._windows:
            window.end_step(self._step)
        for window in [window for window in self._open if window.steps[-1] == self._step]:
            self._close(window)
        self._begin(self._step + 1)

    def stop(self) -> None:
        """Ends profiling. If a window is unfinished, it saves the steps that ran and warns."""
        if self._step is None:
            return
        step, self._step = self._step, None
        unfinished = [window for window in self._windows if step < window.steps.stop]
        for window in list(self._open):
            if window.last_span_step == step:
                window.end_step(step)
            self._close(window)
        for window in (window for window in unfinished if window.steps[-1] not in window.ended):
            outcome = f"only {len(window.ended)} of them are saved" if window.ended else "nothing is saved"
            warn(
                f"The run ended after {step} steps, and the window of `{window.section}` is steps "
                f"{window.steps.start} to {window.steps[-1]}, so {outcome}."
            )

    def __enter__(self) -> Profiler:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _begin(self, step: int) -> None:
        self._step = step
        for window in self._windows:
            if step == window.steps.start:
                window.open()
                self._open.append(window)
                spans.listeners.append(window.on_span)
            window.begin_step(step)

    def _close(self, window: ProfilerWindow) -> None:
        spans.listeners.remove(window.on_span)
        self._open.remove(window)
        window.close()


def run_through(config: ProfilerConfig, call: Callable[[], object]) -> None:
    """Repeats the call, one step at a time, until the last window has ended."""
    if not (config.profile.enable or config.memory_profile.enable):
        warn("The profile config enables neither `profile` nor `memory_profile`.")
    with Profiler(config) as profiler:
        for _ in range(max((window.steps.stop for window in profiler._windows), default=0)):
            call()
            profiler.step()


def _rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    if not (rank := os.environ.get("RANK", "").strip() or "0").isdecimal():
        raise UsageError(f"The environment variable RANK must be a whole number, not {rank!r}.")
    return int(rank)
