"""What a model says about its inputs. No guess draws a random number, and none is ever trained on."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from pipecompile.compat.hugging_face import core_of, is_pretrained

LENGTH, SHORT_LENGTH, SAMPLES, IMAGE_SIDES = 128, 8, 16_000, (224, 32, 28, 64)

_LABELS = ("labels", "label", "targets", "target", "y")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(frozen=True)
class Candidate:
    source: str
    """Completes "guessed from ..."."""
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    labels: Sequence[Mapping[str, Any]] = ()
    """Further keywords that may make the model return a loss, the likeliest first."""
    is_sized: bool = True
    """Whether it has the rows and the length that were asked for."""


def candidates(model: nn.Module, rows: int, length: int | None) -> Iterator[Candidate]:
    """The likeliest first."""
    core = core_of(model)[1]
    yield from _declared(model, "example_input_array")
    if is_pretrained(core):  # its dummy_inputs are a few tokens, even if it takes images
        yield from _from_config(core, rows, length)
    yield from _declared(model, "dummy_inputs")
    yield from _from_first_layer(model, rows, length)


def _declared(model: nn.Module, attribute: str) -> Iterator[Candidate]:
    inputs = getattr(model, attribute, None)
    if isinstance(inputs, Mapping):
        yield Candidate(attribute, kwargs=inputs, is_sized=False)
    elif isinstance(inputs, (Tensor, tuple, list)):
        yield Candidate(attribute, (inputs,) if isinstance(inputs, Tensor) else tuple(inputs), is_sized=False)


def _from_config(core: Any, rows: int, length: int | None) -> Iterator[Candidate]:
    """The main input alone, and then with the other kinds that a transformers model takes."""
    config, accepted = core.config, inspect.signature(core.forward).parameters
    text = config.get_text_config()
    limits = (getattr(text, name, None) for name in ("max_position_embeddings", "max_target_positions"))
    tokens = _tokens(rows, length or min([LENGTH, *(limit for limit in limits if limit and limit > 1)]))
    vision = getattr(config, "vision_config", config)
    side = getattr(vision, "image_size", None) or IMAGE_SIDES[0]
    sides = side if isinstance(side, (list, tuple)) else (side, side)
    kinds = {
        "pixel_values": (rows, getattr(vision, "num_channels", 3), *sides),
        "input_values": (rows, length or SAMPLES),
        "input_features": (rows, getattr(config, "num_mel_bins", 80), 2 * getattr(config, "max_source_positions", 0)),
    }
    inputs = {name: {name: _zeros(shape, core.dtype)} for name, shape in kinds.items() if name in accepted}
    if "input_ids" in accepted:
        inputs["input_ids"] = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}

    main = inputs.get(core.main_input_name, {})
    targets = tokens if config.is_encoder_decoder or "input_ids" in main else _tokens(rows, SHORT_LENGTH)
    common = {"use_cache": False, **({"decoder_input_ids": targets.clone()} if config.is_encoder_decoder else {})}
    each_row = _zeros((rows,), torch.long)
    labels: list[dict[str, Any]] = [{"labels": targets.clone()}, {"labels": each_row}]
    labels = labels[:: -1 if "pixel_values" in main else 1]
    labels += [{"return_loss": True}, {"start_positions": each_row, "end_positions": each_row.clone()}]
    labels = [each for each in labels if each.keys() <= accepted.keys()]
    everything = {name: value for kind in inputs.values() for name, value in kind.items()}
    for given in (main, everything)[: 1 + (len(everything) > len(main))]:
        keywords = {name: value for name, value in (given | common).items() if name in accepted}
        yield Candidate("the model's config", kwargs=keywords, labels=labels)


def _from_first_layer(model: nn.Module, rows: int, length: int | None) -> Iterator[Candidate]:
    """Each argument that has no default gets the same, unless its name says that it holds labels."""
    arguments = list(inspect.signature(model.forward).parameters.values())
    plain = [each for each in arguments[1:] if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    others = [each.name for each in plain if each.default is each.empty and each.name not in _LABELS]
    label = next((each.name for each in plain if each.name in _LABELS), None)
    widths = [module.out_features for module in model.modules() if isinstance(module, nn.Linear)]
    for name, layer in model.named_modules():
        if inputs := list(_inputs_of(layer, rows, length)):
            for first in inputs:
                classes = dict.fromkeys([first.shape[: -1 if first.is_floating_point() else None], first.shape[:1]])
                dtype = first.dtype if first.is_floating_point() else torch.get_default_dtype()
                targets = [_zeros(shape, torch.long) for shape in classes]
                targets += [_zeros((*shape, width), dtype) for shape in classes for width in widths[-1:]]
                yield Candidate(
                    f"the size of {name or 'the model'}",
                    (first,),
                    {other: first.clone() for other in others},
                    [{label: target} for target in targets if label is not None],
                )
            return


def _inputs_of(layer: nn.Module, rows: int, length: int | None) -> Iterator[Tensor]:
    dtype = next((each.dtype for each in layer.parameters()), torch.get_default_dtype())
    lengths = [length] if length else [LENGTH, SHORT_LENGTH]
    shapes: list[tuple[int, ...]] = []
    if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)):
        yield from (_tokens(rows, each) for each in lengths)
        yield _zeros((rows,), torch.long)
    elif isinstance(layer, _CONVOLUTIONS):
        axes = len(layer.kernel_size)
        sides = lengths if axes == 1 else [length] if length else IMAGE_SIDES[axes - 2 :]
        shapes = [(rows, layer.in_channels, *[side] * axes) for side in sides]
    elif isinstance(layer, (nn.RNNBase, nn.MultiheadAttention)):
        width = layer.input_size if isinstance(layer, nn.RNNBase) else layer.embed_dim
        shapes = [(rows, each, width) for each in lengths]
    elif isinstance(layer, nn.Linear):
        shapes = [(rows, layer.in_features)] * (length is None) + [(rows, each, layer.in_features) for each in lengths]
    yield from (_zeros(shape, dtype) for shape in shapes)


def _tokens(rows: int, length: int) -> Tensor:
    return torch.ones(rows, length, dtype=torch.long, device="cpu")


def _zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.zeros(tuple(shape), dtype=dtype, device="cpu")
