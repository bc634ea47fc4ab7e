"""The library's messages name the options of `compile`, and the command's users have flags."""

from __future__ import annotations

import inspect
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from pipecompile.api import compile
from pipecompile.cli.arguments import PASSED_ON
from pipecompile.codegen.text import printable
from pipecompile.errors import PipeCompileWarning

_FLAGS = {name: f"--{name.replace('_', '-')}" for name in PASSED_ON} | {"memory_limit": "--memory"}
_SWITCHED = {"True": "on", "False": "off"}
_SETTING = re.compile(rf"""\b({"|".join(_FLAGS)})=(?:torch\.)?(?:(["'])(.*?)\2|(\w*))""")
_NAME_ALONE = re.compile(rf"(?<![\w./])(?:{'|'.join(name for name in _FLAGS if '_' in name)}|(?<=Raise )gpus)\b")
_REWORDED = {
    r"Give it one: pipecompile\.compile.*": "Name a file.py:function that returns (model, inputs).",
    r"The first real batch is planned anew.*example_inputs\.": "--batch and --length set their size.",
    r"export_report\(\) and report_data\(\), or the command's ": "the output of ",
    r"\bHardware\.(?=[a-z])": "the hardware's ",
}
"""Sentences and names that make sense only in a script."""
_FLAGLESS = [name for name in inspect.signature(compile).parameters if name not in (*_FLAGS, "model")]
_FLAGLESS_NAME = re.compile(
    rf"(?<![\w./])({'|'.join(name + ('' if '_' in name else '(?==)') for name in _FLAGLESS)})\b"
)


def in_flags(text: str) -> str:
    """replicas="auto" becomes --replicas auto, recompute=True --recompute on, and memory_limit --memory."""
    for pattern, words in _REWORDED.items():
        text = re.sub(pattern, words, text)
    if names := dict.fromkeys(_FLAGLESS_NAME.findall(text)):
        text = (
            f"{text.rstrip('.')}. For {' or '.join(names)}, name a file.py:function that returns compile's arguments."
        )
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
