"""Times whole generations, and the tokens within them. Every engine makes the same number of tokens, greedily."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.core.interface.arrays import Array
from runner.core.options.table import Options
from runner.errors import warn
from runner.runtime.generation import loop, settings
from runner.runtime.generation.decoder import ENCODE, Functions
from runner.runtime.loaded import LoadedModel

_USUAL_NEW_TOKENS = 64
# A decoder's own prompt, after an encoder, has at most this many tokens.
_DECODER_PROMPT = 4


@dataclass
class Stopwatch:
    """Notes when each token of each generation arrives. It is a streamer, as transformers defines one."""

    runs: list[list[float]] = field(default_factory=list)
    """Each run has the time of its start, of its prompt, and then of each new token."""

    def start(self) -> None:
        self.runs.append([time.perf_counter()])

    def put(self, tokens: object) -> None:
        self.runs[-1].append(time.perf_counter())

    def end(self) -> None:
        """Does nothing, since the last token has been noted."""

    def elapsed_ms(self) -> float:
        return 1e3 * (time.perf_counter() - self.runs[-1][0])

    @property
    def first_token_ms(self) -> float:
        return 1e3 * statistics.median(times[2] - times[0] for times in self.runs)

    @property
    def tokens_per_s(self) -> float | None:
        """Returns the rate of each sequence's tokens after its first, or None if there were none."""
        rates = [(len(times) - 3) / (times[-1] - times[2]) for times in self.runs if len(times) > 3]
        return statistics.median(rates) if rates else None


def request(model: LoadedModel, inputs: Sequence[Array], options: Options) -> tuple[dict[str, Array], dict[str, Any]]:
    """Returns the tensors and the options of the call of `generate` that is timed. The inputs are its prompt."""
    assert model.description.checkpoint
    tensors = {spec.name: array for spec, array in zip(model.signature.inputs, inputs, strict=True)}
    prompt = _DECODER_PROMPT if ENCODE in model.signature.functions else tensors["input_ids"].shape[1]
    tensors.pop("decoder_input_ids", None)
    count = options.max_new_tokens or max(1, min(_USUAL_NEW_TOKENS, model.description.checkpoint.max_length - prompt))
    if not options.max_new_tokens and count < _USUAL_NEW_TOKENS:
        warn(f"Only {count} new tokens are timed, because the model's max_length leaves no room for more.")
    return tensors, {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "num_beams": 1}


def call_of(
    model: LoadedModel, inputs: Sequence[Array], options: Options, watch: Stopwatch, functions: Functions | None = None
) -> Callable[[], Array]:
    """Returns a function that generates with the compiled model, or with `functions` that stand in for its session."""
    (tensors, given), checkpoint = request(model, inputs, options), model.description.checkpoint
    assert checkpoint
    chosen = settings.settings_for(checkpoint, given)
    generate = functools.partial(
        loop.generate, functions or model.session, tensors, chosen, given, checkpoint.max_length
    )

    def call() -> Array:
        watch.start()
        return generate(watch.put)

    return call


def last_call(
    model: LoadedModel, inputs: Sequence[Array], options: Options
) -> tuple[str, list[Array], Callable[[], Any]]:
    """Generates, and returns the last function's name, all of its inputs, and a way to repeat that call."""
    session, noted = model.session, list[Any]()

    class Noting:
        signature, upload = session.signature, staticmethod(session.upload)

        def call(self, name: str, arrays: Sequence[Any], state: dict[str, Any]) -> list[Any]:
            noted[:] = name, arrays, state
            return session.call(name, arrays, state)

    call_of(model, inputs, options, Stopwatch(), Noting())()
    name, arrays, state = noted
    held = [state[key].numpy() for key in session.functions[name].state_inputs]
    return name, [*arrays, *held], functools.partial(session.call, name, arrays, state)
