"""Compiles the Triton program for each kernel key, and wraps its PTX in an IREE executable."""

from __future__ import annotations

import json
import re
import subprocess
from collections.abc import Mapping

import msgspec

from runner.codegen.kernels.cuda import launches
from runner.codegen.kernels.cuda.launch import Launch, Ptx, PtxRequest
from runner.codegen.kernels.executable import Executable, KernelKey
from runner.codegen.kernels.formulas import Formulas
from runner.core import process
from runner.core.interface.sizes import names_in
from runner.core.schedules import Knobs
from runner.core.targets.cuda import CudaTarget
from runner.errors import BuildError
from runner.graph.sizes import Size

_COMPILER = "runner.codegen.kernels.cuda.ptx"
_SECONDS_EACH = 120


def generate(names: Mapping[KernelKey, str], target: CudaTarget) -> dict[KernelKey, Executable]:
    launched = {key: launches.of(key, target, Knobs(key.config)) for key in names}
    request = PtxRequest(target.capability, target.shared_bytes, {names[key]: own[0] for key, own in launched.items()})
    compiled = _compile(request) if names else {}
    return {key: _executable(name, *launched[key], compiled[name]) for key, name in names.items()}


def _compile(request: PtxRequest) -> dict[str, Ptx]:
    """Runs Triton's compiler in a child process, since it brings an LLVM of its own and may crash in it."""
    try:
        outcome = process.run(process.python(_COMPILER), request.encode(), _SECONDS_EACH * len(request.launches))
    except subprocess.TimeoutExpired:
        raise BuildError("Triton's compiler did not finish") from None
    if outcome.status:
        causes = re.findall(r"^[\w.]*Error\b.*", outcome.stderr, re.MULTILINE) or [outcome.stderr.strip()]
        raise BuildError(f"Triton's compiler failed: {outcome.crash or causes[0][:400]}")
    return msgspec.convert(json.loads(outcome.stdout.rpartition("\n")[2]), dict[str, Ptx])


def _executable(name: str, launch: Launch, programs: Size, ptx: Ptx) -> Executable:
    """Wraps the PTX. IREE passes pointers and then 32-bit constants, so Triton's unread last pointers get zeros."""
    formulas, grid = launch.formulas, Formulas()
    (parameters,) = re.findall(r"\.entry \w+\(([^)]*)\)", ptx.text)
    constants = (*formulas, *["0"] * (parameters.count(".param") - len(launch.elements) - len(formulas)))
    one, count = (grid.compute(str(size))[0] for size in (1, programs))
    dimensions = tuple(sorted(grid.dimensions.union(*map(names_in, formulas))))
    workload = "".join(f", %{dimension}: index" for dimension in dimensions)
    bindings = ["#hal.pipeline.binding<storage_buffer, ReadOnly>"] * (len(launch.elements) - 1)
    layout = f"constants = {len(constants)}, bindings = [{', '.join(bindings)}, #hal.pipeline.binding<storage_buffer>]"
    data = f'dense<"0x{ptx.text.encode().hex()}"> : vector<{len(ptx.text.encode())}xi8>'
    lines = "\n".join(f"    {line}" for line in grid.lines)
    text = f"""hal.executable.source private @{name} <objects = <{{
  #hal.executable.target<"cuda", "cuda-nvptx-fb"> = [#hal.executable.object<{{path = "{name}.ptx", data = {data}}}>]
}}>> {{
  hal.executable.export public @{name} ordinal(0) layout(#hal.pipeline.layout<{layout}>)
      count(%device: !hal.device{workload}) -> (index, index, index) {{
{lines}
    hal.return {count}, {one}, {one} : index, index, index
  }} <workgroup_size = [{32 * launch.warps} : index, 1 : index, 1 : index], workgroup_local_memory = {ptx.shared_bytes}>
}}
"""
    return Executable(name, text, dimensions, constants)
