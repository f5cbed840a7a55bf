"""Times the tank: a 1 GB pull over loopback beside curl, and a cache hit among 10,000 entries.

    .venv/bin/python scripts/transfer.py

Needs Linux, curl, openssl and 3 GB in TMPDIR. Exits 1 if a figure is past its limit.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from runner.perf.report.text import table
from tank import Tank, TankWarning
from tank.manifest import Key, Manifest
from tank.store import Store

SIZE, ENTRIES, ROUNDS = 10**9, 10_000, 7
KEY = Key("model", {"name": "large"})


class Files(SimpleHTTPRequestHandler):
    def copyfile(self, source: Any, outputfile: Any) -> None:
        self.connection.sendfile(source)  # With sendfile, the server limits neither client.

    def log_message(self, *_: Any) -> None:
        pass


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def fill(root: Path) -> Manifest:
    store = Store(root)
    with store.staging() as folder:
        with (folder / "weights").open("wb") as file:
            file.writelines(os.urandom(10**6) for _ in range(SIZE // 10**6))
        return store.put(KEY, {"weights.bin": folder / "weights"}, {}).manifest


def run(command: list[str], folder: Path) -> tuple[float, float]:
    """Runs a command in an empty folder, once the disk is idle. Returns its seconds and its peak MB."""
    folder.mkdir()
    os.sync()
    start = time.perf_counter()
    child = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, child.returncode, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    if child.returncode:
        sys.exit(f"{command[0]} failed")
    shutil.rmtree(folder)
    return seconds, usage.ru_maxrss / 1000


def hit_ms(root: Path) -> float:
    def once() -> float:
        start = time.perf_counter()
        assert Store(root).get(KEY)
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(200)) * 1e3


def main() -> int:
    warnings.simplefilter("ignore", TankWarning)  # The push is unsigned.
    with tempfile.TemporaryDirectory() as scratch:
        source, remote, work = (Path(scratch, name) for name in ("source", "remote", "work"))
        manifest = fill(source)
        Tank(source).push(remote)
        with serving(remote) as url:
            pipe = f"curl -sf {url}/{manifest.files['weights.bin'].address} | tee copy | openssl sha256"
            tankrun = str(Path(sys.executable).with_name("tankrun"))
            pull = [tankrun, "tank", "pull", url, "--trust_remote", "--cache-dir", "cache"]
            rounds = [(run(["sh", "-c", pipe], work), run(pull, work)) for _ in range(ROUNDS)]
        alone = hit_ms(source)
        for number in range(ENTRIES):
            other = replace(manifest, key=Key("model", {"name": number}))
            (path := Store(source).path_of(other)).parent.mkdir()
            path.write_bytes(other.encode())
        crowded = hit_ms(source)

    ratio, peak = statistics.median(curl[0] / ours[0] for curl, ours in rounds), max(ours[1] for _, ours in rounds)
    medians_s = [statistics.median(seconds for seconds, _ in runs) for runs in zip(*rounds, strict=True)]
    speeds = [f"{SIZE / 1e6 / seconds:.0f} MB/s" for seconds in medians_s]
    rows = [
        ("", "measured", "limit"),
        ("curl | tee | openssl sha256", speeds[0], ""),
        ("tankrun tank pull, whole process", speeds[1], ""),
        ("its speed over curl's", f"{ratio:.2f}x", "0.7x"),
        ("its peak memory", f"{peak:.0f} MB", "150 MB"),
        ("a hit on the 1 GB entry", f"{alone:.2f} ms", "20 ms"),
        (f"the same among {ENTRIES:,} entries", f"{crowded:.2f} ms", "20 ms"),
    ]
    print(table(rows))
    return int(ratio < 0.7 or peak >= 150 or max(alone, crowded) >= 20)


if __name__ == "__main__":
    sys.exit(main())
