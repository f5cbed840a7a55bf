"""Tests how calls that overlap share the cores."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import runner
from runner.runtime import cores, scheduling
from runner.runtime.devices import DeviceSettings
from runner.runtime.vm_executor import VmExecutor
from tests.support import mlp

EIGHT = DeviceSettings("local-task", 8, (), ())


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(scheduling, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def threads_of(*leases):
    return [lease.slot[0].threads for lease in leases]


def test_callers_settle_on_equal_shares_and_a_lone_one_gets_all_again(clock):
    scheduler = scheduling.CoreScheduler(EIGHT)
    leases = [scheduler.acquire(1.0) for _ in range(4)]
    assert threads_of(*leases) == [8, 4, 2, 2]
    for lease in leases:
        scheduler.release(lease)
    leases = [scheduler.acquire(1.0) for _ in range(4)]
    assert threads_of(*leases) == [2] * 4 and len({lease.slot for lease in leases}) == 4
    for lease in leases:
        scheduler.release(lease)
    clock.now += 1
    assert scheduler.acquire(1.0).slot == (EIGHT, 0)


@pytest.mark.usefixtures("clock")
def test_a_long_call_keeps_its_cores_beside_a_short_one_which_gets_another_device():
    scheduler = scheduling.CoreScheduler(replace(EIGHT, threads=2))
    long, short = scheduler.acquire(1.0), scheduler.acquire(0.01)
    assert (long.slot[0].driver, short.slot[0].driver) == ("local-task", "local-sync")
    scheduler.release(long)
    assert threads_of(scheduler.acquire(1.0)) == [2]


def test_workers_that_the_user_has_placed_are_not_divided():
    assert scheduling.scheduler_for(EIGHT) is scheduling.scheduler_for(replace(EIGHT))
    assert not scheduling.scheduler_for(replace(EIGHT, numa_node=0))
    assert not scheduling.scheduler_for(replace(EIGHT, flags=("--task_topology_cpu_ids=0",)))


def test_calls_run_at_once_and_agree_to_the_bit(monkeypatch):
    """The inputs include denormal numbers, which a caller's thread must treat as a worker does."""
    model, inputs = mlp(), [torch.randn(37, 8) * scale for scale in (1, 1e-39, 3, 1e-20)]
    for layer in model[::2]:
        torch.nn.init.zeros_(layer.bias)
    compiled = runner.compile(model, (inputs[0],), threads=4)
    alone, barrier, invoke, executors = [*map(compiled, inputs)], threading.Barrier(4), VmExecutor.invoke, set()

    def together(executor, *arguments):
        executors.add(executor)
        barrier.wait(timeout=60)
        return invoke(executor, *arguments)

    monkeypatch.setattr(VmExecutor, "invoke", together)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(compiled, inputs * 50))
    assert len(executors) >= 4 and all(map(torch.equal, results, alone * 50))


def test_a_caller_cannot_preempt_a_worker_and_then_has_its_policy_back():
    during = []
    cores.without_preempting(lambda: during.append(os.sched_getscheduler(0)))
    assert (during, os.sched_getscheduler(0)) == ([os.SCHED_BATCH], os.SCHED_OTHER)
