"""Runs as the child process that compiles launches to PTX. It needs no GPU."""

from __future__ import annotations

import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from runner.codegen.kernels.cuda.launch import LAUNCH_COMMENT, Dynamic, Launch, Pointer, Ptx, PtxRequest

_DIVISIBLE_BY_16 = [["tt.divisibility", 16]]
# A driver refuses PTX that is newer than itself, and Triton would write the newest that it knows. Version 8.0, of
# driver 525, is the first with Hopper's wgmma. Triton runs ptxas on the result, which rejects any later instruction.
_PTX_VERSION = 80


def main() -> None:
    os.environ |= {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}  # Line info would hold our path.
    request = msgspec.convert(json.load(sys.stdin), PtxRequest)
    import runner.codegen.kernels.cuda.programs  # noqa: F401

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        compiled = pool.map(lambda name: _compile(name, request), request.launches)
        print(f"\n{msgspec.json.encode(dict(zip(request.launches, compiled, strict=True))).decode()}", end="")


def _compile(name: str, request: PtxRequest) -> Ptx:
    """Compiles one launch, with fewer pipeline stages if that is needed to fit the GPU's shared memory."""
    import triton
    from triton.backends.compiler import GPUTarget

    launch = request.launches[name]
    for stages in range(launch.stages, 0, -1):
        options = {"num_warps": launch.warps, "num_stages": stages, "ptx_version": _PTX_VERSION}
        kernel = triton.compile(_source(launch), GPUTarget("cuda", request.capability, 32), options)
        if kernel.metadata.shared <= request.shared_bytes:
            break
    else:
        sys.exit(f"{name} needs {kernel.metadata.shared} bytes of shared memory, and has {request.shared_bytes}")
    if kernel.metadata.global_scratch_size or kernel.metadata.profile_scratch_size:
        sys.exit(f"{name} needs scratch memory, which IREE cannot give it")
    text = re.sub(rf"\b{launch.program}(?=\b|_param_)", name, re.sub(r"[ \t]*//.*", "", kernel.asm["ptx"]))
    return Ptx(f"{text}\n{LAUNCH_COMMENT}{json.dumps(msgspec.to_builtins(launch))}\n", kernel.metadata.shared)


def _source(launch: Launch) -> Any:
    from triton.compiler import ASTSource

    from runner.codegen.kernels.cuda import programs

    constants, attributes = {}, {}

    def declare(path: tuple[int, ...], value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(declare((*path, n), item) for n, item in enumerate(value))
        if not isinstance(value, Pointer | Dynamic):
            constants[path] = value
            return "constexpr"
        if value.is_multiple_of_16 if isinstance(value, Dynamic) else launch.is_aligned:
            attributes[path] = _DIVISIBLE_BY_16
        return "i32" if isinstance(value, Dynamic) else f"*{value.element}"

    program, arguments = programs.BY_NAME[launch.program], launch.arguments()
    assert list(arguments) == program.arg_names
    signature = {name: declare((position,), value) for position, (name, value) in enumerate(arguments.items())}
    return ASTSource(program, signature, constants, attributes)
