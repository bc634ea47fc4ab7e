"""Batches for image-text models, whose rows hold a placeholder token for each feature of their images.

A row has up to two images, and some have none. Models lay their images out in several ways, with a function for each.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.architectures.batches import Inputs, pixels, text
from benchmarks.architectures.shrinking import IMAGE_TOKEN

IMAGES_BY_ROW = {6: (1, 0, 2, 1, 0, 0), 8: (0, 1, 1, 2, 0, 1, 0, 1)}
GRIDS = ((1, 2), (2, 2), (1, 1), (2, 1))
"""The heights and widths of successive images, in merged patches, where they may differ."""

Layout = Callable[[Any, Sequence[Sequence[int]]], Inputs]
"""From a config and the numbers of each row's images to the inputs that hold those."""


def _stacked(config: Any, images: Sequence[Sequence[int]]) -> Inputs:
    return {"pixel_values": pixels(config, sum(map(len, images)))}


def _with_sizes(config: Any, images: Sequence[Sequence[int]]) -> Inputs:
    values = pixels(config, sum(map(len, images)))
    return {"pixel_values": values, "image_sizes": torch.tensor([values.shape[2:]] * len(values))}


def _tiled(config: Any, images: Sequence[Sequence[int]]) -> Inputs:
    """Each image is a thumbnail and one tile."""
    inputs = _with_sizes(config, images)
    return inputs | {"pixel_values": torch.stack([inputs["pixel_values"], inputs["pixel_values"].sin()], 1)}


def _padded(config: Any, images: Sequence[Sequence[int]]) -> Inputs:
    """Each row has equally many, of which the black ones do not count."""
    values = pixels(config, 2 * len(images)).unflatten(0, (-1, 2))
    for row, numbers in zip(values, images, strict=True):
        row[len(numbers) :] = 0
    return {"pixel_values": values}


def _patches(config: Any, images: Sequence[Sequence[int]], flat: bool) -> Inputs:
    """The patches of all images, one after another."""
    vision = config.vision_config
    merge = getattr(vision, "spatial_merge_size", 2)
    sizes = [GRIDS[number % len(GRIDS)] for numbers in images for number in numbers]
    grids = torch.tensor([(1, merge * height, merge * width) for height, width in sizes])
    channels = 3 * getattr(vision, "temporal_patch_size", 1)
    values = torch.randn(int(grids.prod(1).sum()), channels, vision.patch_size, vision.patch_size)
    return {"pixel_values": values.flatten(1) if flat else values, "image_grid_thw": grids}


def _feature_count(model: Any, layout: Layout, number: int) -> int:
    """Ask the model how many placeholders an image needs."""
    owner = model if hasattr(model, "get_image_features") else model.model
    taken = inspect.signature(owner.get_image_features).parameters
    inputs = {name: value for name, value in layout(model.config, [[number]]).items() if name in taken}
    with torch.no_grad():
        features = tree_leaves(owner.get_image_features(**inputs).pooler_output)
    return sum(part.numel() for part in features) // model.get_input_embeddings().weight.shape[1]


def _with_placeholders(layout: Layout, model: Any, rows: int, length: int) -> Inputs:
    numbers = iter(range(2 * rows))
    images = [[next(numbers) for _ in range(count)] for count in IMAGES_BY_ROW[rows]]
    counts = [[_feature_count(model, layout, number) for number in row] for row in images]
    batch = text(model, rows, length + 2 * max(sum(row) + len(row) for row in counts))
    for tokens, row in zip(batch["input_ids"], counts, strict=True):
        start = 1
        for count in row:
            tokens[start : start + count] = IMAGE_TOKEN
            start += count + 1
    is_image = batch["input_ids"] == IMAGE_TOKEN
    batch["labels"] = batch["labels"].masked_fill(is_image, -100)
    return (
        batch | {"token_type_ids": is_image.long(), "mm_token_type_ids": is_image.int()} | layout(model.config, images)
    )


BATCHES = tuple(
    partial(_with_placeholders, layout)
    for layout in (partial(_patches, flat=True), partial(_patches, flat=False), _stacked, _with_sizes, _padded, _tiled)
)
