"""The library's messages name the options of `compile`, and the command's users have flags."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from pipecompile.cli.arguments import PASSED_ON
from pipecompile.codegen.text import printable
from pipecompile.errors import PipeCompileWarning

_FLAGS = {name: f"--{name.replace('_', '-')}" for name in PASSED_ON} | {"memory_limit": "--memory"}
_SWITCHED = {"True": "on", "False": "off"}
_SETTING = re.compile(rf"""\b({"|".join(_FLAGS)})=(?:torch\.)?(?:(["'])(.*?)\2|(\w*))""")
_NAME_ALONE = re.compile(rf"(?<![\w./])(?:{'|'.join(name for name in _FLAGS if '_' in name)}|(?<=Raise )gpus)\b")
_EXAMPLE_INPUTS = re.compile(r"Give it one: pipecompile\.compile.*")


def in_flags(text: str) -> str:
    """replicas="auto" becomes --replicas auto, recompute=True --recompute on, and memory_limit --memory."""
    text = _EXAMPLE_INPUTS.sub("Name a file.py:function that returns (model, inputs).", text)
    text = _SETTING.sub(lambda match: _setting(match[1], match[3] or match[4]), text)
    return _NAME_ALONE.sub(lambda match: _FLAGS[match[0]], text)


def _setting(name: str, value: str | None) -> str:
    flag = _FLAGS[name]
    if value == "None" or (name, value) == ("master_weights", "False"):
        return f"no {flag}"
    if not value or name == "master_weights":
        return flag
    return f"{flag} {_SWITCHED.get(value, value)}"


def say(kind: str, message: object) -> None:
    print(f"pipecompile: {kind}: {_one_line(in_flags(_one_line(message)))}", file=sys.stderr)


@contextmanager
def warnings_at_end() -> Iterator[list[str]]:
    """Say each warning once, when the block ends, unless it is part of a text that was added to the yielded list.

    The plan's advice is both a warning and a part of the report.
    """
    printed: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PipeCompileWarning)
        try:
            yield printed
        finally:
            known = _one_line(" ".join(printed)).lower()
            for message in dict.fromkeys(_one_line(warning.message) for warning in caught):
                if in_flags(message).lower().rstrip(".") not in known:
                    say("warning", message)


def _one_line(message: object) -> str:
    return printable(" ".join(str(message).split()))
