"""Where a Python frame is, in the same terms under every version of CPython."""

from __future__ import annotations

import dis
from types import FrameType

_CACHE = dis.opmap["CACHE"]


def running_offset(frame: FrameType) -> int:
    """Of the instruction that a frame is running.

    While an instruction runs Python code inline, `f_lasti` may point into the cache behind it. From 3.12 a loop over a
    generator does that as soon as the interpreter has specialized it, so `f_lasti` differs between rounds.
    """
    code, offset = frame.f_code.co_code, frame.f_lasti
    while offset > 0 and code[offset] == _CACHE:
        offset -= 2
    return offset
