"""Thirty common architectures, small, each with the call that its users make.

    architecture = ARCHITECTURES["bert"]
    model, (args, kwargs) = architecture.build(), architecture.call(batch=2, length=9, seed=0)

`length` counts tokens or time steps. An image has the one size that its model was made for.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import nn

from tests.architectures import networks

VOCABULARY, WIDTH, IMAGE = 96, 32, 32


@dataclass(frozen=True)
class Architecture:
    make: Callable
    inputs: Callable
    """From a batch size and a length to args and kwargs."""

    def build(self):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return enliven(self.make().eval())

    def call(self, batch=2, length=9, seed=0):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return self.inputs(batch, length)


@torch.no_grad()
def enliven(model):
    """As initialised, biases are zero, norms do nothing and signals fade, so that a wrong op could go unseen."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.dim() > 1:
                weight.normal_(std=weight[0].numel() ** -0.5)
            elif "bias" in name:
                weight.normal_(std=0.3)
            else:
                weight.uniform_(0.7, 1.3)
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.running_mean.normal_(std=0.3)
            module.running_var.uniform_(0.5, 1.5)
    return model


def _hub(class_name, **settings):
    def make():
        model_class = getattr(transformers, class_name)
        return model_class(model_class.config_class(**settings))

    return make


def _ids(batch, length):
    return torch.randint(3, VOCABULARY, (batch, length))


def _mask(batch, length):
    """The first row is full, and each of the others is padded by some amount."""
    lengths = torch.randint((length + 1) // 2, max(length, 2), (batch, 1))
    lengths[0] = length
    return (torch.arange(length) < lengths).long()


def _text(batch, length):
    return (), {"input_ids": _ids(batch, length), "attention_mask": _mask(batch, length)}


def _text_pair(batch, length):
    return (), _text(batch, length)[1] | {"token_type_ids": torch.randint(2, (batch, length))}


def _prompts(batch, length):
    """Generation pads on the left."""
    return (), {"input_ids": _ids(batch, length), "attention_mask": _mask(batch, length).flip(1)}


def _translation(batch, length):
    return (), _text(batch, length)[1] | {"decoder_input_ids": _ids(batch, 5)}


def _transcription(batch, length):
    return (), {"input_features": torch.randn(batch, 8, 24), "decoder_input_ids": _ids(batch, length)}


def _waveform(batch, length):
    return (), {"input_values": torch.randn(batch, 20 * length), "attention_mask": _mask(batch, 20 * length)}


def _image(batch, length):
    return (torch.randn(batch, 3, IMAGE, IMAGE),), {}


def _pixels(batch, length):
    return (), {"pixel_values": torch.randn(batch, 3, IMAGE, IMAGE)}


def _captions(batch, length):
    return (), _text(batch, length)[1] | _pixels(batch, length)[1]


def _sequence(batch, length):
    return (torch.randn(batch, length, 8),), {}


def _padded_sequence(batch, length):
    return (torch.randn(batch, length, WIDTH),), {"src_key_padding_mask": _mask(batch, length) == 0}


def _encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 48, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


_LAYERS = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
_TEXT = _LAYERS | {"vocab_size": VOCABULARY, "max_position_embeddings": 64}
_VISION = _LAYERS | {"image_size": IMAGE, "patch_size": 8}
_TOKENS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
_TWO_STACKS = _TOKENS | {
    "vocab_size": VOCABULARY, "d_model": WIDTH, "decoder_start_token_id": 2,
    "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 48,
    "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 48,
}  # fmt: skip

# fmt: off
ARCHITECTURES = {name: Architecture(make, inputs) for name, make, inputs in [
    ("bert", _hub("BertModel", **_TEXT), _text_pair),
    ("distilbert", _hub(
        "DistilBertForSequenceClassification", vocab_size=VOCABULARY, dim=WIDTH, n_layers=2, n_heads=2, hidden_dim=48,
        max_position_embeddings=64), _text),
    ("roberta", _hub("RobertaForMaskedLM", **_TEXT), _text),
    ("mobilebert", _hub(
        "MobileBertModel", **_TEXT, embedding_size=16, intra_bottleneck_size=16, num_feedforward_networks=2),
        _text_pair),
    ("albert", _hub("AlbertForQuestionAnswering", **_TEXT, embedding_size=16), _text_pair),
    ("deberta-v2", _hub(
        "DebertaV2Model", **_TEXT, relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"],
        norm_rel_ebd="layer_norm", share_att_key=True, position_biased_input=False), _text),
    ("gpt2", _hub(
        "GPT2LMHeadModel", **_TOKENS, vocab_size=VOCABULARY, n_embd=WIDTH, n_layer=2, n_head=2, n_positions=64), _text),
    ("opt", _hub(
        "OPTForCausalLM", vocab_size=VOCABULARY, hidden_size=WIDTH, num_hidden_layers=2, num_attention_heads=2,
        ffn_dim=48, word_embed_proj_dim=16, max_position_embeddings=64), _text),
    ("llama", _hub("LlamaForCausalLM", **_TEXT | {"num_attention_heads": 4}, num_key_value_heads=2), _prompts),
    ("t5", _hub(
        "T5ForConditionalGeneration", vocab_size=VOCABULARY, d_model=WIDTH, d_kv=8, d_ff=48, num_layers=1, num_heads=2),
        _translation),
    ("bart", _hub("BartForConditionalGeneration", **_TWO_STACKS, max_position_embeddings=64), _translation),
    ("whisper", _hub(
        "WhisperForConditionalGeneration", **_TWO_STACKS, num_mel_bins=8, max_source_positions=12,
        max_target_positions=64), _transcription),
    ("wav2vec2", _hub(
        "Wav2Vec2ForCTC", **_LAYERS, vocab_size=12, conv_dim=(16, 16), conv_kernel=(10, 3), conv_stride=(5, 2),
        num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2), _waveform),
    ("vit", _hub("ViTForImageClassification", **_VISION), _pixels),
    ("deit", _hub("DeiTForImageClassificationWithTeacher", **_VISION), _pixels),
    ("beit", _hub("BeitModel", **_VISION, use_relative_position_bias=True), _pixels),
    ("dinov2", _hub("Dinov2Model", **_VISION | {"image_size": 48}), _pixels),
    ("segformer", _hub(
        "SegformerForSemanticSegmentation", num_encoder_blocks=2, depths=[1, 1], sr_ratios=[2, 1],
        hidden_sizes=[16, 32], patch_sizes=[7, 3], strides=[4, 2], num_attention_heads=[1, 2], mlp_ratios=[2, 2],
        decoder_hidden_size=16), _pixels),
    ("swin", _hub(
        "SwinModel", image_size=IMAGE, embed_dim=16, depths=[2, 1], num_heads=[2, 2], window_size=4, mlp_ratio=2),
        _pixels),
    ("convnext", _hub("ConvNextForImageClassification", num_stages=2, hidden_sizes=[16, 24], depths=[1, 1]), _pixels),
    ("resnet", _hub("ResNetForImageClassification", embedding_size=16, hidden_sizes=[32, 64], depths=[2, 1]), _pixels),
    ("mobilenet-v2", _hub("MobileNetV2Model", image_size=IMAGE, depth_multiplier=0.1, expand_ratio=2), _pixels),
    ("mobilenet-v3", networks.mobilenet_v3, _image),
    ("efficientnet", _hub(
        "EfficientNetForImageClassification", image_size=IMAGE, width_coefficient=1.0, depth_coefficient=1.0,
        kernel_sizes=[3, 5], in_channels=[32, 16], out_channels=[16, 24], strides=[1, 2], num_block_repeats=[1, 2],
        expand_ratios=[1, 2], hidden_dim=1280), _pixels),
    ("squeezenet", networks.squeezenet, _image),
    ("clip", _hub(
        "CLIPModel", text_config=_TEXT | _TOKENS | {"num_hidden_layers": 1},
        vision_config=_VISION | {"num_hidden_layers": 1}, projection_dim=16), _captions),
    ("lstm", lambda: nn.LSTM(8, 16, num_layers=2, batch_first=True, bidirectional=True), _sequence),
    ("gru", lambda: nn.GRU(8, 16, num_layers=2, batch_first=True), _sequence),
    ("unet", networks.UNet, _image),
    ("transformer-encoder", _encoder, _padded_sequence),
]}
# fmt: on
