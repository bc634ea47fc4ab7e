"""Guess a model's inputs from what it declares, from its config, or from its first layer.

No guess draws a random number, and none is ever trained on.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from pipecompile.compat.hugging_face import core_of, is_pretrained
from pipecompile.export.guessing.limits import check_input_size

LENGTH = 128
SHORT_LENGTH = 8
AUDIO_SAMPLES = 16_000
IMAGE_SIDES = (224, 32, 28, 64)

_LABEL_NAMES = ("labels", "label", "targets", "target", "y")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(frozen=True)
class InputGuess:
    """Arguments that the model may accept."""

    source: str
    """Completes "guessed from ..."."""
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    labels: Sequence[Mapping[str, Any]] = ()
    """Further keywords that may make the model return a loss, the likeliest first."""
    is_sized: bool = True
    """Whether it has the rows and the length that were asked for."""


def input_guesses(model: nn.Module, rows: int, length: int | None) -> Iterator[InputGuess]:
    """The likeliest comes first."""
    core = core_of(model)[1]
    yield from _declared(model, "example_input_array")
    if is_pretrained(core):  # its dummy_inputs are a few tokens, even if it takes images
        yield from _from_config(core, rows, length)
    yield from _declared(model, "dummy_inputs")
    yield from _from_first_layer(model, rows, length)


def _declared(model: nn.Module, attribute: str) -> Iterator[InputGuess]:
    inputs = getattr(model, attribute, None)
    if isinstance(inputs, Mapping):
        yield InputGuess(attribute, kwargs=inputs, is_sized=False)
    elif isinstance(inputs, Tensor):
        yield InputGuess(attribute, (inputs,), is_sized=False)
    elif isinstance(inputs, (tuple, list)):
        yield InputGuess(attribute, tuple(inputs), is_sized=False)


def _from_config(core: Any, rows: int, length: int | None) -> Iterator[InputGuess]:
    """For a transformers model: its main input alone, and then with the other modalities that it takes."""
    accepted = inspect.signature(core.forward).parameters
    tokens = _tokens(rows, length or _usual_length(core.config))
    modalities = {}
    for name, shape in _feature_shapes(core.config, rows, length).items():
        if name in accepted:
            modalities[name] = {name: _zeros(shape, core.dtype)}
    if "input_ids" in accepted:
        modalities["input_ids"] = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    main = modalities.get(core.main_input_name, {})
    everything = {name: value for inputs in modalities.values() for name, value in inputs.items()}

    common: dict[str, Any] = {"use_cache": False}
    if core.config.is_encoder_decoder:
        common["decoder_input_ids"] = tokens.clone()
    has_text = core.config.is_encoder_decoder or "input_ids" in main
    labels = _usual_labels(tokens.clone() if has_text else _tokens(rows, SHORT_LENGTH), "pixel_values" in main)
    labels = [keywords for keywords in labels if keywords.keys() <= accepted.keys()]

    for inputs in [main, everything] if len(everything) > len(main) else [main]:
        keywords = {name: value for name, value in (inputs | common).items() if name in accepted}
        yield InputGuess("the model's config", kwargs=keywords, labels=labels)


def _usual_length(config: Any) -> int:
    length = LENGTH
    for name in ("max_position_embeddings", "max_target_positions"):
        limit = getattr(config.get_text_config(), name, None)
        if limit and limit > 1:
            length = min(length, limit)
    return length


def _feature_shapes(config: Any, rows: int, length: int | None) -> dict[str, tuple[int, ...]]:
    """The shapes of images and of sound, by the names of transformers' arguments."""
    vision = getattr(config, "vision_config", config)
    side = getattr(vision, "image_size", None) or IMAGE_SIDES[0]
    sides = side if isinstance(side, (list, tuple)) else (side, side)
    return {
        "pixel_values": (rows, getattr(vision, "num_channels", 3), *sides),
        "input_values": (rows, length or AUDIO_SAMPLES),
        "input_features": (rows, getattr(config, "num_mel_bins", 80), 2 * getattr(config, "max_source_positions", 0)),
    }


def _usual_labels(tokens: Tensor, is_vision: bool) -> list[dict[str, Any]]:
    """The keywords by which transformers' models return a loss, the likeliest first."""
    classes = _zeros(tokens.shape[:1], torch.long)
    first, second = (classes, tokens) if is_vision else (tokens, classes)
    return [
        {"labels": first},
        {"labels": second},
        {"return_loss": True},
        {"start_positions": classes, "end_positions": classes.clone()},
    ]


def _from_first_layer(model: nn.Module, rows: int, length: int | None) -> Iterator[InputGuess]:
    """Each argument that has no default gets the first layer's input, unless its name says that it holds labels."""
    arguments = list(inspect.signature(model.forward).parameters.values())
    later = [arg for arg in arguments[1:] if arg.kind in (arg.POSITIONAL_OR_KEYWORD, arg.KEYWORD_ONLY)]
    required = [arg.name for arg in later if arg.default is arg.empty and arg.name not in _LABEL_NAMES]
    label_name = next((arg.name for arg in later if arg.name in _LABEL_NAMES), None)
    for name, layer in model.named_modules():
        tensors = _inputs_of(layer, rows, length)
        for tensor in tensors:
            others = {other: tensor.clone() for other in required}
            labels = [] if label_name is None else [{label_name: target} for target in _targets(model, tensor)]
            yield InputGuess(f"the size of {name or 'the model'}", (tensor,), others, labels)
        if tensors:
            return


def _targets(model: nn.Module, tensor: Tensor) -> list[Tensor]:
    """Class numbers for each position or each row of an input; then values as wide as the last linear layer."""
    if tensor.is_floating_point():
        positions, dtype = tensor.shape[:-1], tensor.dtype
    else:
        positions, dtype = tensor.shape, torch.get_default_dtype()
    shapes = dict.fromkeys([positions, tensor.shape[:1]])
    targets = [_zeros(shape, torch.long) for shape in shapes]
    widths = [module.out_features for module in model.modules() if isinstance(module, nn.Linear)]
    if widths:
        targets += [_zeros((*shape, widths[-1]), dtype) for shape in shapes]
    return targets


def _inputs_of(layer: nn.Module, rows: int, length: int | None) -> list[Tensor]:
    """Tensors that the layer accepts. There are none if its kind is unknown."""
    lengths = [length] if length else [LENGTH, SHORT_LENGTH]
    if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)):
        return [*(_tokens(rows, size) for size in lengths), _zeros((rows,), torch.long)]

    shapes: list[tuple[int, ...]] = []
    if isinstance(layer, _CONVOLUTIONS):
        axes = len(layer.kernel_size)
        sides = lengths if axes == 1 or length else IMAGE_SIDES[axes - 2 :]
        shapes = [(rows, layer.in_channels, *[side] * axes) for side in sides]
    elif isinstance(layer, (nn.RNNBase, nn.MultiheadAttention)):
        width = layer.input_size if isinstance(layer, nn.RNNBase) else layer.embed_dim
        shapes = [(rows, size, width) for size in lengths]
    elif isinstance(layer, nn.Linear):
        shapes = [(rows, size, layer.in_features) for size in lengths]
        if length is None:
            shapes.insert(0, (rows, layer.in_features))
    dtype = next((parameter.dtype for parameter in layer.parameters()), torch.get_default_dtype())
    return [_zeros(shape, dtype) for shape in shapes]


def _tokens(rows: int, length: int) -> Tensor:
    check_input_size((rows, length), torch.long)
    return torch.ones(rows, length, dtype=torch.long, device="cpu")


def _zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    check_input_size(shape, dtype)
    return torch.zeros(tuple(shape), dtype=dtype, device="cpu")
