"""Checks and times tankrun on a host with an NVIDIA GPU. Each part can run alone, and ends within eight minutes.

Results are printed as they come, and added to results.jsonl. Exits 1 if an answer is wrong, a target is missed, a peer
fails, or a job fails or runs out of time.
"""

from __future__ import annotations

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

from gpu import scheduler
from gpu.parts import PARTS


def main() -> int:
    listing = "parts:\n" + "\n".join(f"  {name:14}{part.summary}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        "scripts/test-gpu", description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(PARTS), help="default: all, in this order")
    parser.add_argument("--only", nargs="+", default=[], metavar="WORD", help="words that a job's name must have")
    parser.add_argument("--output", type=Path, default="gpu-results", help="the folder for results.jsonl and log.txt")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)), help="jobs that run at once")
    parser.add_argument("--limit", type=float, metavar="SECONDS", help="each part's time, in place of its own limit")
    parser.add_argument("--small", action="store_true", help="a rehearsal, with tiny models, few calls and no targets")
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    chosen = {
        name: replace(PARTS[name], jobs=jobs, limit_s=args.limit or PARTS[name].limit_s)
        for name in args.parts
        if (jobs := [job for job in PARTS[name].jobs if all(word in job.name for word in args.only)])
    }
    if not chosen:
        parser.error(f"no job of {', '.join(args.parts)} has {' and '.join(args.only)} in its name")
    outcomes = [scheduler.run(name, part, args.output, args.workers, small=args.small) for name, part in chosen.items()]
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
