"""Batches of text, images and speech. Each function takes a model, a number of rows and a length.

The rows are padded unevenly, so a mean of the micro-batches' means is not the batch's loss.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from benchmarks.architectures.shrinking import VOCAB

CLASSES = 5
SAMPLES_PER_TOKEN, FRAMES_PER_TOKEN = 640, 8

Inputs = dict[str, Any]


def padding_mask(rows: int, length: int) -> Tensor:
    return (torch.arange(length) < torch.linspace(length, length // 2, rows).long()[:, None]).long()


def pixels(config: Any, count: int) -> Tensor:
    size = getattr(getattr(config, "vision_config", config), "image_size", 64)
    return torch.randn(count, 3, *(size if isinstance(size, (list, tuple)) else (size, size)))


def text(model: Any, rows: int, length: int) -> Inputs:
    mask = padding_mask(rows, length)
    tokens = torch.randint(5, VOCAB, (rows, length)) * mask
    tokens[torch.arange(rows), mask.sum(1) - 1] = 2
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def labelled_text(model: Any, rows: int, length: int) -> Inputs:
    return text(model, rows, length) | {"labels": torch.randint(CLASSES, (rows,))}


def labelled_images(model: Any, rows: int, length: int) -> Inputs:
    return {"pixel_values": pixels(model.config, rows), "labels": torch.randint(CLASSES, (rows,))}


def captioned_images(model: Any, rows: int, length: int) -> Inputs:
    """One image for each row, and no placeholders."""
    return {"pixel_values": pixels(model.config, rows), **text(model, rows, length)}


def contrastive_pairs(model: Any, rows: int, length: int) -> Inputs:
    return captioned_images(model, rows, length) | {"return_loss": True}


def waveforms(model: Any, rows: int, length: int) -> Inputs:
    mask = padding_mask(rows, SAMPLES_PER_TOKEN * length)
    audio = {"input_values": torch.randn(mask.shape) * mask, "attention_mask": mask, "padding_mask": mask}
    return audio | _speech_labels(model, rows, length)


def frames(model: Any, rows: int, length: int) -> Inputs:
    """Features as [rows, time, bins]."""
    config = getattr(model.config, "encoder_config", model.config)
    names = ("feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins")
    bins = next((getattr(config, name) for name in names if hasattr(config, name)), None)
    if bins is None:
        raise ValueError("its config does not say how many bins a frame has")
    mask = padding_mask(rows, FRAMES_PER_TOKEN * length)
    audio = {"input_features": torch.randn(*mask.shape, bins), "attention_mask": mask}
    return audio | _speech_labels(model, rows, length)


def whisper_spectrograms(model: Any, rows: int, length: int) -> Inputs:
    features = torch.randn(rows, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    return {"input_features": features} | _speech_labels(model, rows, length)


def ast_spectrograms(model: Any, rows: int, length: int) -> Inputs:
    features = torch.randn(rows, model.config.max_length, model.config.num_mel_bins)
    return {"input_values": features} | _speech_labels(model, rows, length)


def _speech_labels(model: Any, rows: int, length: int) -> Inputs:
    if type(model).__name__.endswith("Classification"):
        return {"labels": torch.randint(CLASSES, (rows,))}
    return {"labels": text(model, rows, length // 3)["labels"]}
