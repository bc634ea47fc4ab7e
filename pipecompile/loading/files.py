"""Find the safetensors files that `weights=` names, and check their headers. No tensor is read here."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from pipecompile.errors import CheckpointError
from pipecompile.runtime.deferred import Stored, file_stamp

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"

# fmt: off
_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "BOOL": torch.bool,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
}
# fmt: on


@dataclass(frozen=True)
class Header:
    """What a file says of one tensor."""

    stored: Stored
    shape: tuple[int, ...]
    dtype: torch.dtype


def read_headers(weights: Any) -> dict[str, Header]:
    """By key, over all shards."""
    if not isinstance(weights, (str, os.PathLike)):
        raise TypeError(
            f"weights must be a safetensors file, a folder or a hub name, not a {type(weights).__name__}. For a "
            "state dict, compile without it and call pipe.load_state_dict()."
        )
    if not os.fspath(weights):
        raise ValueError("weights is empty; pass a safetensors file, a folder or a hub name")
    path = Path(weights).expanduser().absolute()
    if os.path.isdir(path):
        path = _main_file(path)
    elif not os.path.exists(path):
        if not _is_hub_name(weights):
            raise CheckpointError(f"{path} does not exist. Pass weights= a safetensors file, a folder or a hub name.")
        return _from_hub(str(weights))
    return _sharded(path, path.parent.joinpath) if path.suffix == ".json" else _single(path)


def _main_file(folder: Path) -> Path:
    for pattern in (SINGLE, INDEX, "*.safetensors.index.json", "*.safetensors"):
        found = sorted(folder.glob(pattern))
        if len(found) > 1:
            raise CheckpointError(
                f"{folder} holds {found[0].name} and {found[1].name}, and no {INDEX} that joins them. Add the index, "
                "or pass weights= one file."
            )
        if found:
            return found[0]
    raise CheckpointError(
        f"{folder} holds no safetensors file. Write one with save_pretrained() or safetensors.torch.save_model()."
    )


def _is_hub_name(weights: object) -> bool:
    if not isinstance(weights, str) or weights.endswith((".safetensors", ".json", ".bin", ".pt", ".pth")):
        return False
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", weights) is not None


def _from_hub(name: str) -> dict[str, Header]:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise CheckpointError(
            f"there is no file or folder {name!r}. If it is a hub name, run: pip install huggingface_hub"
        ) from None

    def download(file: str) -> Path:
        return Path(str(hf_hub_download(name, file))).absolute()

    try:
        try:
            return _single(download(SINGLE))
        except EntryNotFoundError:
            return _sharded(download(INDEX), download)
    except CheckpointError:
        raise
    except Exception as error:  # its HTTP library has errors of its own
        raise CheckpointError(
            f"there is no file or folder {name!r}, and the hub gave no safetensors files for that name. Check its "
            f"spelling and your access, or download it and pass the folder.\n{type(error).__name__}: {error}"
        ) from error


def _sharded(index: Path, locate: Callable[[str], Path]) -> dict[str, Header]:
    try:
        shard_of = {key: os.fspath(shard) for key, shard in json.loads(index.read_bytes())["weight_map"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"{index} is not an index with a weight_map from keys to files ({error!r}). Save or download it again."
        ) from None
    shards = {shard: _single(locate(shard)) for shard in sorted(set(shard_of.values()))}
    for key, shard in shard_of.items():
        if key not in shards[shard]:
            raise CheckpointError(f"{index} lists {key} in {shard}, which lacks it. Save or download them again.")
    return {key: shards[shard][key] for key, shard in shard_of.items()}


def _single(path: Path) -> dict[str, Header]:
    try:
        stamp = file_stamp(str(path))
        with safe_open(path, framework="pt", backend="pread") as file:
            parts = {key: file.get_slice(key) for key in file.offset_keys()}
            layouts = {key: (tuple(part.get_shape()), part.get_dtype()) for key, part in parts.items()}
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read ({error}). Restore it, or download it again.") from None
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} is cut short, damaged or not a safetensors file ({error}). Save or download it again."
        ) from None
    for key, (_, dtype) in layouts.items():
        if dtype not in _DTYPES:
            raise CheckpointError(f"{key} in {path} is quantized as {dtype}. Use weights that are not quantized.")
    return {
        key: Header(Stored(str(path), key, stamp), shape, _DTYPES[dtype]) for key, (shape, dtype) in layouts.items()
    }
