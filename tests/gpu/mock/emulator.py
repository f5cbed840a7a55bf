"""Runs a launch's PTX, many blocks at a time.

Threads at the same instruction run together, so a missing barrier or wait does not show.
"""

import functools
import math

from tests.gpu.mock import matrices, ptx  # noqa: F401
from tests.gpu.mock.scalars import INSTRUCTIONS
from tests.gpu.mock.threads import Fault, Threads

_THREADS_AT_ONCE = 2**14
_read = functools.lru_cache(256)(ptx.read)


def run(launch, heap):
    kernel, size = _read(launch.module, launch.name), math.prod(launch.block)
    required, most = (math.prod(kernel.directives.get(name, [size])) for name in ("reqntid", "maxntid"))
    if size != required or size > most:
        raise Fault(f"{kernel.name} cannot have {size} threads")
    blocks, step = range(math.prod(launch.grid)), max(1, _THREADS_AT_ONCE // size)
    for first in blocks[::step]:
        _finish(kernel, Threads(kernel, launch, blocks[first : first + step], heap))


def _finish(kernel, t):
    """Runs the threads that are furthest behind first, then those that wait for their warp, then for their block."""
    code, joins, groups = kernel.instructions, {*kernel.labels.values()}, {0: t.live}

    def patience(place):
        return (
            2
            if code[place].name in ("bar", "barrier") and not code[place].has("warp")
            else "sync" in code[place].modifiers
        )

    def send(place, threads):
        if threads.any():
            groups[place] = groups[place] | threads if place in groups else threads

    while groups:
        start = min(groups, key=lambda place: (patience(place), place))
        here = groups.pop(start)
        active = None if here.all() else here
        for place in range(start, len(code)):
            if place > start and groups and (place in joins or patience(place)):
                send(place, here)
                break
            i = code[place]
            chosen = here & t.read(i.guard, "pred") if i.guard else here
            if i.name in ("bra", "ret", "exit"):
                if i.name == "bra":
                    send(kernel.labels[i.operands[0]], chosen)
                send(place + 1, here & ~chosen)
                break
            if not i.guard or chosen.any():
                t.active = active if not i.guard else None if chosen.all() else chosen
                try:
                    INSTRUCTIONS[i.name](t, i)
                except Exception as error:
                    raise Fault(f"{kernel.name} fails at `{i.text}`: {error!r}") from error
