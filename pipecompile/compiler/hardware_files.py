"""Hardware from a small JSON or TOML file: an optional preset, and any fields of `Hardware` over it.

preset = "a100"
memory = "48GiB"
link_bandwidth = "25GB/s"
"""

from __future__ import annotations

import dataclasses
import math
import os
import re
import reprlib
from pathlib import Path
from typing import Any

from pipecompile.ir.costs import PRESETS, Hardware
from pipecompile.planner.file_schema import HardwareEntry
from pipecompile.utils.data_files import read_json, read_toml
from pipecompile.utils.quantities import parse_bytes
from pipecompile.utils.schemas import suggestion, validated

MAX_FILE_BYTES = 2**16

_LIMITS = {"memory": 10**15, "bytes": 10**15, "bandwidth": 10**15, "flops": 10**20, "node": 10**6, "switch": 10**6}
"""By the last word of a field's name, like the next."""
_UNITS = {
    "memory": (1e6, math.inf, 'bytes, or text such as "48GiB"'),
    "bandwidth": (1e6, math.inf, 'bytes a second, or text such as "25GB/s"'),
    "flops": (1e6, math.inf, "operations a second, such as 165e12"),
    "latency": (0, 1, "seconds, such as 10e-6"),
    "overhead": (0, 1, "seconds, such as 10e-6"),
    "time": (0, 1, "seconds, such as 10e-6"),
}
"""A preset is in seconds and bytes. Beside one, a value outside this range was meant in another unit."""
_PROPORTIONAL = {"link_bandwidth": "collective_bandwidth", "flops": "attention_flops"}


def named_hardware(name: str | os.PathLike[str]) -> Hardware:
    """A preset by its name, or what a file describes. A preset wins over a file of the same name."""
    path = Path(os.path.expanduser(name))
    if isinstance(name, str):
        try:
            return _preset(name, "hardware=")
        except ValueError:
            if not (os.path.isfile(path) or os.sep in name or path.suffix.lower() in (".json", ".toml")):
                raise
    try:
        read = read_toml if path.suffix.lower() == ".toml" else read_json
        return _hardware(read(path, MAX_FILE_BYTES))
    except OSError as error:
        raise ValueError(f"cannot read the hardware file {name}: {error.strerror}") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"the hardware file {name} cannot be used: {error}") from None


def _preset(name: str, label: str) -> Hardware:
    try:
        return Hardware.preset(name)
    except ValueError:
        raise ValueError(f"{label}{reprlib.repr(name)} is not a preset; {suggestion(name, PRESETS)}") from None


def _hardware(document: dict[str, Any]) -> Hardware:
    keys = ["preset", *(field.name for field in dataclasses.fields(Hardware))]
    for key in document:
        if key not in keys:
            raise ValueError(f"it has the unknown key {reprlib.repr(key)}; {suggestion(key, keys)}")
    preset = validated(document.pop("preset", None), str | None, "preset")
    base = Hardware() if preset is None else _preset(preset, "preset = ")

    given = {key: _bytes_from_text(key, value) for key, value in document.items()}
    entry = validated(given, HardwareEntry)
    for key, value in given.items():
        if isinstance(value, (int, float)):
            _check_range(key, value, has_preset=preset is not None)
    fields = {key: getattr(entry, key) for key in given}
    return dataclasses.replace(base, **_implied(base, fields) | fields)


def _implied(preset: Hardware, fields: dict[str, Any]) -> dict[str, Any]:
    """The preset's figures that cannot stay as they are: an A100 on PCIe does not keep NVLink's collectives."""
    implied: dict[str, Any] = {}
    for leader, follower in _PROPORTIONAL.items():
        if 0 < (fields.get(leader) or 0) < math.inf and getattr(preset, follower) is not None:
            implied[follower] = getattr(preset, follower) * (fields[leader] / getattr(preset, leader))
        elif leader in fields:
            implied[follower] = None
    if (fields.get("flops") or 0) > max(preset.flops or 0, preset.peak_flops or 0):
        implied["peak_flops"] = None  # it is another GPU
    return implied


def _bytes_from_text(key: str, value: Any) -> Any:
    if not isinstance(value, str) or not key.endswith(("memory", "bytes", "bandwidth")):
        return value
    if key.endswith("bandwidth"):
        if re.search(r"b(it)?s?(/s|ps)?\s*$", value):
            raise ValueError(f'{key} is {value!r}, which may be bits; write bytes, as in "12.5GB/s" for 100 Gb/s')
        value = value.rstrip().removesuffix("/s")
    return parse_bytes(value, key)


def _check_range(key: str, value: float, has_preset: bool) -> None:
    kind = key.rpartition("_")[2]
    limit = _LIMITS.get(kind, 10**30)
    if limit < abs(value) != math.inf:
        raise ValueError(f"{key} is {reprlib.repr(value)}, over the limit of {limit:.0e}")
    if has_preset and kind in _UNITS:
        least, most, unit = _UNITS[kind]
        if value > 0 and not least <= value <= most:
            raise ValueError(f"{key} is {value:g}, which seems to be in another unit; give {unit}")
