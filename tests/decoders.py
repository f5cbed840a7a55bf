"""Tiny models that generate. Their weights are large enough that greedy tokens vary and have no near ties."""

import string

import tokenizers
import torch
import transformers

VOCABULARY = 97
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4, "num_key_value_heads": 2}
DECODER = {"num_hidden_layers": 2, "initializer_range": 0.2, "head_dim": 12, **SIZES, **TOKENS}
SEQ2SEQ = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "init_std": 0.3, **TOKENS}
SEQ2SEQ |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("attention_heads", 4), ("ffn_dim", 48))
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 6,
    "long_factor": [2.0] * 6,
    "factor": 2.0,
}
CHAT = "{% for message in messages %}u{{ message.content }}{% endfor %}{% if add_generation_prompt %}a{% endif %}"

SETTINGS = {
    "llama": DECODER | {"tie_word_embeddings": True},
    "mistral": DECODER | {"sliding_window": 9},
    "qwen3": DECODER,
    "gemma2": DECODER | {"sliding_window": 9},
    "phi3": DECODER | {"original_max_position_embeddings": 60, "rope_parameters": LONG_ROPE},
    "gpt2": {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 60, "initializer_range": 0.2, **TOKENS},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, **TOKENS},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0} | TOKENS,
    "bart": SEQ2SEQ,
    "whisper": SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 48}
    | {"decoder_start_token_id": 80, "pad_token_id": 1, "begin_suppress_tokens": [5, 1]},
}  # fmt: skip
SPEECH = {
    "lang_to_id": {"<|en|>": 81, "<|de|>": 82, "<|fr|>": 83},
    "task_to_id": {"translate": 84, "transcribe": 85},
    "no_timestamps_token_id": VOCABULARY - 1,
    "is_multilingual": True,
    "suppress_tokens": [*range(80, VOCABULARY)],
    "forced_decoder_ids": [[1, None], [2, 85]],
}


def make(kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SETTINGS[kind] | settings)
    loader = "SpeechSeq2Seq" if kind == "whisper" else "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{loader}").from_config(config).eval()
    if kind == "whisper":
        model.generation_config.update(**SPEECH, _from_model_config=False, allow_custom_entries=True)
    return model


def tokenizer():
    """Has a token for each character."""
    vocabulary = ["<pad>", "</s>", "<s>", *string.printable[: VOCABULARY - 4], " "]
    plain = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate(vocabulary)}, []))
    plain.decoder = tokenizers.decoders.Fuse()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>", "padding_side": "left"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=plain, chat_template=CHAT, **special)


def saved(folder, kind="llama", **settings):
    """Writes a checkpoint, as the hub would serve it."""
    make(kind, **settings).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    if kind == "whisper":
        transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(folder)
    return str(folder)


def prompts(*lengths):
    """Returns tokens and a mask, padded on the left."""
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(3, VOCABULARY, mask.shape) * mask, "attention_mask": mask}
