"""Declares the tank's flags."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tank import argv
from tank.errors import TankError
from tank.flags import boolean, by_flag, flag, flags_of, settings_of, text

TANK = "tank"

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def byte_count(value: Any) -> int:
    match = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]{1,9})?)\s*(?:([kmgt])(i?))?b?\s*", str(value).lower())
    if not match:
        raise ValueError(f"must be a size such as 500MB or 20GiB, not {value!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def duration(value: Any) -> float:
    match = re.fullmatch(r"\s*([0-9]{1,12}(?:\.[0-9]{1,9})?)\s*([smhdw])\s*", str(value).lower())
    if not match:
        raise ValueError(f"must be an age with its unit, such as 90s, 45m, 12h, 30d or 2w, not {value!r}")
    return float(match[1]) * _SECONDS[match[2]]


def _prefix(value: Any) -> str:
    parts = text(value).strip("/").split("/")
    if not all(re.fullmatch(r"\w[\w.+=@-]*", part) for part in parts):
        raise ValueError(f"must be a folder's name, such as nightly/2026-01, not {value!r}")
    return "/".join(parts)


@dataclass(frozen=True, kw_only=True)
class TankOptions:
    # fmt: off
    local_tank_cache: str | None = flag(
        None, text, "the folder of the local tank, which caches compiled models", TANK, metavar="DIR",
        aliases=("cache_dir",), variable="TANKRUN_CACHE", shared=True)
    offline: bool = flag(False, boolean, "never use the network or any remote tank", TANK)
    use_cached_model: bool = flag(False, boolean, "never compile; if the model is not cached, fail and say why", TANK)
    # `Config` reads TANKRUN_TANK_URL separately, because --trust_remote must not apply to remotes from there.
    tank_url: tuple[str, ...] = flag(
        (), text, "a remote tank to share compiled models through: gs://, http(s):// or a folder", TANK, metavar="URL",
        repeats="append", variable="")
    amdshark_prefix: str | None = flag(
        None, _prefix, "use the tank in this subfolder of each remote", TANK, metavar="FOLDER",
        aliases=("tank_prefix",), shared=True)
    update_tank: bool = flag(
        True, boolean, "fetch a named model again if the remote has a different version", TANK, shared=True)
    force_update_tank: bool = flag(
        False, boolean, "fetch from the remote even if there is a local copy", TANK, shared=True)
    trust_remote: bool = flag(
        False, boolean, "run code from the remotes given with --tank_url, even without a trusted signature", TANK,
        variable="")
    trusted_key: tuple[str, ...] = flag(
        (), text, "accept remote entries signed with this public key, given as text or as a file", TANK, metavar="KEY",
        repeats="append", variable="")
    signing_key: str | None = flag(None, text, "the private key that signs pushed entries", TANK, metavar="FILE")
    tank_credentials: str | None = flag(
        None, text, "for Google Cloud Storage: default, or a service account's key file (default: anonymous)", TANK,
        metavar="FILE")
    max_tank_size: int | None = flag(
        None, byte_count, "evict the least recently used entries beyond this size", TANK, metavar="SIZE")
    catalogue: tuple[str, ...] = flag(
        (), text, "a TOML file that gives names to your own models", TANK, metavar="FILE", repeats="append")
    tank_config: str | None = flag(
        None, text, "the TOML file that lists remote tanks and trusted keys", TANK, metavar="FILE",
        variable="TANKRUN_CONFIG")
    # fmt: on

    @property
    def contradictions(self) -> dict[tuple[str, str], object]:
        return {
            ("--force_update_tank", "--no-update_tank"): self.force_update_tank and not self.update_tank,
            ("--force_update_tank", "--offline"): self.force_update_tank and self.offline,
        }


def from_keywords(keywords: Mapping[str, Any]) -> TankOptions:
    """Returns the options. Keywords override the host program's command line, which overrides the environment."""
    flags = flags_of(TankOptions)
    # `runner.parser.args` may have been assigned to. Without it, the command line is all that there is.
    namespace = vars(sys.modules.get("runner.parser", sys)).get("args")
    shared = [item for item in flags.values() if item.shared]
    command_line = vars(namespace) if namespace is not None else argv.split(sys.argv[1:], shared)[0]
    try:
        given = {item.name: command_line.get(item.name) for item in shared}
        options = TankOptions(**settings_of(flags.values(), by_flag(keywords, flags.values()), given))
    except ValueError as error:
        raise TankError(str(error)) from None
    for (one, other), is_given in options.contradictions.items():
        if is_given:
            raise TankError(f"{one} and {other} contradict each other.\nGive only one of them.")
    return options
