"""Implements `tankrun doctor`, which checks the installation and lists the devices."""

from __future__ import annotations

import argparse
import os
import platform
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from runner.cli.command import Command, Report
from runner.codegen import iree_compile
from runner.core import toolchain
from runner.core.options.table import RUN, Options
from runner.core.targets import backends, cpu
from runner.core.targets.gpu import Gpu, NoDeviceError
from runner.errors import RunnerError, UsageError, install_command
from runner.perf.report import text
from runner.runtime import cores, devices
from runner.runtime.binding import iree
from tank import packages
from tank.errors import TankError
from tank.options import TANK
from tank.store import Store

_CORE = ("tankrun", "torch", "iree-base-compiler", "iree-base-runtime", "numpy")
_EXTRAS = {
    "triton": "cuda",
    "transformers": "hub",
    "diffusers": "diffusion",
    "distributed": "cluster",
    "onnx": "onnx",
    "onnxruntime": "peers",
    "onnxscript": "peers",
    "openvino": "peers",
}
_SAMPLE = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = arith.addf %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}"""


def _run(args: argparse.Namespace, options: Options) -> Report:
    store, level = Store(options.local_tank_cache), cpu.host_level()
    versions = {"python": platform.python_version(), **{name: toolchain.version(name) for name in (*_CORE, *_EXTRAS)}}
    checks = {
        "packages": _attempt(_check_packages),
        "compiler": _attempt(_check_compiler),
        "runtime": _attempt(lambda: devices.get(devices.DeviceSettings.choose(options, work=2**62))),
        "cache": _attempt(lambda: _check_cache(store)),
    }
    gpus, absent = _gpus()
    drivers = sorted(iree.HalDriver.query())
    existing = next(folder for folder in (store.root, *store.root.parents) if os.path.exists(folder))
    data = {
        "versions": versions,
        "processor": cpu.host_name(),
        "target": level and level.name,
        "usable_cores": cores.usable_cores(),
        "drivers": drivers,
        "devices": ["cpu", "cpu-task", "cpu-sync", *gpus],
        "gpus": {device: {"name": gpu.name, "target": gpu.target.name} for device, gpu in gpus.items()},
        "absent": absent,
        "cache_root": str(store.root),
        "cache_free_mb": shutil.disk_usage(existing).free // 2**20,
        "problems": {name: problem for name, problem in checks.items() if problem},
    }
    rows = [(name, version or _missing(name)) for name, version in versions.items()]
    rows += [
        ("processor", f"{cpu.host_name()}, {cores.usable_cores()} usable cores"),
        ("devices", "cpu, cpu-task, cpu-sync"),
        *((device, f"{gpu.name}, with the target {gpu.target.name}") for device, gpu in gpus.items()),
        *absent.items(),
        ("IREE's drivers", ", ".join(drivers)),
        ("cache", f"{store.root} ({data['cache_free_mb']} MB free)"),
        *((f"{name} check", problem.replace("\n", " ") if problem else "ok") for name, problem in checks.items()),
    ]
    return Report(text.table(rows), data, status=int(any(checks.values())))


def _gpus() -> tuple[dict[str, Gpu], dict[str, str]]:
    """Returns this machine's GPUs, keyed by their --device, and the reason for each back end that has none."""
    present, absent = dict[str, Gpu](), dict[str, str]()
    for backend, listed in backends.GPUS.items():
        try:
            present |= {f"{backend}:{gpu.index}": gpu for gpu in listed()}
        except NoDeviceError as error:
            absent[backend] = str(error).replace("\n", " ")
    return present, absent


def _missing(name: str) -> str:
    return f"not installed: {install_command(_EXTRAS[name])}" if name in _EXTRAS else "not installed"


def _attempt(check: Callable[[], object]) -> str | None:
    try:
        check()
    except (RunnerError, TankError, OSError) as error:
        return str(error)
    return None


def _check_packages() -> None:
    if missing := [name for name in ("torch", "iree-base-compiler") if not toolchain.version(name)]:
        raise UsageError(packages.how_to_install(missing[0], "Compiling"))
    if toolchain.version("iree-base-compiler") != toolchain.iree_version():
        raise UsageError("Compiling needs IREE's compiler at the runtime's version.\nInstall tankrun again.")


def _check_compiler() -> None:
    with tempfile.TemporaryDirectory() as folder:
        flags = iree_compile.resolve_target(None, ()).compiler_flags
        iree_compile.compile_module(_SAMPLE, flags, Path(folder, "sample.vmfb"), timeout_s=60)


def _check_cache(store: Store) -> None:
    with store.staging() as folder, store.writing():
        (folder / "sample").write_bytes(bytes(4096))


COMMAND = Command(
    summary="show the devices and versions, and what to install",
    example="tankrun doctor --json -",
    groups=(RUN, TANK),
    add_arguments=lambda parser: None,
    run=_run,
    operands="",
)
