"""Small seeded diffusers pipelines, saved as real checkpoint folders."""

import diffusers
import tokenizers
import torch
import transformers

WORDS = ["<pad>", "<unk>", "<s>", "a", "cat", "dog", "red", "</s>"]


def tokenizer(length):
    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    plain.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 2), ("</s>", 7)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=plain, pad_token="<pad>", model_max_length=length)


def clip():
    sizes = {"hidden_size": 32, "intermediate_size": 37, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 7}
    return transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes, **tokens, max_position_embeddings=12))


def autoencoder(**settings):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    sizes = {"block_out_channels": (8, 8), "layers_per_block": 0, "norm_num_groups": 2, "latent_channels": 4}
    return diffusers.AutoencoderKL(**blocks, **sizes, **settings)


def flux():
    t5 = transformers.T5Config(vocab_size=len(WORDS), d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=2)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=(4, 4, 8),
    )  # fmt: skip
    vae = autoencoder(shift_factor=0.1, use_quant_conv=False, use_post_quant_conv=False)
    scheduler, encoder = diffusers.FlowMatchEulerDiscreteScheduler(), transformers.T5EncoderModel(t5)
    return diffusers.FluxPipeline(scheduler, vae, clip(), tokenizer(12), encoder, tokenizer(512), transformer)


def stable_diffusion():
    unet = diffusers.UNet2DConditionModel(
        sample_size=8, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=2, attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), up_block_types=("UpBlock2D", "UpBlock2D"),
        mid_block_type=None, cross_attention_dim=32,
    )  # fmt: skip
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = (autoencoder(), clip(), tokenizer(12), unet, scheduler, None, None)
    return diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=False)


def saved(make, folder, dtype=torch.float32):
    torch.manual_seed(0)
    pipeline = make()
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            torch.nn.Module.to(part, dtype)
    pipeline.save_pretrained(folder)
    return folder
