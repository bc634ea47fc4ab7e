"""diffusers' UNets and diffusion transformers, which learn to predict noise. diffusers is optional."""

from __future__ import annotations

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.architectures.batches import CLASSES, Inputs, padding_mask

CHANNELS, SIDE, WIDTH = 4, 12, 32
_UNET = dict(sample_size=SIDE, block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=4)
_DIT = dict(num_layers=2, num_attention_heads=2, attention_head_dim=16)
_CROSS_ATTENTION = dict(
    _UNET,
    down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
    up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    cross_attention_dim=WIDTH,
)


@dataclass(frozen=True)
class Denoiser:
    class_name: str
    config: dict[str, Any]
    conditions: str = ""
    """Its arguments besides the noisy sample and the timestep."""
    sample_shape: tuple[int, ...] = (CHANNELS, SIDE, SIDE)


DENOISERS = {
    "unet": Denoiser(
        "UNet2DModel",
        dict(_UNET, down_block_types=("DownBlock2D", "AttnDownBlock2D"), up_block_types=("AttnUpBlock2D", "UpBlock2D")),
    ),
    "unet_conditional": Denoiser(
        "UNet2DConditionModel", _CROSS_ATTENTION, "encoder_hidden_states encoder_attention_mask"
    ),
    "unet_xl": Denoiser(
        "UNet2DConditionModel",
        dict(
            _CROSS_ATTENTION,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=4,
            projection_class_embeddings_input_dim=WIDTH + 5 * 4,
        ),
        "encoder_hidden_states added_cond_kwargs",
    ),
    "dit": Denoiser("DiTTransformer2DModel", dict(_DIT, sample_size=SIDE, num_embeds_ada_norm=CLASSES), "class_labels"),
    "pixart": Denoiser(
        "PixArtTransformer2DModel",
        dict(_DIT, sample_size=SIDE, cross_attention_dim=WIDTH, caption_channels=WIDTH),
        "encoder_hidden_states encoder_attention_mask",
    ),
    "sd3": Denoiser(
        "SD3Transformer2DModel",
        dict(
            _DIT, sample_size=SIDE, joint_attention_dim=WIDTH, caption_projection_dim=WIDTH, pooled_projection_dim=WIDTH
        ),
        "encoder_hidden_states pooled_projections",
    ),
    "flux": Denoiser(
        "FluxTransformer2DModel",
        dict(
            _DIT, num_single_layers=1, joint_attention_dim=WIDTH, pooled_projection_dim=WIDTH, axes_dims_rope=(4, 6, 6)
        ),
        "encoder_hidden_states pooled_projections img_ids txt_ids",
        sample_shape=(SIDE * SIDE, CHANNELS),
    ),
}


class NoisePrediction(nn.Module):
    def __init__(self, denoiser: nn.Module) -> None:
        super().__init__()
        self.denoiser = denoiser

    def forward(self, sample: Tensor, noise: Tensor, **conditions: Any) -> dict[str, Tensor]:
        return {"loss": F.mse_loss(self.denoiser(sample + noise, **conditions).sample, noise)}


def names() -> list[str]:
    return list(DENOISERS) if find_spec("diffusers") else []


def model(name: str) -> nn.Module:
    import diffusers

    denoiser = DENOISERS[name]
    model_class = getattr(diffusers, denoiser.class_name)
    return NoisePrediction(model_class(**denoiser.config, in_channels=CHANNELS, out_channels=CHANNELS))


def batch(name: str, rows: int, length: int) -> Inputs:
    denoiser = DENOISERS[name]
    conditions = {
        "class_labels": torch.randint(CLASSES, (rows,)),
        "encoder_hidden_states": torch.randn(rows, length, WIDTH),
        "encoder_attention_mask": padding_mask(rows, length),
        "pooled_projections": torch.randn(rows, WIDTH),
        "added_cond_kwargs": {"text_embeds": torch.randn(rows, WIDTH), "time_ids": torch.rand(rows, 5)},
        "img_ids": torch.rand(SIDE * SIDE, 3),
        "txt_ids": torch.zeros(length, 3),
    }
    sample, noise = torch.randn(2, rows, *denoiser.sample_shape)
    inputs = {"sample": sample.clone(), "noise": noise.clone(), "timestep": torch.randint(1000, (rows,))}
    return inputs | {key: conditions[key] for key in denoiser.conditions.split()}
