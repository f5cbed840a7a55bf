import os
import resource
from pathlib import Path

import numpy as np
import pytest
import torch

import runner
from runner.runtime import cores, devices, transfers
from tests.support import mlp, python

linux_only = pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads in /proc")

COUNT_WORKERS = """
import glob, os, sys, numpy as np, runner
def workers():
    names = [open(path).read() for path in glob.glob("/proc/self/task/*/comm")]
    return sum(name.startswith("iree-worker") for name in names)
def added(**options):
    before, model = workers(), runner.load(sys.argv[1], **options)
    model(np.ones((2, 8), np.float32))
    __import__("time").sleep(0.5)  # A worker names itself once it runs.
    print(workers() - before, model._loaded.settings.threads)
"""


@pytest.fixture
def bundle(tmp_path):
    runner.compile(mlp(), (torch.ones(2, 8),)).save(tmp_path / "bundle")
    return tmp_path / "bundle"


@linux_only
def test_each_thread_count_applies_in_one_process(bundle):
    calls = """
added(threads=1)
added(threads=2)
added(additional_runtime_args="--task_topology_group_count=3")
added(task_topology_max_group_count=4)
added(device="CPU-sync")
added()
"""
    assert python(COUNT_WORKERS + calls, bundle).splitlines() == ["1 1", "2 2", "3 3", "4 4", "0 1", "0 1"]


@linux_only
def test_the_default_is_every_usable_core_even_when_openmp_has_bound_the_thread(bundle):
    usable = cores.usable_cores()
    code = COUNT_WORKERS + "import torch; added(device='cpu-task')"
    assert python(code, bundle, OMP_PROC_BIND="true") == f"{usable} {usable}"
    code = COUNT_WORKERS + f"os.sched_setaffinity(0, [{max(os.sched_getaffinity(0))}]); added(device='cpu-task')"
    assert python(code, bundle) == "1 1"


def test_runtime_args_reach_iree_and_do_not_leak_into_the_next_device():
    q = torch.randn(1, 1, 32, 64)
    compiled = runner.compile(torch.nn.functional.scaled_dot_product_attention, (q, q, q))
    compiled.save("bundle")
    starved = runner.load("bundle", additional_runtime_args="--task_worker_local_memory=64")
    with pytest.raises(runner.RunnerError, match="local memory"):
        starved(q, q, q)
    assert torch.equal(runner.load("bundle", threads=3)(q, q, q), compiled(q, q, q))


@pytest.mark.parametrize("flag", ["--no_such_flag=1", "--task_worker_spin_us=abc", "stray"])
def test_a_bad_runtime_arg_is_refused(bundle, flag):
    with pytest.raises(runner.RunnerError, match="--additional_runtime_args"):
        runner.load(bundle, additional_runtime_args=flag)


def test_the_caching_allocator_reuses_a_results_memory():
    x = torch.ones(2**24)  # Large enough that malloc takes fresh pages each time.
    runner.compile(torch.neg, (x,), verify=False).save("bundle")

    def page_faults(allocators):
        model = runner.load("bundle", device="cpu-sync", device_allocator=allocators)
        model(x)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(10):
            model(x)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    assert 2 * page_faults(["caching"]) < page_faults([])


def test_the_debug_allocator_fills_new_buffers_with_a_pattern(bundle):
    allocator = devices.get(runner.load(bundle, device_allocator="debug")._loaded.settings).allocator
    buffer = allocator.allocate_buffer(transfers._HOST, transfers._MAPPED, 64)
    assert set(buffer.map().asarray((64,), np.dtype(np.uint8))) == {0xCD}


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({}, float("inf")),
        ({"cpu.max": "max 100000", "a/cpu.max": "250000 100000", "a/b/cpu.max": "800000 100000"}, 2.5),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, float("inf")),
    ],
)
def test_the_cgroup_quota_is_the_tightest_above_the_process(files, quota, tmp_path):
    for name, content in {**files, "membership": "0::/a/b\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert cores.cgroup_quota(tmp_path, tmp_path / "membership") == quota


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="the kernel has no NUMA")
def test_a_numa_node_gets_the_workers_and_the_weights(bundle):
    code = """
model = runner.load(sys.argv[1], numa_node_id=0, threads=1)
model(np.ones((2, 8), np.float32))
tasks = [int(task) for task in os.listdir("/proc/self/task")]
__import__("time").sleep(0.5)
print([len(os.sched_getaffinity(t)) for t in tasks if "iree-worker" in open(f"/proc/self/task/{t}/comm").read()])
print(" bind:0 " in open("/proc/self/numa_maps").read())
"""
    assert python(COUNT_WORKERS + code, bundle).splitlines() in (["[1]", "True"], ["[2]", "True"])
    with pytest.raises(runner.RunnerError, match="no NUMA node 999"):
        runner.load(bundle, numa_node_id=999)
