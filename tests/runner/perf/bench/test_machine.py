import mmap
import os
import time

import numpy as np
import pytest

from runner.perf.bench import machine, memory
from runner.runtime import cores


def test_uneven_rounds_and_other_work_are_noise():
    assert machine.Noise.of([10, 10.2, 10.1, 9.9], 0.01).warning is None
    assert "rounds differ by 40%" in machine.Noise.of([8, 8, 10, 12, 12], None).warning
    assert "other work took 50%" in machine.Noise.of([10, 10], 0.5).warning


def test_other_load_counts_only_our_cores_and_not_our_own_work(tmp_path, monkeypatch):
    def advance(seconds, own_s, user_s, stolen_s):
        user, stolen = (int(value * os.sysconf("SC_CLK_TCK")) for value in (user_s, stolen_s))
        rows = (f"{name} {user} 0 0 999 0 0 0 {stolen}" for name in ("cpu", "cpu0", "cpu1", "cpu2"))
        (tmp_path / "stat").write_text("\n".join(rows))
        monkeypatch.setattr(time, "monotonic", lambda: seconds)
        monkeypatch.setattr(time, "process_time", lambda: own_s)

    monkeypatch.setattr(cores, "allowed_cpus", lambda: {0, 1})
    advance(0, 0, 0, 0)
    meter = machine.LoadMeter(tmp_path / "stat")
    advance(10, own_s=12, user_s=8, stolen_s=1)
    assert meter.other_load() == pytest.approx(0.3)


def test_a_peak_counts_memory_that_is_gone_again():
    before, peak = memory.resident_after_gc(), memory.Peak()
    with mmap.mmap(-1, 10**8) as block:  # malloc might keep an array's memory, in a process that has freed much.
        np.frombuffer(block, np.uint8).fill(1)
    assert peak.bytes() - before > 9e7 > memory.resident() - before
