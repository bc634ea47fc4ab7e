"""A frame's place does not change as the interpreter specializes its code."""

import dis
import sys

from pipecompile.utils.frames import running_offset


def callers_instruction():
    frame = sys._getframe(2)
    return {step.offset: step.opname for step in dis.get_instructions(frame.f_code)}[running_offset(frame)]


class Inlined:
    def __iter__(self):
        for _ in range(100):
            yield callers_instruction()

    def __getitem__(self, index):
        return callers_instruction()

    @property
    def attribute(self):
        return callers_instruction()


def test_an_instruction_that_runs_python_inline_is_found_in_every_round():
    inlined, seen = Inlined(), set()
    for looping in inlined:
        seen.add((looping, inlined[0], inlined.attribute))
    assert seen in ({("FOR_ITER", subscript, "LOAD_ATTR")} for subscript in ("BINARY_SUBSCR", "BINARY_OP"))
