"""Tiny checkpoints in the real diffusers format, with the real compression ratios."""

import torch
from diffusers import (
    AutoencoderKLLTXVideo,
    FlowMatchEulerDiscreteScheduler,
    LTXPipeline,
    LTXVideoTransformer3DModel,
)
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast, T5Config, T5EncoderModel

from reeltune.data.balls import COLOURS, DIRECTIONS

WORDS = ["<pad>", "</s>", "<unk>", "a", "ball", "moves", "slowly", *COLOURS, *DIRECTIONS]
TEXT_CONFIG = {
    "vocab_size": len(WORDS),
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 32,
    "num_layers": 1,
    "num_heads": 2,
}
TRANSFORMER_SIZE = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}


def tiny_tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    )


def tiny_t5():
    return T5EncoderModel(T5Config(**TEXT_CONFIG)).eval()


def save_tiny_ltx(folder, seed=0):
    torch.manual_seed(seed)
    vae = AutoencoderKLLTXVideo(
        block_out_channels=(8,) * 4,
        decoder_block_out_channels=(8,) * 4,
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 5,
    )
    # The defaults of 0 and 1 would hide a skipped normalisation.
    vae.latents_mean.normal_(0, 0.5)
    vae.latents_std.uniform_(0.4, 0.8)
    scheduler = FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True,
        base_shift=0.95,
        max_shift=2.05,
        base_image_seq_len=1024,
        max_image_seq_len=4096,
        shift_terminal=0.1,
    )
    transformer = LTXVideoTransformer3DModel(**TRANSFORMER_SIZE, cross_attention_dim=32, caption_channels=32)
    LTXPipeline(scheduler, vae, tiny_t5(), tiny_tokenizer(), transformer).save_pretrained(folder)
    return folder
