"""Investigates why stock IREE gets two padded convolutions wrong on an H100's Vulkan, and right on llvmpipe.

Each program is called 100 times in four ways: with IREE's SPIR-V header or the corrected one, and on the compute-only
queue or the general one. It is also run once by iree-run-module, which leaves none of tankrun's code in the way.

| wrong in                               | points to                                                        |
| only `pad-alone` and `padded-convs`    | a race between the fill of the padding and the next dispatch     |
| the compute-only queue alone           | that queue; --vulkan_dedicated_compute_queue=false is the remedy |
| IREE's header alone                    | the invalid SPIR-V, which tankrun corrects                       |
| `convs`, but not `conv-3x3`            | the barrier between two dispatches                               |
| `conv-3x3`, but not `conv-1x1`         | the driver's compiler, on IREE's nested loops                    |
"""

from __future__ import annotations

import itertools
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpu.context import Context
from runner.codegen import spirv
from runner.core import toolchain
from runner.core.interface.arrays import Array
from runner.core.options.table import Options
from runner.core.targets import backends
from runner.runtime import devices, transfers
from runner.runtime.binding import iree
from runner.runtime.verify.compare import compare


@dataclass(frozen=True)
class Pad:
    width: int
    by_gather: bool = False
    """IREE pads by filling a buffer and then copying into it. A gather does it in one dispatch, with no fill."""


@dataclass(frozen=True)
class Conv:
    """Stands for a convolution with 64 filters and no padding, followed by a bias and a ReLU."""

    size: int
    stride: int = 1


PROGRAMS: dict[str, Sequence[Pad | Conv]] = {
    "padded-convs": [Pad(3), Conv(7, 2), Pad(1), Conv(3)],
    "pad-alone": [Pad(3)],
    "convs": [Conv(7, 2), Conv(3)],
    "convs-padded-by-gather": [Pad(3, by_gather=True), Conv(7, 2), Pad(1, by_gather=True), Conv(3)],
    "conv-3x3": [Conv(3)],
    "conv-1x1": [Conv(1)],
}
_FILTERS = 64
_PARALLEL = '["parallel", "parallel", "parallel", "parallel"]'
_EACH = "affine_map<(n, c, h, w) -> (n, c, h, w)>"


def experiment(context: Context, name: str) -> None:
    side, rng = 20 if context.small else 224, np.random.default_rng(0)
    # The inputs alternate, so that no call finds its answer left over from the last.
    images = list(rng.standard_normal((2, 1, 3, side, side), np.float32))
    mlir, weights, expected = program(PROGRAMS[name], images, rng)
    stock, corrected = _compile(mlir), Path("corrected.vmfb")
    shutil.copy(stock, corrected)
    spirv.correct_versions(corrected)

    with context.alone():
        once = _run_stock_tool(stock, [images[0], *weights])
        context.report(f"iree-run-module: {summary([once], expected)}", ok=None)
        for path, is_dedicated in itertools.product((stock, corrected), (True, False)):
            call = _load(path, f"--vulkan_dedicated_compute_queue={str(is_dedicated).lower()}")
            results = [call([images[n % 2], *weights]) for n in range(context.calls)]
            way = f"{path.stem} header, {'compute-only' if is_dedicated else 'general'} queue"
            context.report(f"{way}: {summary(results, expected)}", ok=None)


def program(
    layers: Sequence[Pad | Conv], images: Sequence[Array], rng: np.random.Generator
) -> tuple[str, list[Array], list[Array]]:
    """Returns the layers as MLIR, the weights that it takes after the image, and NumPy's result for each image."""
    values, weights, body = np.concatenate(images), list[Array](), list[str]()
    for n, layer in enumerate(layers):
        source = _type(values[:1])
        if isinstance(layer, Pad):
            values = np.pad(values, [(0, 0), (0, 0), (layer.width,) * 2, (layer.width,) * 2])
            body.append(_pad(n, layer, source, _type(values[:1]), values.shape[2]))
            continue
        filters = rng.standard_normal((_FILTERS, values.shape[1], layer.size, layer.size), np.float32)
        weights += [filters, bias := rng.standard_normal(_FILTERS, np.float32)]
        windows = np.lib.stride_tricks.sliding_window_view(values, filters.shape[2:], (2, 3))
        strided = windows[:, :, :: layer.stride, :: layer.stride]
        convolved = np.einsum("nchwij,fcij->nfhw", strided, filters, optimize=True)
        values = np.maximum(convolved + bias[:, None, None], 0)
        body.append(_conv(n, layer, len(weights) - 2, source, _type(filters), _type(values[:1])))
    arguments = ", ".join([f"%x0: {_type(images[0])}", *(f"%w{n}: {_type(own)}" for n, own in enumerate(weights))])
    result = _type(values[:1])
    mlir = f"""func.func @main({arguments}) -> {result} {{
      %zero = arith.constant 0.0 : f32 {"".join(body)}
      return %x{len(layers)} : {result}
    }}"""
    return mlir, weights, np.split(values, len(images))


def summary(results: Sequence[Array], expected: Sequence[Array]) -> str:
    """Says how many calls were wrong, and where and how the first of them was. A late fill would leave zeros."""
    pairs = zip(results, itertools.cycle(expected))
    wrong = [(ours, theirs) for ours, theirs in pairs if not compare("", ours, theirs).passed]
    text = f"{len(wrong)} of {len(results)} calls wrong"
    if not wrong:
        return text
    ours, theirs = wrong[0]
    differs = ~np.isclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())
    return (
        f"{text}, in {len({result.tobytes() for result, _ in wrong})} ways; in the first, {differs.mean():.1%} of the "
        f"elements, of which {np.mean(ours[differs] == 0):.0%} are zero and "
        f"{differs[:, :, 3:-3, 3:-3].sum() / differs.sum():.0%} are away from the border"
    )


def _pad(n: int, layer: Pad, source: str, result: str, side: int) -> str:
    width = layer.width
    if not layer.by_gather:
        return f"""
      %x{n + 1} = tensor.pad %x{n} low[0, 0, {width}, {width}] high[0, 0, {width}, {width}] {{
      ^bb0(%n: index, %c: index, %h: index, %w: index):
        tensor.yield %zero : f32
      }} : {source} to {result}"""
    axes = "".join(
        f"""
        %{axis} = linalg.index {position} : index
        %{axis}_shifted = arith.subi %{axis}, %width : index
        %{axis}_raised = arith.maxsi %{axis}_shifted, %first : index
        %{axis}_clamped = arith.minsi %{axis}_raised, %last : index
        %{axis}_inside = arith.cmpi eq, %{axis}_clamped, %{axis}_shifted : index"""
        for position, axis in ((2, "h"), (3, "w"))
    )
    return f"""
      %empty{n} = tensor.empty() : {result}
      %x{n + 1} = linalg.generic {{indexing_maps = [{_EACH}], iterator_types = {_PARALLEL}}}
        outs(%empty{n} : {result}) {{
      ^bb0(%out: f32):
        %width = arith.constant {width} : index
        %first = arith.constant 0 : index
        %last = arith.constant {side - 2 * width - 1} : index
        %c = linalg.index 1 : index {axes}
        %inside = arith.andi %h_inside, %w_inside : i1
        %pixel = tensor.extract %x{n}[%first, %c, %h_clamped, %w_clamped] : {source}
        %padded = arith.select %inside, %pixel, %zero : f32
        linalg.yield %padded : f32
      }} -> {result}"""


def _conv(n: int, layer: Conv, weight: int, source: str, filters: str, result: str) -> str:
    return f"""
      %empty{n} = tensor.empty() : {result}
      %biases{n} = linalg.broadcast ins(%w{weight + 1} : tensor<{_FILTERS}xf32>) outs(%empty{n} : {result})
        dimensions = [0, 2, 3]
      %sums{n} = linalg.conv_2d_nchw_fchw {{strides = dense<{layer.stride}> : tensor<2xi64>}}
        ins(%x{n}, %w{weight} : {source}, {filters}) outs(%biases{n} : {result}) -> {result}
      %zeros{n} = tensor.splat %zero : {result}
      %x{n + 1} = arith.maximumf %sums{n}, %zeros{n} : {result}"""


def _type(array: Array) -> str:
    return f"tensor<{'x'.join(map(str, array.shape))}xf32>"


def _compile(mlir: str) -> Path:
    """Calls the compiler directly, since tankrun's own way of calling it corrects the shaders."""
    flags = backends.find_gpu("vulkan", None).target.compiler_flags
    command = [str(toolchain.compiler_tool("iree-compile")), "-", *flags, "-o", "stock.vmfb"]
    subprocess.run(command, input=mlir, text=True, check=True)
    return Path("stock.vmfb")


def _settings(*flags: str) -> devices.DeviceSettings:
    return devices.DeviceSettings.choose(Options(device="vulkan", additional_runtime_args=flags), devices.UNKNOWN_WORK)


def _run_stock_tool(path: Path, inputs: Sequence[Array]) -> Array:
    for n, array in enumerate(inputs):
        np.save(f"{n}.npy", array)
    command = [str(toolchain.runtime_tool("iree-run-module")), f"--device={_settings().uri}", f"--module={path}"]
    files = [*(f"--input=@{n}.npy" for n in range(len(inputs))), "--output=@result.npy"]
    subprocess.run([*command, *files], stdout=subprocess.DEVNULL, check=True)
    result: Array = np.load("result.npy")
    return result


def _load(path: Path, flag: str) -> Callable[[Sequence[Array]], Array]:
    instance, device = devices.vm_instance(), devices.get(_settings(flag))
    module, copies = iree.VmModule.copy_buffer(instance, path.read_bytes()), transfers.CopyTransfer(device)
    vm = iree.VmContext(instance, [iree.create_hal_module(instance, device), module])

    def call(inputs: Sequence[Array]) -> Array:
        arguments, results = iree.VmVariantList(len(inputs)), iree.VmVariantList(1)
        for array in inputs:
            arguments.push_ref(iree.HalBufferView(copies.send(array), array.shape, iree.HalElementType.FLOAT_32).ref)
        vm.invoke(module.lookup_function("main"), arguments, results)
        return copies.receive(results.get_as_object(0, iree.HalBufferView), np.dtype(np.float32))

    return call
