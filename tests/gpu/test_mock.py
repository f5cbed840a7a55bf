"""Runs the cuda tests with no GPU: on IREE's real runtime, a mock of NVIDIA's driver, and an emulator of PTX."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.gpu.mock import emulator
from tests.gpu.mock.device import DriverLaunch
from tests.gpu.mock.threads import Fault

HERE = Path(__file__).parent
# Each file has a run of its own, so that the suite's workers can share them out.
CUDA_TESTS = sorted(
    path.name for path in HERE.glob("test_*.py") if re.search(r"mark\.cuda|@each[_]gpu", path.read_text())
)

# Odd threads take a detour that lies after the shuffle, which must wait for them.
SWAPPING = """.visible .entry swap(.param .u64 swap_param_0, .param .u32 swap_param_1) .reqntid 32 {
  .reg .pred %p; .reg .b32 %r<3>; .reg .b64 %rd<2>;
  ld.param.b64 %rd0, [swap_param_0]; ld.param.b32 %r2, [swap_param_1];
  mov.u32 %r0, %tid.x; mad.wide.u32 %rd1, %r0, %r2, %rd0;
  and.b32 %r1, %r0, 1; setp.eq.b32 %p, %r1, 1; @%p bra ODD;
JOIN: shfl.sync.bfly.b32 %r1, %r0, 1, 31, -1; st.global.b32 [%rd1], %r1; ret;
ODD: neg.s32 %r0, %r0; bra JOIN;
}
"""


def swapped(step, threads=32):
    heap = SimpleNamespace(memory=np.zeros(1024, np.uint8), base=4096, allocation_at=lambda _: (4096, 4096 + 128))
    emulator.run(DriverLaunch(SWAPPING, "swap", [1, 1, 1], [threads, 1, 1], 0, [4096, step]), heap)
    return heap.memory.view(np.int32)


def test_the_emulator_joins_a_warp_that_has_diverged():
    assert swapped(4)[:6].tolist() == [-1, 0, -3, 2, -5, 4]


@pytest.mark.parametrize(
    ("arguments", "cause"), [((8,), "bytes 0 to 252 of 128"), ((2,), "no multiple of 4"), ((4, 64), "64 threads")]
)
def test_the_emulator_faults_where_a_gpu_may(arguments, cause):
    with pytest.raises(Fault, match=cause):
        swapped(*arguments)


@pytest.mark.parametrize("file", CUDA_TESTS)
def test_on_the_mock_driver(file, tmp_path):
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libcuda.so.1", HERE / "mock" / "driver.c", "-ldl"], check=True)
    Path("libcuda.so").symlink_to("libcuda.so.1")
    variables = {
        "LD_LIBRARY_PATH": str(tmp_path),
        "MOCK_CUDA_DEVICE": shlex.join([sys.executable, "-m", "tests.gpu.mock.device"]),
        "PYTHONPATH": str(HERE.parents[1]),
        "REQUIRED": "cuda",
    }
    command = [sys.executable, "-m", "pytest", HERE / file, "-m", "cuda and not hardware", "--basetemp=inner", "-q"]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout
