"""Defines the plugin's options. Most are tankrun's own flags, and some have the names that SHARK's test suite used."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest

from runner.core.options.table import FLAGS, Options
from runner.errors import RunnerError
from tank import argv as flag_syntax
from tank.errors import TankError
from tank.flags import Flag, Occurrences, boolean, settings_of, text

_DEVICES = ("cpu", "cuda", "vulkan")
_ENGINES = ("baseline", "native", "all")

# fmt: off
_KEPT = (
    "device", "onnx_bench", "num_iterations", "num_warmup_iterations", "dispatch_benchmarks_dir", "random_weights",
    "tank_url", "trust_remote", "trusted_key", "update_tank", "force_update_tank", "local_tank_cache", "catalogue",
)
# fmt: on
_RENAMED = {
    "tf32": "enable_tf32",
    "batchsize": "batch_size",
    "tank_prefix": "amdshark_prefix",
    "benchmark_dispatches": "dispatch_benchmarks",
}
_PASSED_ON = {name: name for name in _KEPT} | _RENAMED
_PATHS = ("dispatch_benchmarks_dir", "local_tank_cache")


def _engines(value: Any) -> str:
    if (word := str(value).lower() or "all") not in _ENGINES:
        raise ValueError(f"must be baseline, native or all, not {value!r}")
    return word


def _own(name: str, parse: Any, help: str, **details: Any) -> Flag:
    return Flag(parse, help, "pytest", name, variable="", **details)


_OWN = (
    _own("benchmark", _engines, "time PyTorch (baseline), tankrun (native) or all", words="|".join(_ENGINES)),
    _own("bench_json", text, "write the timings as `tankrun compare` reads them", metavar="FILE"),
    _own("save_repro", boolean, "save a reproducer of every model under reproducers/"),
    _own("save_fails", boolean, "save a reproducer of each model that fails"),
)
_FLAGS = (*(replace(FLAGS[flag], name=name, aliases=(flag,)) for name, flag in _PASSED_ON.items()), *_OWN)


@dataclass(frozen=True)
class Settings:
    folder: Path
    """Results go to this folder, in which pytest was started, even if a test changes directory."""
    devices: tuple[str, ...]
    batch_sizes: tuple[int, ...]
    flags: Mapping[str, Any]
    """This holds the other tankrun flags that were given, under tankrun's names for them."""
    benchmark: str | None = None
    bench_json: str | None = None
    save_repro: bool = False
    save_fails: bool = False


SETTINGS = pytest.StashKey[Settings]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tankrun")
    for flag in _FLAGS:
        metavar = "BOOL" if flag.is_switch else flag.metavar
        group.addoption(f"--{flag.name}", action="append", nargs="?", metavar=metavar, help=flag.help)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    """Keeps a bare --benchmark from taking the path after it, and redoes pytest's earlier search for the paths."""
    args[:] = flag_syntax.normalize(args, _FLAGS, aliases=True)
    early_config.known_args_namespace.file_or_dir = parser.parse_known_args(args).file_or_dir


def pytest_configure(config: pytest.Config) -> None:
    try:
        config.stash[SETTINGS] = settings = _read(config)
        if settings.benchmark and not hasattr(config, "workerinput"):
            from runner.core.interface import output_files
            from runner.perf.report import sheet

            sheet.checked(settings.folder / sheet.NAME)
            if settings.bench_json:
                output_files.checked(settings.folder / settings.bench_json, "--bench_json")
    except (ValueError, RunnerError, TankError) as error:
        raise pytest.UsageError(str(error)) from None


def _read(config: pytest.Config) -> Settings:
    given = {flag.name: Occurrences(values) for flag in _FLAGS if (values := config.getoption(flag.name))}
    devices, sizes = (_each(given.pop(name, []), name) for name in ("device", "batchsize"))
    values = settings_of([flag for flag in _FLAGS if flag.name in given], {}, given)
    folder = config.invocation_params.dir
    flags = {flag: values.pop(name) for name, flag in _PASSED_ON.items() if name in values}
    flags |= {name: str(folder / Path(flags[name]).expanduser()) for name in _PATHS if name in flags}
    for (one, other), is_given in Options(**flags).contradictions.items():
        if is_given:
            raise ValueError(f"{one} and {other} contradict each other.")
    if flags.get("onnx_bench") or "bench_json" in values:
        values.setdefault("benchmark", "all")
    return Settings(folder, devices or _DEVICES, sizes, flags, **values)


def _each(occurrences: list[str], name: str) -> tuple[Any, ...]:
    """Parses an option that takes several values, each of which gets a test of its own."""
    flag = next(flag for flag in _FLAGS if flag.name == name)
    words = itertools.chain(*(value.replace(",", " ").split() or [""] for value in occurrences))
    return tuple(dict.fromkeys(settings_of([flag], {}, {name: word})[name] for word in words))
