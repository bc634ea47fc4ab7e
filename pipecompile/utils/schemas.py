"""Check a file's values against types with msgspec, and say what is wrong in the words of the file.

msgspec:  Expected `int` <= 4096 - at `$.microbatches`
we:       microbatches must be a whole number from 1 to 4096, not 5000
"""

from __future__ import annotations

import dataclasses
import difflib
import re
import reprlib
from collections.abc import Collection
from typing import Any, get_type_hints

import msgspec
from msgspec import inspect

_PATH = re.compile(r" - at `\$([\w.\[\]]*)`$")
_STEP = re.compile(r"\.(\w+)|\[(\d+)\]")
_KINDS: dict[type, str] = {
    inspect.IntType: "a whole number",
    inspect.FloatType: "a number",
    inspect.StrType: "text",
    inspect.BoolType: "true or false",
    inspect.DictType: "an object",
}


class Schema(msgspec.Struct, forbid_unknown_fields=True):
    """An object with these keys and no others."""


def schema_of(record: Any) -> Any:
    """The `Schema` with a dataclass's fields. A whole number stays an int where the dataclass has a float."""
    hints = get_type_hints(record)
    fields: list[Any] = []
    for field in dataclasses.fields(record):
        hint = hints[field.name]
        if hint in (float, float | None):
            hint |= int
        fields.append((field.name, hint) if field.default is dataclasses.MISSING else (field.name, hint, field.default))
    return msgspec.defstruct(record.__name__, fields, bases=(Schema,), kw_only=True)


def validated(value: Any, schema: Any, place: str = "") -> Any:
    """The value as that type. `place` is where it stands in its file, and a ValueError names the place of the fault."""
    try:
        return msgspec.convert(value, schema)
    except msgspec.ValidationError as error:
        path = match[1] if (match := _PATH.search(str(error))) else ""
    expected = _without_union(inspect.type_info(schema))
    for key, index in _STEP.findall(path):
        if key:
            value, expected = value[key], next(field.type for field in expected.fields if field.name == key)
        elif isinstance(expected, inspect.TupleType):
            value, expected = value[int(index)], expected.item_types[int(index)]
        else:
            value, expected = value[int(index)], expected.item_type
        expected = _without_union(expected)
    raise ValueError(_fault(value, expected, (place + path).lstrip(".") or "the file"))


def suggestion(word: str, known: Collection[str], otherwise: str | None = None) -> str:
    """For a word that is not known: "did you mean ...?". If none is close, by default all the words."""
    if close := difflib.get_close_matches(word[:100].lower(), known, n=1):
        return f"did you mean {close[0]!r}?"
    return otherwise or f"use one of {', '.join(known)}"


def _without_union(expected: Any) -> Any:
    """Our unions add None to a type, or int to float. Their first member says enough."""
    if not isinstance(expected, inspect.UnionType):
        return expected
    return next((member for member in expected.types if isinstance(member, inspect.FloatType)), expected.types[0])


def _fault(value: Any, expected: Any, place: str) -> str:
    if isinstance(expected, inspect.StructType) and isinstance(value, dict):
        keys = [field.name for field in expected.fields]
        for key in value:
            if key not in keys:
                return f"{place} has the unknown key {reprlib.repr(key)}; {suggestion(key, keys)}"
        for field in expected.fields:
            if field.required and field.name not in value:
                return f"{place} lacks {field.name!r}"
    return f"{place} must be {_described(expected)}, not {reprlib.repr(value):.60}"


def _described(expected: Any) -> str:
    if isinstance(expected, inspect.StructType):
        return f"an object with {', '.join(field.name for field in expected.fields)}"
    if isinstance(expected, inspect.TupleType):
        return f"a list of {len(expected.item_types)} items"
    if isinstance(expected, inspect.CollectionType):
        least, most = expected.min_length or 0, expected.max_length
        return "a list" if most is None else f"a list of {least} to {most} items"
    kind = _KINDS.get(type(expected), "of another type")
    return kind if getattr(expected, "le", None) is None else f"{kind} from {expected.ge} to {expected.le}"
