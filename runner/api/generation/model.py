"""Defines the compiled model that `task="generate"` gives."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from runner.api.generation import inputs as checks
from runner.core import toolchain
from runner.core.interface.arrays import is_torch, to_torch
from runner.core.interface.signature import by_name
from runner.core.interface.tree import Outputs
from runner.errors import UsageError
from runner.runtime.generation import loop, settings, speech
from runner.runtime.generation.decoder import ENCODE, Decoder, encode
from runner.runtime.loaded import LoadedModel
from runner.runtime.model import CompiledModel


class GeneratingModel(CompiledModel):
    """A model that was compiled with `task="generate"`. Several threads may generate with it at once.

    Attributes:
        max_length: A prompt and its continuation may have this many tokens together.
        device: Tokens are chosen on the host, so this is "cpu" wherever the model runs.
    """

    device = "cpu"

    def __init__(self, loaded: LoadedModel) -> None:
        super().__init__(loaded)
        assert loaded.description.checkpoint
        self._checkpoint, self._encoder = loaded.description.checkpoint, loaded.signature.functions.get(ENCODE)
        self._main = loaded.signature.inputs[0].name
        self.max_length: int = self._checkpoint.max_length

    @property
    def config(self) -> Any:
        """Returns the checkpoint's configuration, which needs transformers. Changing it does not change the model."""
        return copy.deepcopy(self._stand_in.config)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns an object whose `logits` are those of every position, as the original's `forward` does."""
        prefix = "decoder_" if self._encoder else ""
        positional = [self._main, checks.MASK, *[f"{prefix}input_ids", f"{prefix}{checks.MASK}"] * bool(prefix)]
        given = by_name(positional, args, kwargs)
        takes = [*positional, *["position_ids"] * (not prefix)]
        if unknown := [name for name, value in given.items() if name not in takes and value is not None]:
            raise UsageError(f"The model was compiled without `{unknown[0]}`. It takes: {', '.join(takes)}.")
        arrays, session = checks.checked(self._loaded, given), self._loaded.session
        if (ids := arrays.get(f"{prefix}input_ids")) is None:
            raise UsageError(f"The argument `{prefix}input_ids` is missing.")
        if ids.shape[1] > self.max_length:
            raise settings.too_long(ids.shape[1], self.max_length)
        encoded = encode(session, [arrays[spec.name] for spec in self._encoder.inputs]) if self._encoder else ()
        mask, positions = arrays.get(prefix + checks.MASK), arrays.get("position_ids")
        logits = Decoder(session, *encoded).step(ids, mask, positions, kept=ids.shape[1])
        return Outputs({"logits": _like(given[self._main], logits)})

    def generate(self, inputs: Any = None, *, streamer: Any = None, **options: Any) -> Any:
        """Generates tokens as transformers' `generate` does, with its options and the checkpoint's generation config.

        Greedy search and sampling need neither torch nor transformers, and `seed` makes sampling repeatable. Any other
        option, such as `num_beams` or `logits_processor`, has transformers run its own search over the compiled steps.
        """
        if inputs is not None and options.setdefault(self._main, inputs) is not inputs:
            raise UsageError(f"The argument `{self._main}` is given twice: by position and by keyword.")
        names = [self._main, checks.MASK, *["decoder_input_ids"] * bool(self._encoder)]
        tensors = {name: options.pop(name) for name in names if name in options}
        if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
            raise UsageError("A streamer must have the methods `put` and `end`, as transformers' TextStreamer does.")
        if reason := why_transformers(self._loaded, tensors, options):
            return self._with_transformers(reason, tensors, options | ({"streamer": streamer} if streamer else {}))
        arrays, chosen = checks.checked(self._loaded, tensors), settings.settings_for(self._checkpoint, options)
        if chosen.do_sample and chosen.seed is None and (torch := sys.modules.get("torch")):
            chosen = replace(chosen, seed=int(torch.randint(2**62, ())))  # So torch.manual_seed is a seed too.
        converted = functools.partial(_like, tensors[self._main])

        def on_tokens(tokens: Any) -> None:
            if streamer is not None:
                streamer.put(converted(tokens))

        try:
            return converted(loop.generate(self._loaded.session, arrays, chosen, options, self.max_length, on_tokens))
        finally:
            if streamer is not None:
                streamer.end()

    def _with_transformers(self, reason: str, tensors: dict[str, Any], options: dict[str, Any]) -> Any:
        if not toolchain.version("transformers") or not toolchain.version("torch"):
            raise UsageError(f"{reason} needs transformers and torch.\nInstall them, or do without it.")
        from runner.api.generation import stand_in

        if isinstance(count := options.get("max_new_tokens"), int):  # Else the error would come after all the work.
            prompt = 1 if self._encoder else checks.as_array(self._main, tensors.get(self._main)).shape[1]
            if prompt + count > self.max_length:
                raise settings.too_long(prompt + count, self.max_length)
        return stand_in.generate(self._stand_in, tensors, options, wants_numpy=not any(map(is_torch, tensors.values())))

    @functools.cached_property
    def _stand_in(self) -> Any:
        from runner.api.generation import stand_in

        return stand_in.around(self._loaded, stand_in.shell_of(self._checkpoint))


def why_transformers(model: LoadedModel, tensors: Mapping[str, Any], options: Mapping[str, Any]) -> str | None:
    """Names what in this call of `generate` only transformers can do, if anything."""
    checkpoint, main = model.description.checkpoint, model.signature.inputs[0]
    assert checkpoint
    if names := settings.unhandled(checkpoint, options):
        return f"The option `{names[0]}`" + ("" if names[0] in options else " of the checkpoint")
    if isinstance(options.get("language"), list | tuple) or isinstance(options.get("temperature"), list | tuple):
        return "A list of languages or temperatures"
    chosen = settings.settings_for(checkpoint, options)
    if not chosen.is_for_speech:
        if chosen.language or chosen.task:
            raise UsageError("`language` and `task` apply only to a speech model.\nLeave them out.")
        return f"A {checkpoint.class_name}" if checkpoint.has_own_generate else None
    if chosen.language and speech.language_token(chosen) is None:
        return f"The language {chosen.language!r}, which is not a code of the model's such as 'en',"
    if getattr(tensors.get(main.name), "shape", main.shape)[-1] != main.shape[-1]:
        return f"Sound that has more or fewer than {main.shape[-1]} frames"
    return "`decoder_input_ids`" if tensors.get("decoder_input_ids") is not None else None


def wrap(loaded: LoadedModel) -> CompiledModel:
    """Returns the object that users get for a loaded model."""
    return (GeneratingModel if loaded.description.checkpoint else CompiledModel)(loaded)


def _like(given: Any, array: Any) -> Any:
    return to_torch(array).to(given.device) if is_torch(given) else array
