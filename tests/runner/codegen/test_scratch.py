"""Checks that the memory which a CPU program keeps between calls never shows in a result."""

import numpy as np
import torch

import runner
from tests.support import assert_close, mlp


def test_scratch_memory_grows_with_the_call_and_results_stay_the_callers():
    model = mlp()
    compiled = runner.compile(model, torch.randn(3, 8), dynamic=True, threads=2)
    inputs = [torch.randn(rows, 8) for rows in (2, 900, 1, 5000)]
    for x, result in zip(inputs, [*map(compiled, inputs)], strict=True):
        assert_close(result, model(x).detach())


def test_a_large_result_is_reused_only_after_it_is_dropped():
    compiled = runner.compile(lambda x: x.expand(2**24 + 16) * 2, torch.ones(1), verify=False)
    results = [compiled(np.full(1, n, np.float32)) for n in range(6)]
    assert [(result[0], result[-1]) for result in results] == [(2 * n, 2 * n) for n in range(6)]
    addresses = {result.ctypes.data for result in results}
    del results
    assert compiled(np.ones(1, np.float32)).ctypes.data in addresses
