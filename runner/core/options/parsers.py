"""Parses the flags whose values have a grammar of their own."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from runner.core.interface.dtypes import NAMES

_DTYPE_SPELLINGS = {
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("i64", "long"), "int64"),
    "bf16": "bfloat16",
    "fp8": "float8",
    "i32": "int32",
}
_PRECISIONS = ("float32", "float16", "bfloat16", "int16", "int8", "int4", "float8")
_METRICS = ("l2", "cosine", "top1", "kl")
_TASKS = ("forward", "generate")
_MODES = ("export_aoti", "compile", "disabled")


@dataclass(frozen=True)
class InputShape:
    name: str | None
    shape: tuple[int, ...]
    dtype: str | None


def device(value: Any) -> str:
    name = str(value).strip().lower()
    if name in ("cpu", "cpu-task", "cpu-sync"):
        return name
    if not (match := re.fullmatch(r"(cuda|vulkan)(?::(?://)?([0-9]{1,4}))?", name)):
        raise ValueError(f"must be cpu, cpu-task, cpu-sync, cuda[:N] or vulkan[:N], not {value!r}")
    return f"{match[1]}:{int(match[2])}" if match[2] else match[1]


def backend_of(device: str) -> str:
    return re.split("[-:]", device)[0]


def index_of(device: str) -> int | None:
    return int(index) if (index := device.partition(":")[2]) else None


def precision(value: Any) -> str:
    name, choices = _dtype_name(value), _listed(_PRECISIONS)
    if name in ("int32", "int64"):
        raise ValueError(f"cannot be {name}: there is no {name} arithmetic to convert a model to. Use {choices}")
    if name not in _PRECISIONS:
        raise ValueError(f"must be {choices}, not {value!r}")
    return name


def task(value: Any) -> str:
    if (name := str(value).strip().lower()) not in _TASKS:
        raise ValueError(f"must be {_listed(_TASKS)}, not {value!r}")
    return name


def mode(value: Any) -> str:
    if (name := str(value).strip().lower().replace("-", "_")) not in _MODES:
        raise ValueError(f"must be {_listed(_MODES)}, not {value!r}")
    return name


def ranges(value: Any) -> str:
    if (name := str(value).strip().lower()) not in ("dynamic", "calibrated"):
        raise ValueError(f"must be dynamic or calibrated, not {value!r}")
    return name


def metric(value: Any) -> str:
    if (name := str(value).strip().lower()) not in _METRICS:
        raise ValueError(f"must be {_listed(_METRICS)}, not {value!r}")
    return name


def input_shape(value: Any) -> InputShape:
    if isinstance(value, InputShape):
        return value
    spelling = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    match = re.fullmatch(r"\s*(?:([^=]+?)\s*=)?\s*[\[(]?([0-9\s,xX×]*)[\])]?\s*(?::\s*([\w.]+))?\s*", spelling)
    sizes = re.split(r"\s*[,xX×]\s*|\s+", match[2].strip().removesuffix(",")) if match else [""]
    if not match or not all(size.isdigit() and len(size) < 19 and int(size) > 0 for size in sizes):
        raise ValueError(f"must look like 1,128 or 1x128 or name=1,128:int64, with sizes from 1 up, not {value!r}")
    dtype = match[3] and _dtype_name(match[3])
    if dtype and dtype not in NAMES:
        raise ValueError(f"has the unknown dtype {match[3]!r}. Use {_listed(NAMES)}")
    return InputShape(match[1], tuple(map(int, sizes)), dtype)


def allocators(value: Any) -> list[str]:
    names = [word.lower() for word in _words(value)]
    if not set(names) <= {"debug", "caching"}:
        raise ValueError(f"takes any of debug and caching, not {value!r}")
    return names


def dispatch_selection(value: Any) -> str | None:
    """Returns `all`, None, or the sorted indices joined by commas."""
    words = [word.lower() for word in _words(value)]
    if words in (["all"], ["none"]):
        return "all" if words == ["all"] else None
    if not words or not all(re.fullmatch(r"[0-9]{1,9}", word) for word in words):
        raise ValueError(f"must be All, None, or indices such as 0,2, not {value!r}")
    return ",".join(map(str, sorted(set(map(int, words)))))


def scheduler(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"(tcp|tls)://[^/\s]+:\d{1,5}/?", value):
        raise ValueError(f"must be an address like tcp://host:8786, not {value!r}")
    return value


def _words(value: Any) -> list[str]:
    spelling = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return spelling.replace(",", " ").split()


def _dtype_name(value: Any) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    return _DTYPE_SPELLINGS.get(name, name)


def _listed(names: tuple[str, ...]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}"
