"""Runs the cuda tests with no GPU: on IREE's real runtime, a mock of NVIDIA's driver, and Triton's interpreter."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_on_the_mock_driver(tmp_path):
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libcuda.so.1", HERE / "driver.c", "-ldl"], check=True)
    Path("libcuda.so").symlink_to("libcuda.so.1")
    variables = {
        "LD_LIBRARY_PATH": str(tmp_path),
        "MOCK_CUDA_INTERPRETER": shlex.join([sys.executable, str(HERE / "interpreter.py")]),
        "REQUIRED": "cuda",
    }
    files = HERE / "test_kernels.py", HERE / "test_cuda.py"
    command = [sys.executable, "-m", "pytest", *files, "-m", "cuda and not hardware", "--basetemp=inner", "-q"]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout
