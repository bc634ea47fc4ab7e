"""Read a JSON or TOML file that may be anything at all, in bounded time and memory.

A fault raises ValueError, with a clause about "it" that the caller puts after the file's name.
"""

from __future__ import annotations

import json
import os
import reprlib
import tomllib
from pathlib import Path
from typing import Any

from pipecompile.utils.quantities import format_bytes

MAX_VALUES = 2**21
"""Parsed, a value takes up to 25 times the bytes of its text, so a limit on the file's size is not enough."""
CHUNK_BYTES = 2**24


def read_json(path: Path, max_bytes: int, max_values: int = MAX_VALUES, marker: str = "") -> dict[str, Any]:
    """A file of more than `CHUNK_BYTES` is read on only if those hold the `marker`."""
    text = _read_text(path, max_bytes, max_values, marker)
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        fault = error.msg.removesuffix(" at") if error.pos < len(text) else "it is cut short"
        raise ValueError(f"it is not valid JSON: {fault} at line {error.lineno}, column {error.colno}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(document, dict):
        raise ValueError("it is not a JSON object, with keys between { and }")
    return document


def read_toml(path: Path, max_bytes: int) -> dict[str, Any]:
    try:
        return tomllib.loads(_read_text(path, max_bytes))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"it is not valid TOML: {error}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _read_text(path: Path, max_bytes: int, max_values: int = MAX_VALUES, marker: str = "") -> str:
    """UTF-8, 16 or 32, with or without a byte order mark."""
    data, values = bytearray(), 0
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size  # a pipe or a device has none
        while size <= max_bytes and (chunk := file.read(CHUNK_BYTES)):
            if len(data) == CHUNK_BYTES and marker not in data.decode(json.detect_encoding(data), errors="replace"):
                raise ValueError(f'it does not say "{marker}"')
            if (values := values + sum(map(chunk.count, b",[{"))) > max_values:
                raise ValueError(f"it holds more than {max_values:,} values")
            data += chunk
            size = max(size, len(data))
    if size > max_bytes:
        raise ValueError(f"it is larger than {format_bytes(max_bytes)}")
    if not data:
        raise ValueError("it is empty")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not text in UTF-8 or UTF-16, from byte {error.start} on") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"the key {reprlib.repr(key)} appears twice in one object")
        values[key] = value
    return values
