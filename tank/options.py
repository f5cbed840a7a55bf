"""The tank's group of flags."""

from __future__ import annotations

from dataclasses import dataclass

from tank.flags import boolean, flag, text

TANK = "tank"


@dataclass(frozen=True, kw_only=True)
class TankOptions:
    local_tank_cache: str | None = flag(
        None,
        text,
        "the cache's root",
        TANK,
        metavar="DIR",
        aliases=("cache_dir",),
        variable="TANKRUN_CACHE",
        shared=True,
    )
    offline: bool = flag(False, boolean, "never use the network", TANK)
    tank_url: tuple[str, ...] = flag(
        (), text, "a remote tank: gs://, http(s):// or a folder", TANK, metavar="URL", repeats="append"
    )
    amdshark_prefix: str | None = flag(
        None, text, "a folder under the remote's root", TANK, metavar="FOLDER", aliases=("tank_prefix",), shared=True
    )
    update_tank: bool = flag(True, boolean, "refresh a named entry whose remote digest differs", TANK, shared=True)
    force_update_tank: bool = flag(False, boolean, "fetch again, whatever is local", TANK, shared=True)
    trust_remote: bool = flag(False, boolean, "trust the remotes on this command line", TANK, variable="")
    trusted_key: tuple[str, ...] = flag(
        (), text, "a public key whose signatures are trusted", TANK, metavar="KEY", repeats="append", variable=""
    )
