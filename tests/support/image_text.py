"""Tiny image-text models of transformers, and batches for them."""

import torch
import transformers

IMAGE, VIDEO, START, END = 60, 61, 62, 63
TEXT = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SQUARE_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 4,
    "patch_size": 2,
}
_GRID_TOWER = {"num_heads": 2, "patch_size": 2, "temporal_patch_size": 1, "spatial_merge_size": 2}
_WIDTHS = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
_QWEN_TOWERS = {
    "Qwen2VL": {"depth": 1, "embed_dim": 16, "hidden_size": 32},
    "Qwen2_5_VL": {"depth": 2, "window_size": 8, "fullatt_block_indexes": [1], **_WIDTHS},
    "Qwen3VL": {"depth": 2, "num_position_embeddings": 9, "deepstack_visual_indexes": [0], **_WIDTHS},
}


def llava():
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**TEXT),
        vision_config=transformers.CLIPVisionConfig(**SQUARE_TOWER),
        image_token_id=IMAGE,
        vision_feature_layer=-1,
    )
    return transformers.LlavaForConditionalGeneration(config)


def gemma3():
    text = {**TEXT, "num_hidden_layers": 2, "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
    tower = {**SQUARE_TOWER, "image_size": 8, "vision_use_head": False}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=tower, mm_tokens_per_image=4, image_token_id=IMAGE
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)  # it starts at zero
    return model


def idefics3():
    config = transformers.Idefics3Config(
        text_config={**TEXT, "model_type": "llama", "pad_token_id": 0},
        vision_config={**SQUARE_TOWER, "image_size": 8},
        image_token_id=IMAGE,
        pad_token_id=0,
    )
    return transformers.Idefics3ForConditionalGeneration(config)


def qwen(family, **options):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    config = getattr(transformers, f"{family}Config")(
        text_config={**TEXT, "rope_parameters": rope},
        vision_config=_GRID_TOWER | _QWEN_TOWERS[family],
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=START,
        vision_end_token_id=END,
        **options,
    )
    return getattr(transformers, f"{family}ForConditionalGeneration")(config)


def square_batch(images, side=4, length=14):
    """`images` says how many each row has. Each takes four tokens."""
    tokens = torch.randint(3, IMAGE, (len(images), length))
    for row, count in zip(tokens, images, strict=True):
        for image in range(count):
            row[1 + 5 * image : 5 + 5 * image] = IMAGE
    batch = {"input_ids": tokens, "labels": tokens.masked_fill(tokens == IMAGE, -100)}
    return batch | ({"pixel_values": torch.randn(sum(images), 3, side, side)} if any(images) else {})


def gemma3_batch(images):
    batch = square_batch(images, side=8)
    return batch | {"token_type_ids": (batch["input_ids"] == IMAGE).long()}


def padded_batch(images):
    """Every row has two images, of which the black ones do not count."""
    is_real = torch.arange(2) < torch.tensor(images)[:, None]
    return square_batch(images) | {
        "pixel_values": torch.randn(len(images), 2, 3, 8, 8) * is_real[..., None, None, None]
    }


def with_videos(batch, rows):
    """A `grid_batch` of 30 tokens, with a video of two frames at the end of these rows."""
    batch["input_ids"][rows, 20:28] = torch.tensor([START, VIDEO, VIDEO, END] * 2)
    batch["mm_token_type_ids"][batch["input_ids"] == VIDEO] = 2
    grid = torch.tensor([[2, 2, 4]] * len(rows))
    return batch | {"pixel_values_videos": torch.randn(16 * len(rows), 12), "video_grid_thw": grid}


def grid_batch(rows, length=22):
    """Each row is a list of its images' heights and widths, in patches. The last row ends in padding."""
    tokens = torch.randint(3, IMAGE, (len(rows), length))
    for row, images in zip(tokens, rows, strict=True):
        marks = [token for height, width in images for token in (START, *[IMAGE] * (height * width // 4), END)]
        row[1 : 1 + len(marks)] = torch.tensor(marks, dtype=torch.long)
    mask = torch.ones_like(tokens)
    mask[-1, -2:] = 0
    batch = {
        "input_ids": tokens,
        "attention_mask": mask,
        "labels": tokens.masked_fill((tokens >= IMAGE) | (mask == 0), -100),
        "mm_token_type_ids": (tokens == IMAGE).int(),
    }
    if grids := [(1, *image) for images in rows for image in images]:
        grid = torch.tensor(grids)
        batch |= {"pixel_values": torch.randn(int(grid.prod(1).sum()), 12), "image_grid_thw": grid}
    return batch
