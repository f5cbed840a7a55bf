"""Generates text from a prompt or from a sound file, for `tankrun generate`, and measures how fast it comes."""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from runner.api.generation.model import GeneratingModel, why_transformers
from runner.api.models import compile_or_load
from runner.builder.prebuilt import Prebuilt
from runner.core import spans, toolchain
from runner.core.options.table import FLAGS, Options
from runner.errors import RunnerError, UsageError, import_extra, summarize
from runner.frontend import hub
from runner.frontend.arguments import Arguments
from runner.perf.bench.generation import Stopwatch
from runner.runtime.loaded import LoadedModel
from tank.results import Result

_USUAL_NEW_TOKENS = 256
# A speech model's own prompt has this many tokens.
_SPEECH_PROMPT = 4


@dataclass(frozen=True)
class TextGeneration(Result):
    model: str
    device: str
    dtype: str
    text: str
    prompt_tokens: int
    new_tokens: int
    first_token_ms: float | None
    """This and `tokens_per_s` are None if transformers ran its own search, which gives all of the tokens at the end."""
    tokens_per_s: float | None
    total_ms: float
    memory_gb_per_s: float | None
    """The device reads its memory at this rate, as measured after the generation."""
    memory_limit_tokens_per_s: float | None
    """There would be this many tokens a second if a step did nothing but read its weights at that rate."""
    kl_divergence: float | None
    verified: bool | None
    reason: str | None
    cache: str


def is_text_model(options: Options) -> bool:
    """Tells whether --ckpt is a model of transformers, or a build of one, and not a diffusers pipeline."""
    if Prebuilt.find(options.ckpt, Arguments(), options):
        return True
    has_file = functools.partial(hub.has_file, os.path.expanduser(options.ckpt), offline=options.offline)
    return has_file("config.json") and not has_file("model_index.json")


def generate(options: Options, on_text: Callable[[str], None]) -> TextGeneration:
    """Passes each piece of the text to `on_text` as soon as it is known."""
    if bool(options.prompt) == bool(options.audio):
        raise UsageError("Give either --prompt TEXT or, for a speech model, --audio FILE.")
    transformers = import_extra("transformers", "hub", "generate")
    is_built = bool(Prebuilt.find(options.ckpt, Arguments(), options))
    prepared = None if is_built else _prepare(transformers, options.ckpt, options)  # Bad input shows before the build.
    # The seed is for sampling. As an option of the build, each new one would have the model verified again.
    unseeded = replace(options, seed=FLAGS["seed"].default, given=options.given - {"seed"})
    loaded = compile_or_load(options.ckpt, Arguments(), unseeded).model
    if not (checkpoint := loaded.description.checkpoint):
        raise UsageError(f"{options.ckpt} was not compiled for generation.\nCompile it again with --task generate.")
    tokenizer, inputs = prepared or _prepare(transformers, checkpoint.name, options)
    if (main := loaded.signature.inputs[0].name) not in inputs:
        kind, remedy = ("sound", "--prompt TEXT") if options.audio else ("text", "--audio FILE for a speech model")
        raise UsageError(f"{options.ckpt} does not take {kind}. Its input is `{main}`.\nGive {remedy}.")

    model, is_decoder_only = GeneratingModel(loaded), "decoder_input_ids" not in dict(loaded.signature.arguments)
    prompt_tokens = inputs["input_ids"].shape[1] if "input_ids" in inputs else 0
    room = checkpoint.max_length - (prompt_tokens if is_decoder_only else _SPEECH_PROMPT if options.audio else 1)
    settings = {**_sampling(options), "max_new_tokens": options.max_new_tokens or max(1, min(_USUAL_NEW_TOKENS, room))}
    if options.audio and inputs[main].shape[-1] != loaded.signature.inputs[0].shape[-1]:
        settings["return_timestamps"] = True  # transformers needs them to go from each window of sound to the next.
    watch, pieces = Stopwatch(), list[str]()

    class Streamer(transformers.TextStreamer):  # type: ignore[name-defined, misc]
        def put(self, tokens: Any) -> None:
            watch.put(tokens)
            super().put(tokens)

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            pieces.append(text)
            on_text(text)

    streams = why_transformers(loaded, inputs, settings) is None
    streamer = Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if streams else None
    watch.start()
    with hub.quiet(transformers):
        tokens = model.generate(**inputs, **settings, streamer=streamer)[0]
        total_ms = watch.elapsed_ms()
        if not streams:
            tokens = tokens[prompt_tokens if is_decoder_only else 0 :]
            pieces.append(tokenizer.decode(tokens, skip_special_tokens=True))
            on_text(pieces[0])
    bandwidth, step_bytes = _memory_gb_per_s(loaded), loaded.description.step_bytes
    return TextGeneration(
        model=options.ckpt,
        device=loaded.settings.name,
        dtype=loaded.description.dtype,
        text="".join(pieces),
        prompt_tokens=prompt_tokens,
        new_tokens=len(watch.runs[0]) - 2 if streams else len(tokens),
        first_token_ms=watch.first_token_ms if streams else None,
        tokens_per_s=watch.tokens_per_s,
        total_ms=total_ms,
        memory_gb_per_s=bandwidth,
        memory_limit_tokens_per_s=1e9 * bandwidth / step_bytes if bandwidth and step_bytes else None,
        kl_divergence=loaded.verification.kl_divergence,
        verified=loaded.verification.verified,
        reason=loaded.verification.reason,
        cache=loaded.cache,
    )


def _sampling(options: Options) -> dict[str, Any]:
    """Returns the options of `generate` that the flags set. Any flag that shapes the distribution asks for sampling."""
    names = ("temperature", "top_k", "top_p", "repetition_penalty", "language")
    settings = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
    if settings.keys() & {"temperature", "top_k", "top_p"}:
        settings["do_sample"] = options.temperature != 0
    return settings | {"seed": options.seed if "seed" in options.given else secrets.randbits(63)}


def _prepare(transformers: Any, model_name: str, options: Options) -> tuple[Any, dict[str, Any]]:
    """Returns the tokenizer, and the model's inputs as NumPy arrays."""
    tokenizer = tokenizer_of(transformers, model_name, options)
    if not options.audio:
        return tokenizer, encode(transformers, tokenizer, options.prompt or "", options)
    name, settings = os.path.expanduser(options.tokenizer or model_name), _loading_settings(options)
    with _reading(f"the feature extractor of {name!r}", "--audio needs a speech model."), hub.quiet(transformers):
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name, **settings)
    return tokenizer, _features(extractor, options.audio)


def tokenizer_of(transformers: Any, model_name: str, options: Options) -> Any:
    name = os.path.expanduser(options.tokenizer or model_name)
    with (
        _reading(f"the tokenizer of {name!r}", "Name a hub id or a folder that has one with --tokenizer."),
        hub.quiet(transformers),
    ):
        return transformers.AutoTokenizer.from_pretrained(name, **_loading_settings(options))


def encode(transformers: Any, tokenizer: Any, prompt: str, options: Options) -> dict[str, Any]:
    """Returns a prompt's tokens and their mask, within the model's chat template if it has one."""
    with _reading("the prompt", "Check that it is valid UTF-8."), hub.quiet(transformers):
        if options.chat and tokenizer.chat_template:
            chat = [{"role": "user", "content": prompt}]
            encoded = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_dict=True, return_tensors="np"
            )
        else:
            encoded = tokenizer(prompt, return_attention_mask=True, return_tensors="np")
    if not encoded["input_ids"].size:
        raise UsageError(
            f"The tokenizer of {tokenizer.name_or_path!r} makes no tokens of the prompt.\n"
            "Name another with --tokenizer."
        )
    return {key: encoded[key] for key in ("input_ids", "attention_mask")}


def _loading_settings(options: Options) -> dict[str, bool]:
    return {"local_files_only": options.offline, "trust_remote_code": options.trust_remote_code}


def _features(extractor: Any, path: str) -> dict[str, Any]:
    soundfile, soxr = (import_extra(name, "speech", "--audio") for name in ("soundfile", "soxr"))
    with (
        _reading(f"the sound file {path!r}", "Give a WAV, FLAC, Ogg or MP3 file."),
        open(os.path.expanduser(path), "rb") as file,
    ):
        try:
            samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:  # Its message would show the file object.
            raise ValueError(error.error_string) from error
    if not samples.size:
        raise UsageError(f"The file {path!r} holds no sound.")
    mono = soxr.resample(samples.mean(1), rate, extractor.sampling_rate)
    is_long = len(mono) > getattr(extractor, "n_samples", len(mono))
    whole = {"truncation": False, "padding": "longest", "return_attention_mask": True} if is_long else {}
    return dict(extractor(mono, sampling_rate=extractor.sampling_rate, return_tensors="np", **whole))


@contextlib.contextmanager
def _reading(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UsageError(f"Cannot read {what}: {summarize(error)}\n{remedy}") from error


def _memory_gb_per_s(loaded: LoadedModel) -> float | None:
    """Measures the device's memory bandwidth, which takes the compiler, and on cuda a build of torch with CUDA."""
    from runner.perf.dispatches import peaks

    if toolchain.version("iree-base-compiler"):
        with contextlib.suppress(RunnerError), spans.span("Measuring the memory's speed"):
            return peaks.measure(loaded.settings, "float32").bandwidth_gb_per_s
    return None
