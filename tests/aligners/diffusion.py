"""A real Stable Diffusion pipeline, small and untrained, that needs no download."""

from pathlib import Path

import torch

from raycd.aligners.morph.quiet import quiet

QUICK = {"steps": 3, "lora_steps": 2, "rank": 2}  # settings for a morph in a fraction of a second


def tiny_pipeline(folder, prediction="epsilon", seed=0, **saving) -> Path:
    """Its own size is 32 px. Its frames depend on the two ends, but do not look like them."""
    import diffusers
    import transformers

    small = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 2}
    with quiet("diffusers", "transformers"), torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        unet = diffusers.UNet2DConditionModel(
            sample_size=16,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=8,
            attention_head_dim=2,
            **small,
        )
        vae = diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            scaling_factor=3.0,  # for latents of about unit variance
            **small,
        )
        text = transformers.CLIPTextConfig(
            vocab_size=2,
            hidden_size=8,
            intermediate_size=8,
            num_hidden_layers=1,
            num_attention_heads=1,
            max_position_embeddings=8,
            bos_token_id=0,
            eos_token_id=1,
        )
        # As version 1.5 has it: a sampler that is not DDIM.
        scheduler = diffusers.PNDMScheduler(
            beta_start=0.00085,
            beta_end=0.012,
            beta_schedule="scaled_linear",
            prediction_type=prediction,
            skip_prk_steps=True,
            steps_offset=1,
        )
        vocabulary = {"<|startoftext|>": 0, "<|endoftext|>": 1}
        diffusers.StableDiffusionPipeline(
            vae=vae,
            text_encoder=transformers.CLIPTextModel(text),
            tokenizer=transformers.CLIPTokenizer(vocabulary, [], model_max_length=8),
            unet=unet,
            scheduler=scheduler,
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
        ).save_pretrained(folder, **saving)
    return Path(folder)
