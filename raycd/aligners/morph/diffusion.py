"""Stable Diffusion with an empty prompt: pictures to latents, latents to noise, and back."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, DDIMInverseScheduler, DDIMScheduler, UNet2DConditionModel
from torch import Tensor
from transformers import CLIPTextModel, CLIPTokenizer

from raycd.aligners.morph.quiet import quiet
from raycd.aligners.morph.weights import CONFIGS, Weights, read_config
from raycd.detectors.models import blamed

# What a scheduler's file says of the training. The rest is for the sampler that it was saved with.
_TRAINING = (
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "trained_betas",
    "prediction_type",
    "rescale_betas_zero_snr",
)
_SAMPLING = {"clip_sample": False, "set_alpha_to_one": False, "steps_offset": 1}
_LONGEST = 2  # times the model's own side


@dataclass(frozen=True)
class Diffusion:
    """Latents are float32 (batch, channel, y, x), whatever the U-Net's precision."""

    unet: Any
    vae: Any
    prompt: Tensor  # (1, token, channel)
    schedule: dict[str, Any]
    tick: Callable[[], object] | None = None

    @classmethod
    def load(
        cls, weights: Weights, device: str, tick: Callable[[], object] | None = None
    ) -> Diffusion:
        folder = weights.folder()

        def part(kind: Any, name: str, **options: Any) -> Any:
            network, report = kind.from_pretrained(
                folder / name,
                variant=weights.variant(name),
                use_safetensors=True,
                local_files_only=True,
                output_loading_info=True,
                **options,
            )
            if missing := report["missing_keys"]:  # the libraries would fill them at random
                raise ValueError(f"{name} lacks {min(missing)}")
            return network.requires_grad_(False).eval()

        with (
            blamed(f"{weights.place} cannot be loaded", "Copy or download it again."),
            quiet("diffusers", "transformers"),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.autocast("cpu", enabled=False),
        ):
            # The prompt never changes, so its encoder is not kept.
            encoder = part(CLIPTextModel, "text_encoder", dtype=torch.float32)
            tokenizer = CLIPTokenizer.from_pretrained(folder / "tokenizer", local_files_only=True)
            length = encoder.config.max_position_embeddings
            tokens = tokenizer("", padding="max_length", max_length=length, return_tensors="pt")
            prompt = encoder(tokens.input_ids)[0]
            del encoder
            unet = part(UNet2DConditionModel, "unet", torch_dtype=(dtype := _precision(device)))
            vae = part(AutoencoderKL, "vae", torch_dtype=torch.float32)
        with torch.inference_mode(False):  # apart, as a full GPU is no fault of the files
            placed = unet.to(device), vae.to(device), prompt.to(device, dtype)
        return cls(*placed, _schedule(folder), tick)

    @classmethod
    def hollow(cls, folder: Path) -> Diffusion:
        """With shapes and no numbers, to count operations on."""
        unet, vae, text = (
            read_config(folder / CONFIGS[n]) for n in ("unet", "vae", "text_encoder")
        )
        with quiet("diffusers"), torch.device("meta"):
            networks: Any = UNet2DConditionModel.from_config(unet), AutoencoderKL.from_config(vae)
            width = networks[0].config.cross_attention_dim
            prompt = torch.empty(1, text.get("max_position_embeddings", 77), width)
        unet, vae = (network.requires_grad_(False).eval() for network in networks)
        return cls(unet, vae, prompt, _schedule(folder))

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        """About the area that the model learnt on, in sides that every level can halve."""
        cell = 2 ** (len(self.vae.config.block_out_channels) - 1)
        unit = cell * 2 ** (len(self.unet.config.block_out_channels) - 1)
        side = cell * torch.tensor(self.unet.config.sample_size or 64).max().item()
        stretch = min(max(math.sqrt(height / width), 1 / _LONGEST), _LONGEST)
        rows, columns = (max(round(side * s / unit), 1) * unit for s in (stretch, 1 / stretch))
        return rows, columns

    # The VAE takes one picture at a time, as each needs gigabytes.
    def encode(self, pictures: Tensor) -> Tensor:
        """Of (batch, 3, y, x), from 0 to 1."""
        parts = (2 * pictures.to(self.prompt.device) - 1).split(1)
        latents = [self._run(self.vae.encode, part).latent_dist.mode() for part in parts]
        return torch.cat(latents) * self.vae.config.scaling_factor

    def decode(self, latents: Tensor) -> Tensor:
        parts = (latents / self.vae.config.scaling_factor).split(1)
        return (torch.cat([self._run(self.vae.decode, part).sample for part in parts]) + 1) / 2

    def invert(self, latents: Tensor, steps: int) -> Tensor:
        """The noise from which `sample` comes back to these latents."""
        return self._walk(DDIMInverseScheduler, latents, steps, slice(None))

    def sample(
        self, latents: Tensor, steps: int, start: int = 0, stop: int | None = None
    ) -> Tensor:
        """Take the steps from `start` to `stop`, of all `steps` from noise to a clean latent."""
        return self._walk(DDIMScheduler, latents, steps, slice(start, stop))

    def loss(self, latents: Tensor, random: torch.Generator) -> Tensor:
        """The training loss of each latent, at one random noise that they share."""
        scheduler: Any = DDIMScheduler(**self.schedule)
        time = torch.randint(len(scheduler), (1,), generator=random)
        noise = torch.randn(latents.shape[1:], generator=random).to(latents).expand_as(latents)
        targets = {
            "epsilon": noise,
            "v_prediction": scheduler.get_velocity(latents, noise, time),
            "sample": latents,
        }
        predicted = self.predict(scheduler.add_noise(latents, noise, time), time)
        return (predicted - targets[scheduler.config.prediction_type]).square().mean((1, 2, 3))

    def predict(self, latents: Tensor, time: Tensor) -> Tensor:
        prompts = self.prompt.expand(len(latents), -1, -1)
        inputs = latents.to(prompts.dtype), time.to(prompts.device), prompts
        return self._run(self.unet, *inputs).sample.float()

    def _walk(self, kind: Any, latents: Tensor, steps: int, taken: slice) -> Tensor:
        scheduler = kind(**self.schedule)
        scheduler.set_timesteps(steps)
        for time in scheduler.timesteps[taken]:
            latents = scheduler.step(self.predict(latents, time), time, latents).prev_sample
        return latents

    def _run(self, network: Callable[..., Any], *inputs: Tensor) -> Any:
        if self.tick:
            self.tick()
        return network(*inputs)


def _schedule(folder: Path) -> dict[str, Any]:
    saved = read_config(folder / CONFIGS["scheduler"])
    return {key: saved[key] for key in _TRAINING if key in saved} | _SAMPLING


def _precision(device: str) -> torch.dtype:
    """Of the U-Net. In fp16, version 2.1's attention overflows and a LoRA's gradients vanish."""
    on_gpu = torch.device(device).type == "cuda"
    has_bf16 = on_gpu and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_bf16 else torch.float32
