"""Reads a Profiler's configuration from YAML, TOML, JSON or a mapping."""

from __future__ import annotations

import dataclasses
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml

from runner.core.interface import textfiles
from runner.errors import UsageError, warn
from tank.flags import Parse, boolean, integer, nearest_flag, text

T = TypeVar("T")

MAX_BYTES = 2**20
ALL_RANKS = -1

_count = integer(0, 10**12)


def _setting(default: T, parse: Parse) -> T:
    field: T = dataclasses.field(default=default, metadata={"parse": parse})
    return field


def _one_of(*choices: str) -> Parse:
    def parse(value: Any) -> str:
        if not (matches := [choice for choice in choices if choice.lower() == str(value).strip().lower()]):
            raise ValueError(f"must be {' or '.join(choices)}, not {str(value)!r}")
        return matches[0]

    return parse


def _ranks(value: Any) -> tuple[int, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    if not items or any(isinstance(item, list | tuple | Mapping) for item in items):
        raise ValueError("must be a list of ranks, or [-1] for all")
    return tuple(map(integer(ALL_RANKS, 10**9), items))


@dataclass(frozen=True)
class StaticParam:
    level: str = _setting("level1", _one_of("level0", "level1", "level2"))
    with_stack: bool = _setting(False, boolean)
    with_memory: bool = _setting(False, boolean)
    record_shapes: bool = _setting(False, boolean)
    with_cpu: bool = _setting(False, boolean)
    save_path: str = _setting("./profiling", text)
    start_step: int = _setting(10, _count)
    end_step: int = _setting(11, _count)
    data_simplification: bool = _setting(False, boolean)
    analyse_flag: bool = _setting(True, boolean)
    aic_metrics_type: str = _setting("PipeUtilization", _one_of("PipeUtilization", "ArithmeticUtilization"))


@dataclass(frozen=True)
class TimeProfile:
    enable: bool = _setting(False, boolean)
    profile_type: str = _setting("static", _one_of("static"))
    ranks: tuple[int, ...] = _setting((0,), _ranks)
    static_param: StaticParam = StaticParam()


@dataclass(frozen=True)
class MemoryProfile:
    enable: bool = _setting(False, boolean)
    start_step: int = _setting(1, _count)
    end_step: int = _setting(2, _count)
    save_path: str = _setting("./memory_snapshot", text)
    dump_ranks: tuple[int, ...] = _setting((0,), _ranks)
    stacks: str = _setting("all", _one_of("python", "all"))
    max_entries: int | None = _setting(None, integer(1, 10**12))
    mem_info: bool = _setting(False, boolean)


@dataclass(frozen=True)
class ProfilerConfig:
    profile: TimeProfile = TimeProfile()
    memory_profile: MemoryProfile = MemoryProfile()


def read(source: str | os.PathLike[str] | Mapping[str, Any]) -> ProfilerConfig:
    if not isinstance(source, str | os.PathLike | Mapping):
        raise UsageError(f"A profile config is a path or a dict, not {type(source).__name__}.")
    name = "The profile config" if isinstance(source, Mapping) else f"The profile config {source}"
    try:
        document = source if isinstance(source, Mapping) else _parse(Path(source).expanduser())
        if isinstance(document, Mapping) and "tools" in document:
            if others := [str(key) for key in document if key != "tools"]:
                warn(f"{name} is read from its `tools` key alone, and not from {', '.join(others)}.")
            document = document["tools"]
        config = _convert(document, ProfilerConfig, "")
        for section, window in (("profile", config.profile.static_param), ("memory_profile", config.memory_profile)):
            if getattr(config, section).enable and window.end_step <= window.start_step:
                raise ValueError(
                    f"the window of `{section}` is empty: end_step {window.end_step} is exclusive, "
                    f"and must be above start_step {window.start_step}"
                )
    except ValueError as error:
        raise UsageError(f"{name} is not valid: {error}.") from error
    return config


def _parse(path: Path) -> Any:
    if (suffix := path.suffix.lower()) not in (".yaml", ".yml", ".toml", ".json"):
        raise ValueError("its name must end in .yaml, .yml, .toml or .json")
    content = textfiles.read(path, "profile config", MAX_BYTES)
    try:
        if suffix == ".json":
            return textfiles.parse_json(content)
        return tomllib.loads(content) if suffix == ".toml" else yaml.load(content, _Loader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).replace('in "<unicode string>", ', "at ").split())) from error
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


class _Loader(yaml.SafeLoader):
    """Leaves numbers and words as they were written, where YAML would take 010 for 8, and 1:30 for 90."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        textfiles.without_repeats((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)


for _tag in ("int", "float", "bool", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_scalar)  # type: ignore[type-var]


def _convert(document: Any, kind: type[T], place: str) -> T:
    if not isinstance(document, Mapping):
        raise ValueError(f"{f'`{place[:-1]}`' if place else 'it'} must be a table of keys and values")
    fields, settings = {field.name: field for field in dataclasses.fields(kind)}, {}  # type: ignore[arg-type]
    for key, value in document.items():
        if (place, key) == ("profile.", "dynamic_param"):
            warn("`profile.dynamic_param` has no effect: the only profile_type is static.")
        elif key not in fields:
            hint = f" (did you mean `{nearest}`?)" if (nearest := nearest_flag(str(key), fields)) else ""
            raise ValueError(f"there is no key `{place}{key}`{hint}. The keys there are {', '.join(fields)}")
        elif value is not None:
            settings[key] = _value(value, fields[key], f"{place}{key}")
    return kind(**settings)


def _value(value: Any, field: dataclasses.Field[Any], place: str) -> Any:
    if "parse" not in field.metadata:
        return _convert(value, type(field.default), f"{place}.")
    try:
        # Check this before any message quotes the value, since YAML's aliases can make a short file an immense one.
        if isinstance(value, list | tuple | Mapping) and field.metadata["parse"] is not _ranks:
            raise ValueError("must be a single value")
        return field.metadata["parse"](value)
    except ValueError as error:
        raise ValueError(f"`{place}` {error}") from None
