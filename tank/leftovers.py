"""Names temporary files after the process that makes them, and clears those that a killed process has left."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import secrets
import shutil
import time
from pathlib import Path

ABANDONED_AFTER_S = 24 * 3600
"""Another machine's folder counts as abandoned only at this age, since writing its files does not change its mtime."""

_FILE_ABANDONED_AFTER_S = 3600
_PARTIAL = re.compile(r"\.([0-9a-f]{32})\.partial")


def unique_name() -> str:
    """Returns 32 hexadecimal digits: 10 for this machine, 6 for this process's id, and 16 random ones."""
    return f"{_machine()}{os.getpid():06x}{secrets.token_hex(8)}"


def is_abandoned(path: Path, name: str, after_s: float) -> bool:
    """Returns whether the process that chose the `unique_name` has ended, or the path is older than `after_s`."""
    if name.startswith(_machine()):
        try:
            os.kill(int(name[10:16], 16), 0)  # This sends no signal, and only asks whether the process exists.
        except ProcessLookupError:
            return True
        except PermissionError:
            pass
    return path.stat().st_mtime < time.time() - after_s


def clear(folder: Path) -> None:
    """Removes the abandoned `.partial` files and folders that are directly in a folder, as far as it may."""
    with contextlib.suppress(OSError):
        for match in filter(None, map(_PARTIAL.fullmatch, os.listdir(folder))):
            with contextlib.suppress(OSError):
                if (path := folder / match[0]).is_dir():
                    if is_abandoned(path, match[1], ABANDONED_AFTER_S):
                        shutil.rmtree(path)
                elif is_abandoned(path, match[1], _FILE_ABANDONED_AFTER_S):
                    path.unlink()


def clear_under(*folders: Path) -> None:
    """Removes abandoned `.partial` files and folders at every depth."""
    for folder in folders:
        for parent, _, _ in os.walk(folder):
            clear(Path(parent))


def is_partial(name: str) -> bool:
    return bool(_PARTIAL.fullmatch(name))


@functools.cache
def _machine() -> str:
    """Identifies the processes whose ids we can look up: those of this host, this boot and this container."""
    try:
        identity = os.uname(), Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")
    except OSError:
        return secrets.token_hex(5)  # No other process shares this, so only age clears what we leave.
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:10]
