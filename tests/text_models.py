"""Tiny checkpoints of text models, with a tokenizer, as the hub would serve them."""

import string

import torch
import transformers

SENTENCES = ["a cat", "the quick brown fox jumps", "", "dogs", "it rains in spain today", "ok then"]
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(p + c for p in ("", "##") for c in string.ascii_lowercase)]


def saved(folder, kind="BertModel", **settings):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24, "num_hidden_layers": 1}
    settings.setdefault("initializer_range", 0.3)
    config = transformers.BertConfig(vocab_size=len(TOKENS), max_position_embeddings=64, **sizes | settings)
    getattr(transformers, kind)(config).save_pretrained(folder)
    vocabulary = {token: number for number, token in enumerate(TOKENS)}
    transformers.BertTokenizer(vocabulary, model_max_length=64).save_pretrained(folder)
    return str(folder)


def mask_of(lengths, length):
    return (torch.arange(length) < torch.tensor(lengths)[:, None]).long()
