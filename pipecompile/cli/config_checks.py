"""Faults in a transformers config that transformers would miss, hang on, or report without naming the field."""

from __future__ import annotations

import dataclasses
import difflib
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any

from pipecompile.errors import warn

MAX_DEPTH = 16
MAX_TRIALS = 200

_LIMITS = {
    re.compile(r"(^|_)(layers?|blocks|depths?)$"): 2048,
    re.compile(r"(^|_)(experts?|heads?)$"): 2**14,
    re.compile(r"(^|_)(dropout|dropout_prob|dropout_rate|pdrop)$"): 1,
    re.compile(r"(^|_)labels$"): 2**20,
    re.compile(r"(^|_)(sizes?|dim|width|channels|rank)$|^d_|^n_(embd|inner)$"): 2**24,
    re.compile(r"(^|_)(position_embeddings|positions)$"): 2**31,
}
"""By a field's name, the most that it may be."""
_POSITIVE = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings"),
)
"""In other sizes, 0 and -1 often mean "none"."""

Path = tuple[str, ...]
"""The keys that lead to a field, such as ("text_config", "hidden_size")."""


def check_sizes(document: Mapping[str, Any], other_names: Mapping[str, str]) -> None:
    """Before transformers sees them, since it makes lists and modules by such counts.

    `other_names` is the config class's `attribute_map`, in which GPT-2 calls `hidden_size` "n_embd".
    """
    positive = {*_POSITIVE, *(other_names.get(name) for name in _POSITIVE)}
    for path, value in _fields(document):
        most = next((most for pattern, most in _LIMITS.items() if pattern.search(path[-1])), None)
        if most is None:
            continue
        least = -math.inf  # it may be an index from the end
        if path[-1] in positive and not isinstance(value, list):
            least = 1
        elif path[-1].startswith(("num_", "n_")):
            least = -1
        for number in value if isinstance(value, list) else [value]:
            if type(number) in (int, float) and not least <= number <= most:
                raise ValueError(f"{_setting(path, value)}, and must be from {max(least, 0)} to {most:,}")


def check_agreement(config: Any, has_empty_weights: bool, prefix: str = "") -> None:
    """Sizes that let the model be built, and fail in its forward pass."""

    sizes = {name: value for name, value in vars(config).items() if type(value) is int}
    sizes |= {name: sizes[own] for name, own in config.attribute_map.items() if own in sizes}

    def setting(name: str) -> str:
        return f"{prefix}{config.attribute_map.get(name, name)} ({sizes[name]})"

    heads, key_heads = sizes.get("num_attention_heads", 0), sizes.get("num_key_value_heads")
    if key_heads and heads % key_heads:
        raise ValueError(f"{setting('num_attention_heads')} is not a multiple of {setting('num_key_value_heads')}")

    if heads and "rope_parameters" in vars(config) and not any(re.search("head_(dim|size)", name) for name in sizes):
        width, rest = divmod(sizes.get("hidden_size", 0), heads)
        if rest:
            fault = f"{setting('hidden_size')} is not a multiple of {setting('num_attention_heads')}"
            if width % 2:  # rotary embeddings turn pairs
                raise ValueError(fault)
            warn(f"in the config, {fault}, so a head's width is rounded down to {width}.")

    for experts in ("num_local_experts", "num_experts", "n_routed_experts"):
        if experts not in sizes or "num_experts_per_tok" not in sizes:
            continue
        may_be_dense = sizes[experts] <= 1 and not has_empty_weights
        if not may_be_dense and not 1 <= sizes["num_experts_per_tok"] <= sizes[experts]:
            raise ValueError(f"{setting('num_experts_per_tok')} must be from 1 to {setting(experts)}")

    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            check_agreement(inner, has_empty_weights, f"{prefix}{name}.")


def warn_of_mistyped_keys(document: Mapping[str, Any], config_class: Any) -> None:
    """transformers keeps any key, and gives the field that was meant its default."""
    known = [field.name for field in dataclasses.fields(config_class)]
    aliases = {*config_class.attribute_map, *config_class.attribute_map.values()}
    absent = [name for name in known if name not in document]
    for key in list(document)[:MAX_TRIALS]:
        is_known = key in known or key in aliases or hasattr(config_class, key)
        if not is_known and (close := difflib.get_close_matches(key[:100].lower(), absent, n=1, cutoff=0.9)):
            warn(f"the config has {key!r} and not {close[0]!r}, so that takes {config_class.__name__}'s default.")


def blame(document: dict[str, Any], fails_alike: Callable[[dict[str, Any]], bool]) -> list[str]:
    """The fields behind an error, in words: what is left after dropping each field that the error does not need."""
    trials = count(1)

    def shrink(fields: Mapping[str, Any], prefix: Path) -> None:
        nonlocal document
        for key, value in fields.items():
            if key == "model_type" or next(trials) > MAX_TRIALS:
                continue
            if fails_alike(smaller := _without(document, (*prefix, key))):
                document = smaller
            elif isinstance(value, dict):
                shrink(value, (*prefix, key))

    shrink(document, ())
    shrink(document, ())  # a field may have been needed only to go with one that has gone since
    if next(trials) > MAX_TRIALS:
        return []
    left = [(path, value) for path, value in _fields(document) if path[-1] != "model_type"]
    return [_setting(path, value) for path, value in left if not (value and isinstance(value, dict))]


def _fields(document: Mapping[str, Any], prefix: Path = ()) -> Iterator[tuple[Path, Any]]:
    if len(prefix) > MAX_DEPTH:
        raise ValueError(f"{prefix[0]} is nested more than {MAX_DEPTH} deep")
    for key, value in document.items():
        yield (*prefix, key), value
        if isinstance(value, dict) and key != "label2id":  # its keys are the classes' names
            yield from _fields(value, (*prefix, key))


def _without(document: Mapping[str, Any], path: Path) -> dict[str, Any]:
    rest = dict(document)
    if len(path) == 1:
        del rest[path[0]]
    else:
        rest[path[0]] = _without(rest[path[0]], path[1:])
    return rest


def _setting(path: Path, value: Any) -> str:
    return f"{'.'.join(path):.80} is {json.dumps(value):.80}"
